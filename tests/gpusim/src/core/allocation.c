#include "allocation.h"

#include "address.h"
#include "devices.h"
#include "heap.h"

#define PITCH_ALIGNMENT 512

static struct span_set allocations;

static enum address_space space_of(enum allocation_kind kind)
{
    return kind == KIND_PLAIN || kind == KIND_POOLED ? SPACE_DEVICE : SPACE_HOST;
}

static struct allocation *record(enum allocation_kind kind, int device, uintptr_t base, size_t size)
{
    struct allocation *allocation = heap_zeroed(sizeof *allocation);
    allocation->span = (struct span){.base = base, .size = size};
    allocation->kind = kind;
    allocation->device = device;
    span_insert(&allocations, &allocation->span);
    return allocation;
}

static struct allocation *starting_at(uintptr_t pointer)
{
    struct allocation *allocation = allocation_find(pointer);
    return allocation && allocation->span.base == pointer ? allocation : NULL;
}

status_t allocate(struct context *context, enum allocation_kind kind, uintptr_t *pointer,
                  size_t size)
{
    status_t status = context_use(context);
    if (status != SUCCESS) {
        return status;
    }
    if (size == 0) {
        *pointer = 0;
        return SUCCESS;
    }
    struct charge charge = {.gpu = device_gpu(context->device)};
    if (kind == KIND_PLAIN && !ledger_charge(&charge, size)) {
        return ERROR_OUT_OF_MEMORY;
    }
    uintptr_t base = address_take(space_of(kind), size);
    if (!base) {
        ledger_refund(&charge);
        return ERROR_OUT_OF_MEMORY;
    }
    struct allocation *allocation = record(kind, context->device, base, size);
    allocation->charge = charge;
    LIST_INSERT_HEAD(&context->allocations, allocation, sibling);
    *pointer = base;
    return SUCCESS;
}

status_t allocate_pitched(struct context *context, uintptr_t *pointer, size_t *pitch, size_t width,
                          size_t height)
{
    size_t row_size = round_up(width, PITCH_ALIGNMENT);
    size_t size;
    if (row_size < width || __builtin_mul_overflow(row_size, height, &size)) {
        return ERROR_OUT_OF_MEMORY;
    }
    status_t status = allocate(context, KIND_PLAIN, pointer, size);
    if (status == SUCCESS) {
        *pitch = row_size;
    }
    return status;
}

status_t allocate_from_pool(struct pool *pool, uintptr_t *pointer, size_t size)
{
    if (!pool) {
        return ERROR_INVALID_VALUE;
    }
    if (size == 0) {
        *pointer = 0;
        return SUCCESS;
    }
    if (!pool_take(pool, size)) {
        return ERROR_OUT_OF_MEMORY;
    }
    uintptr_t base = address_take(SPACE_DEVICE, size);
    if (!base) {
        pool_return(pool, size);
        return ERROR_OUT_OF_MEMORY;
    }
    struct allocation *allocation = record(KIND_POOLED, pool->device, base, size);
    allocation->pool = pool;
    *pointer = base;
    return SUCCESS;
}

status_t allocate_from_default_pool(struct context *context, uintptr_t *pointer, size_t size)
{
    status_t status = context_use(context);
    if (status != SUCCESS) {
        return status;
    }
    struct pool *pool = NULL;
    pool_default(&pool, context->device);
    return allocate_from_pool(pool, pointer, size);
}

status_t register_host_memory(struct context *context, uintptr_t pointer, size_t size)
{
    status_t status = context_use(context);
    if (status != SUCCESS) {
        return status;
    }
    if (!pointer || size == 0) {
        return ERROR_INVALID_VALUE;
    }
    if (span_find(&allocations, pointer, size)) {
        return ERROR_ALREADY_REGISTERED;
    }
    struct allocation *allocation = record(KIND_REGISTERED, context->device, pointer, size);
    LIST_INSERT_HEAD(&context->allocations, allocation, sibling);
    return SUCCESS;
}

status_t free_device_memory(uintptr_t pointer)
{
    if (!pointer) {
        return SUCCESS;
    }
    struct allocation *allocation = starting_at(pointer);
    if (!allocation || allocation->kind == KIND_PINNED || allocation->kind == KIND_REGISTERED) {
        return ERROR_INVALID_VALUE;
    }
    allocation_destroy(allocation);
    return SUCCESS;
}

status_t free_pinned_memory(uintptr_t pointer)
{
    if (!pointer) {
        return SUCCESS;
    }
    struct allocation *allocation = starting_at(pointer);
    if (!allocation || allocation->kind != KIND_PINNED) {
        return ERROR_INVALID_VALUE;
    }
    allocation_destroy(allocation);
    return SUCCESS;
}

status_t unregister_host_memory(uintptr_t pointer)
{
    struct allocation *allocation = starting_at(pointer);
    if (!allocation || allocation->kind != KIND_REGISTERED) {
        return ERROR_NOT_REGISTERED;
    }
    allocation_destroy(allocation);
    return SUCCESS;
}

struct allocation *allocation_find(uintptr_t address)
{
    return (struct allocation *)span_find(&allocations, address, 1);
}

void allocation_destroy(struct allocation *allocation)
{
    struct span *span = &allocation->span;
    if (allocation->kind == KIND_POOLED) {
        pool_return(allocation->pool, span->size);
    } else {
        ledger_refund(&allocation->charge);
        LIST_REMOVE(allocation, sibling);
    }
    if (allocation->kind != KIND_REGISTERED) {
        address_return(space_of(allocation->kind), span->base, span->size);
    }
    span_remove(&allocations, span);
    free(allocation);
}
