/* Driver API: virtual memory management, which PyTorch's expandable segments use. */
#include "core/virtual.h"

#include "core/lock.h"

status_t cuMemGetAllocationGranularity(size_t *granularity, const struct placement *placement,
                                       int option)
{
    *granularity = VIRTUAL_GRANULARITY;
    return SUCCESS;
}

status_t cuMemAddressReserve(uintptr_t *pointer, size_t size, size_t alignment, uintptr_t hint,
                             uint64_t flags)
{
    core_lock();
    status_t status = virtual_reserve(pointer, size, alignment);
    core_unlock();
    return status;
}

status_t cuMemAddressFree(uintptr_t pointer, size_t size)
{
    core_lock();
    status_t status = virtual_unreserve(pointer, size);
    core_unlock();
    return status;
}

status_t cuMemCreate(uint64_t *handle, size_t size, const struct placement *placement,
                     uint64_t flags)
{
    if (!handle || !placement) {
        return ERROR_INVALID_VALUE;
    }
    core_lock();
    status_t status = virtual_create(handle, size, placement);
    core_unlock();
    return status;
}

status_t cuMemRetainAllocationHandle(uint64_t *handle, uintptr_t address)
{
    core_lock();
    status_t status = virtual_retain(handle, address);
    core_unlock();
    return status;
}

status_t cuMemRelease(uint64_t handle)
{
    core_lock();
    status_t status = virtual_release(handle);
    core_unlock();
    return status;
}

status_t cuMemMap(uintptr_t pointer, size_t size, size_t offset, uint64_t handle, uint64_t flags)
{
    core_lock();
    status_t status = virtual_map(pointer, size, offset, handle);
    core_unlock();
    return status;
}

status_t cuMemUnmap(uintptr_t pointer, size_t size)
{
    core_lock();
    status_t status = virtual_unmap(pointer, size);
    core_unlock();
    return status;
}
