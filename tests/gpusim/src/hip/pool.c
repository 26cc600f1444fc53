/* HIP: stream-ordered memory. Streams are ignored. */
#include "core/allocation.h"
#include "core/lock.h"
#include "current.h"

status_t hipDeviceGetDefaultMemPool(struct pool **pool, int device)
{
    status_t status = ensure_initialized();
    if (status == SUCCESS) {
        core_lock();
        status = pool_default(pool, device);
        core_unlock();
    }
    return status;
}

status_t hipMemPoolCreate(struct pool **pool, const struct placement *placement)
{
    status_t status = ensure_initialized();
    if (status == SUCCESS) {
        core_lock();
        status = pool_create(pool, placement);
        core_unlock();
    }
    return status;
}

status_t hipMallocAsync(uintptr_t *pointer, size_t size, void *stream)
{
    status_t status = ensure_initialized();
    if (status == SUCCESS) {
        core_lock();
        status = allocate_from_default_pool(current_context(), pointer, size);
        core_unlock();
    }
    return status;
}

status_t hipMallocFromPoolAsync(uintptr_t *pointer, size_t size, struct pool *pool, void *stream)
{
    core_lock();
    status_t status = allocate_from_pool(pool, pointer, size);
    core_unlock();
    return status;
}

status_t hipFreeAsync(uintptr_t pointer, void *stream)
{
    core_lock();
    status_t status = free_device_memory(pointer);
    core_unlock();
    return status;
}
