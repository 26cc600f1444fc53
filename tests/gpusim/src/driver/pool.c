/* Driver API: stream-ordered memory, which PyTorch's cudaMallocAsync backend uses. Streams are
 * ignored. Each _ptsz (per-thread default stream) twin has its own body, because a probe on one
 * name must not fire for the other. */
#include "core/allocation.h"
#include "core/lock.h"
#include "current.h"

/* CUmemPool_attribute */
enum { RESERVED_CURRENT = 5, RESERVED_HIGH = 6, USED_CURRENT = 7, USED_HIGH = 8 };

static status_t read_attribute(const struct pool *pool, int attribute, uint64_t *value)
{
    switch (attribute) {
    case RESERVED_CURRENT:
        *value = pool->reserved.bytes;
        return SUCCESS;
    case RESERVED_HIGH:
        *value = pool->reserved_peak;
        return SUCCESS;
    case USED_CURRENT:
        *value = pool->used;
        return SUCCESS;
    case USED_HIGH:
        *value = pool->used_peak;
        return SUCCESS;
    default:
        return ERROR_NOT_SUPPORTED;
    }
}

status_t cuDeviceGetDefaultMemPool(struct pool **pool, int device)
{
    core_lock();
    status_t status = pool_default(pool, device);
    core_unlock();
    return status;
}

status_t cuMemPoolCreate(struct pool **pool, const struct placement *placement)
{
    if (!pool || !placement) {
        return ERROR_INVALID_VALUE;
    }
    core_lock();
    status_t status = pool_create(pool, placement);
    core_unlock();
    return status;
}

status_t cuMemAllocAsync(uintptr_t *pointer, size_t size, void *stream)
{
    core_lock();
    status_t status = allocate_from_default_pool(current_context(), pointer, size);
    core_unlock();
    return status;
}

status_t cuMemAllocAsync_ptsz(uintptr_t *pointer, size_t size, void *stream)
{
    core_lock();
    status_t status = allocate_from_default_pool(current_context(), pointer, size);
    core_unlock();
    return status;
}

status_t cuMemAllocFromPoolAsync(uintptr_t *pointer, size_t size, struct pool *pool, void *stream)
{
    core_lock();
    status_t status = allocate_from_pool(pool, pointer, size);
    core_unlock();
    return status;
}

status_t cuMemAllocFromPoolAsync_ptsz(uintptr_t *pointer, size_t size, struct pool *pool,
                                      void *stream)
{
    core_lock();
    status_t status = allocate_from_pool(pool, pointer, size);
    core_unlock();
    return status;
}

status_t cuMemFreeAsync(uintptr_t pointer, void *stream)
{
    core_lock();
    status_t status = free_device_memory(pointer);
    core_unlock();
    return status;
}

status_t cuMemFreeAsync_ptsz(uintptr_t pointer, void *stream)
{
    core_lock();
    status_t status = free_device_memory(pointer);
    core_unlock();
    return status;
}

status_t cuMemPoolGetAttribute(struct pool *pool, int attribute, uint64_t *value)
{
    core_lock();
    status_t status = read_attribute(pool, attribute, value);
    core_unlock();
    return status;
}

/* Setting a peak resets it. The attributes that tune the pool are accepted and ignored. */
status_t cuMemPoolSetAttribute(struct pool *pool, int attribute, void *value)
{
    core_lock();
    if (attribute == USED_HIGH) {
        pool->used_peak = pool->used;
    } else if (attribute == RESERVED_HIGH) {
        pool->reserved_peak = pool->reserved.bytes;
    }
    core_unlock();
    return SUCCESS;
}

status_t cuMemPoolTrimTo(struct pool *pool, size_t bytes_to_keep)
{
    core_lock();
    pool_trim(pool, bytes_to_keep);
    core_unlock();
    return SUCCESS;
}
