/* HIP: virtual memory management. */
#include "core/virtual.h"

#include "core/lock.h"
#include "current.h"

status_t hipMemAddressReserve(uintptr_t *pointer, size_t size, size_t alignment, uintptr_t hint,
                              uint64_t flags)
{
    status_t status = ensure_initialized();
    if (status == SUCCESS) {
        core_lock();
        status = virtual_reserve(pointer, size, alignment);
        core_unlock();
    }
    return status;
}

status_t hipMemAddressFree(uintptr_t pointer, size_t size)
{
    core_lock();
    status_t status = virtual_unreserve(pointer, size);
    core_unlock();
    return status;
}

status_t hipMemCreate(uint64_t *handle, size_t size, const struct placement *placement,
                      uint64_t flags)
{
    status_t status = ensure_initialized();
    if (status == SUCCESS) {
        core_lock();
        status = virtual_create(handle, size, placement);
        core_unlock();
    }
    return status;
}

status_t hipMemRelease(uint64_t handle)
{
    core_lock();
    status_t status = virtual_release(handle);
    core_unlock();
    return status;
}

status_t hipMemMap(uintptr_t pointer, size_t size, size_t offset, uint64_t handle, uint64_t flags)
{
    core_lock();
    status_t status = virtual_map(pointer, size, offset, handle);
    core_unlock();
    return status;
}

status_t hipMemUnmap(uintptr_t pointer, size_t size)
{
    core_lock();
    status_t status = virtual_unmap(pointer, size);
    core_unlock();
    return status;
}
