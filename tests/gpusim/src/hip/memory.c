/* HIP: the memory that a device reset frees. Only the two calls that are marked go through another
 * exported function; they do so in the real library, and a tracer must not count them twice. */
#include "core/allocation.h"
#include "core/lock.h"
#include "current.h"

/* hipPitchedPtr */
struct pitched_pointer {
    uintptr_t pointer;
    size_t pitch;
    size_t width;
    size_t height;
};

/* hipExtent */
struct extent {
    size_t width;
    size_t height;
    size_t depth;
};

static status_t allocate_here(enum allocation_kind kind, uintptr_t *pointer, size_t size)
{
    status_t status = ensure_initialized();
    if (status == SUCCESS) {
        core_lock();
        status = pointer ? allocate(current_context(), kind, pointer, size) : ERROR_INVALID_VALUE;
        core_unlock();
    }
    return status;
}

static status_t allocate_pitched_here(uintptr_t *pointer, size_t *pitch, size_t width,
                                      size_t height)
{
    status_t status = ensure_initialized();
    if (status == SUCCESS) {
        core_lock();
        status = allocate_pitched(current_context(), pointer, pitch, width, height);
        core_unlock();
    }
    return status;
}

status_t hipMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    status_t status = ensure_initialized();
    if (status == SUCCESS) {
        core_lock();
        status = context_memory_info(current_context(), free_bytes, total_bytes);
        core_unlock();
    }
    return status;
}

status_t hipMalloc(uintptr_t *pointer, size_t size)
{
    return allocate_here(KIND_PLAIN, pointer, size);
}

status_t hipExtMallocWithFlags(uintptr_t *pointer, size_t size, unsigned flags)
{
    return allocate_here(KIND_PLAIN, pointer, size);
}

status_t hipMallocManaged(uintptr_t *pointer, size_t size, unsigned flags)
{
    return allocate_here(KIND_MANAGED, pointer, size);
}

status_t hipMallocPitch(uintptr_t *pointer, size_t *pitch, size_t width, size_t height)
{
    return allocate_pitched_here(pointer, pitch, width, height);
}

status_t hipMemAllocPitch(uintptr_t *pointer, size_t *pitch, size_t width, size_t height,
                          unsigned element_size)
{
    return hipMallocPitch(pointer, pitch, width, height); /* nested on purpose */
}

status_t hipMalloc3D(struct pitched_pointer *result, struct extent extent)
{
    size_t rows;
    if (__builtin_mul_overflow(extent.height, extent.depth, &rows)) {
        return ERROR_OUT_OF_MEMORY;
    }
    status_t status = allocate_pitched_here(&result->pointer, &result->pitch, extent.width, rows);
    if (status == SUCCESS) {
        result->width = extent.width;
        result->height = extent.height;
    }
    return status;
}

/* Unlike cudaFree, this also takes pinned memory. */
status_t hipFree(uintptr_t pointer)
{
    core_lock();
    status_t status = free_device_memory(pointer);
    if (status != SUCCESS) {
        status = free_pinned_memory(pointer);
    }
    core_unlock();
    return status;
}

status_t hipHostMalloc(uintptr_t *pointer, size_t size, unsigned flags)
{
    return allocate_here(KIND_PINNED, pointer, size);
}

status_t hipMemAllocHost(uintptr_t *pointer, size_t size)
{
    return hipHostMalloc(pointer, size, 0); /* nested on purpose */
}

status_t hipHostFree(uintptr_t pointer)
{
    core_lock();
    status_t status = free_pinned_memory(pointer);
    core_unlock();
    return status;
}

status_t hipHostRegister(uintptr_t pointer, size_t size, unsigned flags)
{
    status_t status = ensure_initialized();
    if (status == SUCCESS) {
        core_lock();
        status = register_host_memory(current_context(), pointer, size);
        core_unlock();
    }
    return status;
}

status_t hipHostUnregister(uintptr_t pointer)
{
    core_lock();
    status_t status = unregister_host_memory(pointer);
    core_unlock();
    return status;
}
