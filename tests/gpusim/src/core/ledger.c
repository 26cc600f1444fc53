/* A slot is live while its owner holds a lock on byte 1 + index of the file, so the kernel "frees
 * the GPU memory" on exit, exec or SIGKILL. The lock on byte 0 guards the table. The locks belong
 * to the open file, not the process, so NVML sees the driver's even within one process. */
#include "ledger.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "machine.h"

#define TABLE_LOCK_BYTE 0
#define TABLE_SIZE (LEDGER_SLOTS * sizeof(struct slot))

struct slot {
    uint64_t pid; /* 0 when vacant */
    uint64_t used[MAX_GPUS];
};

static const char *path_suffix = "";
static int file = -1;
static struct slot *slots;
static struct slot *own_slot;
static unsigned generation;

static void fail(const char *what)
{
    fprintf(stderr, "gpusim: ledger: %s: %s\n", what, strerror(errno));
    abort();
}

static void open_table(void)
{
    const char *base_path = getenv("GPUSIM_LEDGER");
    if (!base_path || !*base_path) {
        fputs("gpusim: set GPUSIM_LEDGER, or run under the gpusim launcher\n", stderr);
        abort();
    }
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s%s", base_path, path_suffix);
    file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (file < 0 || ftruncate(file, TABLE_SIZE) != 0) {
        fail(path);
    }
    slots = mmap(NULL, TABLE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (slots == MAP_FAILED) {
        fail(path);
    }
}

/* Both the descriptor and the mapping would keep the parent's slot locked after its death. */
static void leave_parents_slot(void)
{
    if (slots) {
        munmap(slots, TABLE_SIZE);
        close(file);
    }
    slots = NULL;
    own_slot = NULL;
    generation++;
}

__attribute__((constructor)) static void watch_for_fork(void)
{
    pthread_atfork(NULL, NULL, leave_parents_slot);
}

/* gVisor has only the locks that belong to a process. */
static int control_lock(int command, struct flock *lock)
{
    int result = fcntl(file, command, lock);
    if (result != 0 && errno == EINVAL) {
        result = fcntl(file, command - F_OFD_GETLK + F_GETLK, lock);
    }
    return result;
}

static bool set_lock(int command, short type, int byte)
{
    struct flock lock = {.l_type = type, .l_start = byte, .l_len = 1};
    return control_lock(command, &lock) == 0;
}

static bool locked_by_another(int byte)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = byte, .l_len = 1};
    return control_lock(F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

static void lock_table(void)
{
    if (!slots) {
        open_table();
    }
    while (!set_lock(F_OFD_SETLKW, F_WRLCK, TABLE_LOCK_BYTE)) {
        if (errno != EINTR) {
            fail("lock");
        }
    }
}

static void unlock_table(void)
{
    set_lock(F_OFD_SETLK, F_UNLCK, TABLE_LOCK_BYTE);
}

static void clear_dead_slots(void)
{
    for (int index = 0; index < LEDGER_SLOTS; index++) {
        struct slot *slot = &slots[index];
        if (slot->pid && slot != own_slot && !locked_by_another(1 + index)) {
            *slot = (struct slot){0};
        }
    }
}

static void claim_slot(void)
{
    for (int index = 0; index < LEDGER_SLOTS; index++) {
        if (set_lock(F_OFD_SETLK, F_WRLCK, 1 + index)) {
            own_slot = &slots[index];
            *own_slot = (struct slot){.pid = getpid()};
            return;
        }
    }
    fail("no slot is free");
}

static size_t total_used(int gpu)
{
    size_t total = 0;
    for (int index = 0; index < LEDGER_SLOTS; index++) {
        total += slots[index].used[gpu];
    }
    return total;
}

static bool has_room(int gpu, size_t bytes)
{
    if (total_used(gpu) + bytes <= machine()->capacity) {
        return true;
    }
    /* Finding the dead costs a system call each, so wait until their bytes matter. */
    clear_dead_slots();
    return total_used(gpu) + bytes <= machine()->capacity;
}

void ledger_use_suffix(const char *suffix)
{
    path_suffix = suffix;
}

bool ledger_charge(struct charge *charge, size_t bytes)
{
    if (charge->generation != generation) {
        charge->generation = generation;
        charge->bytes = 0;
    }
    if (bytes == charge->bytes) {
        return true;
    }
    if (bytes > machine()->capacity) {
        return false;
    }
    lock_table();
    if (!own_slot) {
        claim_slot();
    }
    bool fits = bytes < charge->bytes || has_room(charge->gpu, bytes - charge->bytes);
    if (fits) {
        own_slot->used[charge->gpu] -= charge->bytes;
        own_slot->used[charge->gpu] += bytes;
        charge->bytes = bytes;
    }
    unlock_table();
    return fits;
}

void ledger_refund(struct charge *charge)
{
    ledger_charge(charge, 0);
}

size_t ledger_used(int gpu)
{
    lock_table();
    clear_dead_slots();
    size_t total = total_used(gpu);
    unlock_table();
    return total;
}

unsigned ledger_rows(int gpu, struct ledger_row rows[LEDGER_SLOTS])
{
    unsigned count = 0;
    lock_table();
    clear_dead_slots();
    for (int index = 0; index < LEDGER_SLOTS; index++) {
        const struct slot *slot = &slots[index];
        if (slot->used[gpu]) {
            rows[count] = (struct ledger_row){.pid = slot->pid, .bytes = slot->used[gpu]};
            count++;
        }
    }
    unlock_table();
    return count;
}
