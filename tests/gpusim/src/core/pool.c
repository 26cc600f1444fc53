#include "pool.h"

#include "devices.h"
#include "heap.h"
#include "machine.h"

#define GROWTH_STEP (32 * MIB)

static struct pool default_pools[MAX_GPUS];

static size_t larger(size_t left, size_t right)
{
    return left > right ? left : right;
}

static bool resize(struct pool *pool, size_t bytes)
{
    pool->reserved.gpu = device_gpu(pool->device);
    if (!ledger_charge(&pool->reserved, round_up(bytes, GROWTH_STEP))) {
        return false;
    }
    pool->reserved_peak = larger(pool->reserved_peak, pool->reserved.bytes);
    return true;
}

status_t pool_default(struct pool **result, int device)
{
    status_t status = device_check(device);
    if (status != SUCCESS) {
        return status;
    }
    default_pools[device].device = device;
    *result = &default_pools[device];
    return SUCCESS;
}

status_t pool_create(struct pool **result, const struct placement *placement)
{
    if (placement->location_type != LOCATION_DEVICE) {
        return ERROR_NOT_SUPPORTED;
    }
    status_t status = device_check(placement->location_id);
    if (status != SUCCESS) {
        return status;
    }
    struct pool *pool = heap_zeroed(sizeof *pool);
    pool->device = placement->location_id;
    *result = pool;
    return SUCCESS;
}

bool pool_take(struct pool *pool, size_t size)
{
    if (size > machine()->capacity) {
        return false;
    }
    if (!resize(pool, larger(pool->used + size, pool->reserved.bytes))) {
        return false;
    }
    pool->used += size;
    pool->used_peak = larger(pool->used_peak, pool->used);
    return true;
}

void pool_return(struct pool *pool, size_t size)
{
    pool->used -= size;
}

void pool_trim(struct pool *pool, size_t bytes_to_keep)
{
    if (bytes_to_keep < pool->reserved.bytes) {
        resize(pool, larger(bytes_to_keep, pool->used));
    }
}
