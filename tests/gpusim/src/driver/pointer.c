/* Driver API: pointer attribute queries. */
#include "core/allocation.h"
#include "core/lock.h"
#include "core/virtual.h"

/* CUpointer_attribute */
enum { ATTRIBUTE_MEMORY_TYPE = 2, ATTRIBUTE_IS_MANAGED = 8, ATTRIBUTE_DEVICE_ORDINAL = 9 };

/* CUmemorytype */
enum { MEMORY_TYPE_HOST = 1, MEMORY_TYPE_DEVICE = 2 };

struct description {
    struct span span;
    int device;
    bool on_host;
    bool managed;
};

static bool describe(uintptr_t address, struct description *result)
{
    *result = (struct description){0};
    core_lock();
    const struct allocation *allocation = allocation_find(address);
    if (allocation) {
        result->span = allocation->span;
        result->device = allocation->device;
        result->on_host = allocation->kind == KIND_PINNED || allocation->kind == KIND_REGISTERED;
        result->managed = allocation->kind == KIND_MANAGED;
    }
    bool found = allocation || virtual_describe(address, &result->span, &result->device);
    core_unlock();
    return found;
}

status_t cuMemGetAddressRange_v2(uintptr_t *base, size_t *size, uintptr_t address)
{
    struct description description;
    if (!describe(address, &description)) {
        return ERROR_NOT_FOUND;
    }
    if (base) {
        *base = description.span.base;
    }
    if (size) {
        *size = description.span.size;
    }
    return SUCCESS;
}

status_t cuPointerGetAttribute(int *value, int attribute, uintptr_t address)
{
    struct description description;
    if (!describe(address, &description)) {
        return ERROR_INVALID_VALUE;
    }
    switch (attribute) {
    case ATTRIBUTE_MEMORY_TYPE:
        *value = description.on_host ? MEMORY_TYPE_HOST : MEMORY_TYPE_DEVICE;
        return SUCCESS;
    case ATTRIBUTE_IS_MANAGED:
        *value = description.managed;
        return SUCCESS;
    case ATTRIBUTE_DEVICE_ORDINAL:
        *value = description.device;
        return SUCCESS;
    default:
        return ERROR_NOT_SUPPORTED;
    }
}
