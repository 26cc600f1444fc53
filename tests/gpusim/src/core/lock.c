#include "lock.h"

#include <pthread.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void core_lock(void)
{
    pthread_mutex_lock(&mutex);
}

void core_unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

/* Otherwise a child could inherit the lock from a thread that it does not have. */
__attribute__((constructor)) static void hold_lock_across_fork(void)
{
    pthread_atfork(core_lock, core_unlock, core_unlock);
}
