// Preloaded into a CPU build of PyTorch, which has no `memory_allocated()`. Its tensors come from
// `posix_memalign` with an alignment of 64, so this counts the live bytes of those calls.
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *pointer);

enum { SLOTS = 1 << 20 };
static struct {
    void *pointer;
    size_t size;
} blocks[SLOTS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
size_t host_bytes;

// A slot keeps its address after a free, with a size of 0.
static size_t slot_of(void *pointer) {
    size_t slot = (uintptr_t)pointer / 64 % SLOTS;
    while (blocks[slot].pointer && blocks[slot].pointer != pointer) slot = (slot + 1) % SLOTS;
    return slot;
}

static void set_size(void *pointer, size_t size) {
    pthread_mutex_lock(&lock);
    size_t slot = slot_of(pointer);
    host_bytes += size - blocks[slot].size;
    blocks[slot].size = size;
    if (size) blocks[slot].pointer = pointer;
    pthread_mutex_unlock(&lock);
}

int posix_memalign(void **result, size_t alignment, size_t size) {
    *result = __libc_memalign(alignment, size);
    if (*result && alignment == 64) set_size(*result, size);
    return *result ? 0 : 12;
}

void free(void *pointer) {
    if (pointer && (uintptr_t)pointer % 64 == 0) set_size(pointer, 0);
    __libc_free(pointer);
}
