/* The accounts of stream-ordered pools. The policy is invented: a pool grows in fixed steps, never
 * fragments, and shrinks only when it is trimmed. */
#pragma once
#include "ledger.h"

struct pool {
    int device;
    size_t used;
    size_t used_peak;
    struct charge reserved;
    size_t reserved_peak;
};

status_t pool_default(struct pool **result, int device);
status_t pool_create(struct pool **result, const struct placement *placement);

/* Returns false if the pool would have to grow and the GPU is full. */
bool pool_take(struct pool *pool, size_t size);
void pool_return(struct pool *pool, size_t size);
void pool_trim(struct pool *pool, size_t bytes_to_keep);
