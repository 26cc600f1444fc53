/* Driver API: the memory that a context owns. */
#include "core/allocation.h"
#include "core/lock.h"
#include "current.h"

status_t cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
    core_lock();
    status_t status = context_memory_info(current_context(), free_bytes, total_bytes);
    core_unlock();
    return status;
}

status_t cuMemAlloc_v2(uintptr_t *pointer, size_t size)
{
    if (!pointer || size == 0) {
        return ERROR_INVALID_VALUE;
    }
    core_lock();
    status_t status = allocate(current_context(), KIND_PLAIN, pointer, size);
    core_unlock();
    return status;
}

status_t cuMemAllocPitch_v2(uintptr_t *pointer, size_t *pitch, size_t width, size_t height,
                            unsigned element_size)
{
    if (!pointer || !pitch || width == 0 || height == 0) {
        return ERROR_INVALID_VALUE;
    }
    core_lock();
    status_t status = allocate_pitched(current_context(), pointer, pitch, width, height);
    core_unlock();
    return status;
}

status_t cuMemAllocManaged(uintptr_t *pointer, size_t size, unsigned flags)
{
    if (!pointer || size == 0) {
        return ERROR_INVALID_VALUE;
    }
    core_lock();
    status_t status = allocate(current_context(), KIND_MANAGED, pointer, size);
    core_unlock();
    return status;
}

status_t cuMemFree_v2(uintptr_t pointer)
{
    core_lock();
    status_t status = free_device_memory(pointer);
    core_unlock();
    return status;
}

status_t cuMemAllocHost_v2(uintptr_t *pointer, size_t size)
{
    if (!pointer) {
        return ERROR_INVALID_VALUE;
    }
    core_lock();
    status_t status = allocate(current_context(), KIND_PINNED, pointer, size);
    core_unlock();
    return status;
}

status_t cuMemHostAlloc(uintptr_t *pointer, size_t size, unsigned flags)
{
    if (!pointer) {
        return ERROR_INVALID_VALUE;
    }
    core_lock();
    status_t status = allocate(current_context(), KIND_PINNED, pointer, size);
    core_unlock();
    return status;
}

status_t cuMemFreeHost(uintptr_t pointer)
{
    core_lock();
    status_t status = free_pinned_memory(pointer);
    core_unlock();
    return status;
}

status_t cuMemHostRegister_v2(uintptr_t pointer, size_t size, unsigned flags)
{
    core_lock();
    status_t status = register_host_memory(current_context(), pointer, size);
    core_unlock();
    return status;
}

status_t cuMemHostUnregister(uintptr_t pointer)
{
    core_lock();
    status_t status = unregister_host_memory(pointer);
    core_unlock();
    return status;
}
