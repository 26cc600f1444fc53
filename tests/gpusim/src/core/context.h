/* Contexts: each costs a fixed overhead on its device and owns the memory allocated in it. */
#pragma once
#include <sys/queue.h>

#include "ledger.h"

struct allocation;

struct context {
    int device;
    bool primary;
    bool active;    /* has paid its overhead since the last reset */
    bool destroyed; /* the record is kept, so that a stale handle gives an error */
    unsigned retain_count;
    struct charge overhead;
    LIST_HEAD(, allocation) allocations;
};

/* The primary context of a device that passed device_check. */
struct context *context_primary(int device);

status_t context_retain_primary(struct context **result, int device);
status_t context_release_primary(int device);
status_t context_create(struct context **result, int device);
status_t context_destroy(struct context *context);

/* Free the context's allocations and overhead. Its next use starts it again. */
void context_reset(struct context *context);

/* Check that work can be done in a context, which may be NULL, and start it if need be. */
status_t context_use(struct context *context);

status_t context_memory_info(struct context *context, size_t *free_bytes, size_t *total_bytes);
