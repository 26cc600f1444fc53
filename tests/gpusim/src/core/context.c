#include "context.h"

#include "allocation.h"
#include "devices.h"
#include "heap.h"
#include "machine.h"

static struct context primary_contexts[MAX_GPUS];

static status_t activate(struct context *context)
{
    context->overhead.gpu = device_gpu(context->device);
    if (!ledger_charge(&context->overhead, machine()->context_overhead)) {
        return ERROR_OUT_OF_MEMORY;
    }
    context->active = true;
    return SUCCESS;
}

struct context *context_primary(int device)
{
    struct context *context = &primary_contexts[device];
    if (!context->primary) {
        context->primary = true;
        context->device = device;
    }
    return context;
}

status_t context_retain_primary(struct context **result, int device)
{
    status_t status = device_check(device);
    if (status != SUCCESS) {
        return status;
    }
    struct context *context = context_primary(device);
    status = activate(context);
    if (status != SUCCESS) {
        return status;
    }
    context->destroyed = false;
    context->retain_count++;
    *result = context;
    return SUCCESS;
}

status_t context_release_primary(int device)
{
    status_t status = device_check(device);
    if (status != SUCCESS) {
        return status;
    }
    struct context *context = context_primary(device);
    if (context->retain_count == 0) {
        return ERROR_INVALID_CONTEXT;
    }
    context->retain_count--;
    if (context->retain_count == 0) {
        context_reset(context);
        context->destroyed = true;
    }
    return SUCCESS;
}

status_t context_create(struct context **result, int device)
{
    status_t status = device_check(device);
    if (status != SUCCESS) {
        return status;
    }
    struct context *context = heap_zeroed(sizeof *context);
    context->device = device;
    status = activate(context);
    if (status != SUCCESS) {
        free(context);
        return status;
    }
    *result = context;
    return SUCCESS;
}

status_t context_destroy(struct context *context)
{
    if (!context || context->primary || context->destroyed) {
        return ERROR_INVALID_CONTEXT;
    }
    context_reset(context);
    context->destroyed = true;
    return SUCCESS;
}

void context_reset(struct context *context)
{
    while (!LIST_EMPTY(&context->allocations)) {
        allocation_destroy(LIST_FIRST(&context->allocations));
    }
    ledger_refund(&context->overhead);
    context->active = false;
}

status_t context_use(struct context *context)
{
    if (!devices_initialized()) {
        return ERROR_NOT_INITIALIZED;
    }
    if (!context) {
        return ERROR_INVALID_CONTEXT;
    }
    if (context->destroyed) {
        return ERROR_CONTEXT_IS_DESTROYED;
    }
    return activate(context);
}

status_t context_memory_info(struct context *context, size_t *free_bytes, size_t *total_bytes)
{
    status_t status = context_use(context);
    if (status != SUCCESS) {
        return status;
    }
    *total_bytes = machine()->capacity;
    *free_bytes = machine()->capacity - ledger_used(device_gpu(context->device));
    return SUCCESS;
}
