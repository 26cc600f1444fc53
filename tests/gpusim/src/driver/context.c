/* Driver API: contexts, and each thread's stack of them. */
#include "core/devices.h"
#include "core/lock.h"
#include "current.h"

#define MAX_STACK_DEPTH 64

static __thread struct context *stack[MAX_STACK_DEPTH];
static __thread int stack_depth;

struct context *current_context(void)
{
    return stack_depth > 0 ? stack[stack_depth - 1] : NULL;
}

static status_t push(struct context *context)
{
    if (stack_depth == MAX_STACK_DEPTH) {
        return ERROR_OUT_OF_MEMORY;
    }
    stack[stack_depth] = context;
    stack_depth++;
    return SUCCESS;
}

static struct context *pop(void)
{
    struct context *context = current_context();
    if (context) {
        stack_depth--;
    }
    return context;
}

status_t cuCtxGetCurrent(struct context **context)
{
    *context = current_context();
    return SUCCESS;
}

/* Replaces the top of the stack; NULL only pops it. */
status_t cuCtxSetCurrent(struct context *context)
{
    pop();
    return context ? push(context) : SUCCESS;
}

status_t cuCtxPushCurrent_v2(struct context *context)
{
    return context ? push(context) : ERROR_INVALID_VALUE;
}

status_t cuCtxPopCurrent_v2(struct context **result)
{
    struct context *context = pop();
    if (!context) {
        return ERROR_INVALID_CONTEXT;
    }
    if (result) {
        *result = context;
    }
    return SUCCESS;
}

status_t cuCtxGetDevice(int *device)
{
    struct context *context = current_context();
    if (!context) {
        return ERROR_INVALID_CONTEXT;
    }
    *device = context->device;
    return SUCCESS;
}

status_t cuCtxCreate_v2(struct context **context, unsigned flags, int device)
{
    if (stack_depth == MAX_STACK_DEPTH) {
        return ERROR_OUT_OF_MEMORY;
    }
    core_lock();
    status_t status = context_create(context, device);
    core_unlock();
    return status == SUCCESS ? push(*context) : status;
}

status_t cuCtxDestroy_v2(struct context *context)
{
    core_lock();
    status_t status = context_destroy(context);
    core_unlock();
    if (status == SUCCESS && context == current_context()) {
        pop();
    }
    return status;
}

status_t cuDevicePrimaryCtxRetain(struct context **context, int device)
{
    core_lock();
    status_t status = context_retain_primary(context, device);
    core_unlock();
    return status;
}

status_t cuDevicePrimaryCtxRelease_v2(int device)
{
    core_lock();
    status_t status = context_release_primary(device);
    core_unlock();
    return status;
}

static status_t reset_primary(int device)
{
    status_t status = device_check(device);
    if (status != SUCCESS) {
        return status;
    }
    core_lock();
    context_reset(context_primary(device));
    core_unlock();
    return SUCCESS;
}

status_t cuDevicePrimaryCtxReset(int device)
{
    return reset_primary(device);
}

status_t cuDevicePrimaryCtxReset_v2(int device)
{
    return reset_primary(device);
}

status_t cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    status_t status = device_check(device);
    if (status != SUCCESS) {
        return status;
    }
    core_lock();
    *flags = 0;
    *active = context_primary(device)->active;
    core_unlock();
    return SUCCESS;
}
