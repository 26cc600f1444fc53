/* Virtual memory management. Creating physical memory is what costs; the bytes come back when its
 * handle is released and its last mapping is gone, in either order. No context owns any of it. */
#pragma once
#include "span.h"

#define VIRTUAL_GRANULARITY (2 * MIB)

status_t virtual_reserve(uintptr_t *pointer, size_t size, size_t alignment);
status_t virtual_unreserve(uintptr_t pointer, size_t size);

status_t virtual_create(uint64_t *handle, size_t size, const struct placement *placement);
status_t virtual_retain(uint64_t *handle, uintptr_t address);
status_t virtual_release(uint64_t handle);

status_t virtual_map(uintptr_t pointer, size_t size, size_t offset, uint64_t handle);

/* The range may cover several mappings, but no part of one. */
status_t virtual_unmap(uintptr_t pointer, size_t size);

/* Describe the mapping that holds an address. Returns false if there is none. */
bool virtual_describe(uintptr_t address, struct span *span, int *device);
