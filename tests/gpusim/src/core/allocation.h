/* Memory that a program knows by its pointer. A call that fails leaves its results untouched. */
#pragma once
#include "context.h"
#include "pool.h"
#include "span.h"

enum allocation_kind {
    KIND_PLAIN,
    KIND_MANAGED,
    KIND_POOLED,
    KIND_PINNED,
    KIND_REGISTERED, /* the program's own memory, pinned in place */
};

struct allocation {
    struct span span;
    enum allocation_kind kind;
    int device;
    struct charge charge;           /* plain memory only */
    struct pool *pool;              /* pooled memory only */
    LIST_ENTRY(allocation) sibling; /* in the context's list, unless pooled */
};

/* Allocate plain, managed or pinned memory. A size of 0 gives a null pointer. */
status_t allocate(struct context *context, enum allocation_kind kind, uintptr_t *pointer,
                  size_t size);
status_t allocate_pitched(struct context *context, uintptr_t *pointer, size_t *pitch, size_t width,
                          size_t height);
status_t allocate_from_pool(struct pool *pool, uintptr_t *pointer, size_t size);
status_t allocate_from_default_pool(struct context *context, uintptr_t *pointer, size_t size);
status_t register_host_memory(struct context *context, uintptr_t pointer, size_t size);

/* Free plain, managed or pooled memory. */
status_t free_device_memory(uintptr_t pointer);
status_t free_pinned_memory(uintptr_t pointer);
status_t unregister_host_memory(uintptr_t pointer);

/* The allocation that holds an address, or NULL. */
struct allocation *allocation_find(uintptr_t address);
void allocation_destroy(struct allocation *allocation);
