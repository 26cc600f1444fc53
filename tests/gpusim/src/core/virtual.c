#include "virtual.h"

#include "address.h"
#include "devices.h"
#include "heap.h"
#include "ledger.h"

struct reservation {
    struct span span;
    size_t taken_size; /* more than the span's if the alignment is */
};

struct physical {
    struct span handle; /* the record's own address, listed so that a stale handle is caught */
    size_t size;
    int device;
    unsigned retain_count;
    unsigned mapping_count;
    struct charge charge;
};

struct mapping {
    struct span span;
    struct physical *physical;
};

static struct span_set reservations;
static struct span_set handles;
static struct span_set mappings;

static bool is_whole_granules(size_t size)
{
    return size > 0 && size % VIRTUAL_GRANULARITY == 0;
}

static struct physical *find_retained(uint64_t handle)
{
    struct physical *physical = (struct physical *)span_find(&handles, handle, 1);
    return physical && physical->retain_count > 0 ? physical : NULL;
}

static struct mapping *find_mapping(uintptr_t base, size_t size)
{
    return (struct mapping *)span_find(&mappings, base, size);
}

static void free_if_unused(struct physical *physical)
{
    if (physical->retain_count == 0 && physical->mapping_count == 0) {
        ledger_refund(&physical->charge);
        span_remove(&handles, &physical->handle);
        free(physical);
    }
}

status_t virtual_reserve(uintptr_t *pointer, size_t size, size_t alignment)
{
    if (!is_whole_granules(size)) {
        return ERROR_INVALID_VALUE;
    }
    size_t taken_size = size > alignment ? size : alignment;
    uintptr_t base = address_take(SPACE_DEVICE, taken_size);
    if (!base) {
        return ERROR_OUT_OF_MEMORY;
    }
    struct reservation *reservation = heap_zeroed(sizeof *reservation);
    reservation->span = (struct span){.base = base, .size = size};
    reservation->taken_size = taken_size;
    span_insert(&reservations, &reservation->span);
    *pointer = base;
    return SUCCESS;
}

status_t virtual_unreserve(uintptr_t pointer, size_t size)
{
    struct span *span = span_find(&reservations, pointer, 1);
    if (!span || span->base != pointer || span->size != size || find_mapping(pointer, size)) {
        return ERROR_INVALID_VALUE;
    }
    struct reservation *reservation = (struct reservation *)span;
    address_return(SPACE_DEVICE, pointer, reservation->taken_size);
    span_remove(&reservations, span);
    free(reservation);
    return SUCCESS;
}

status_t virtual_create(uint64_t *handle, size_t size, const struct placement *placement)
{
    int location = placement->location_type;
    if (!is_whole_granules(size) || location < LOCATION_DEVICE || location > LOCATION_HOST_NUMA) {
        return ERROR_INVALID_VALUE;
    }
    int device = location == LOCATION_DEVICE ? placement->location_id : 0;
    status_t status = device_check(device);
    if (status != SUCCESS) {
        return status;
    }
    struct charge charge = {.gpu = device_gpu(device)};
    if (location == LOCATION_DEVICE && !ledger_charge(&charge, size)) {
        return ERROR_OUT_OF_MEMORY;
    }
    struct physical *physical = heap_zeroed(sizeof *physical);
    physical->handle = (struct span){.base = (uintptr_t)physical, .size = 1};
    physical->size = size;
    physical->device = device;
    physical->retain_count = 1;
    physical->charge = charge;
    span_insert(&handles, &physical->handle);
    *handle = physical->handle.base;
    return SUCCESS;
}

status_t virtual_retain(uint64_t *handle, uintptr_t address)
{
    struct mapping *mapping = find_mapping(address, 1);
    if (!mapping) {
        return ERROR_INVALID_VALUE;
    }
    mapping->physical->retain_count++;
    *handle = mapping->physical->handle.base;
    return SUCCESS;
}

status_t virtual_release(uint64_t handle)
{
    struct physical *physical = find_retained(handle);
    if (!physical) {
        return ERROR_INVALID_VALUE;
    }
    physical->retain_count--;
    free_if_unused(physical);
    return SUCCESS;
}

static bool is_reserved_and_vacant(uintptr_t pointer, size_t size)
{
    const struct span *reserved = span_find(&reservations, pointer, 1);
    if (!reserved || size > reserved->base + reserved->size - pointer) {
        return false;
    }
    return !find_mapping(pointer, size);
}

status_t virtual_map(uintptr_t pointer, size_t size, size_t offset, uint64_t handle)
{
    struct physical *physical = find_retained(handle);
    if (!physical || offset != 0 || size > physical->size || !is_whole_granules(size)) {
        return ERROR_INVALID_VALUE;
    }
    if (pointer % VIRTUAL_GRANULARITY != 0 || !is_reserved_and_vacant(pointer, size)) {
        return ERROR_INVALID_VALUE;
    }
    struct mapping *mapping = heap_zeroed(sizeof *mapping);
    mapping->span = (struct span){.base = pointer, .size = size};
    mapping->physical = physical;
    physical->mapping_count++;
    span_insert(&mappings, &mapping->span);
    return SUCCESS;
}

static bool splits_a_mapping(uintptr_t boundary)
{
    struct mapping *mapping = find_mapping(boundary, 1);
    return mapping && mapping->span.base != boundary;
}

status_t virtual_unmap(uintptr_t pointer, size_t size)
{
    if (!is_whole_granules(size) || splits_a_mapping(pointer) || splits_a_mapping(pointer + size)) {
        return ERROR_INVALID_VALUE;
    }
    struct mapping *mapping = find_mapping(pointer, size);
    if (!mapping) {
        return ERROR_INVALID_VALUE;
    }
    while (mapping) {
        mapping->physical->mapping_count--;
        free_if_unused(mapping->physical);
        span_remove(&mappings, &mapping->span);
        free(mapping);
        mapping = find_mapping(pointer, size);
    }
    return SUCCESS;
}

bool virtual_describe(uintptr_t address, struct span *span, int *device)
{
    struct mapping *mapping = find_mapping(address, 1);
    if (!mapping) {
        return false;
    }
    *span = mapping->span;
    *device = mapping->physical->device;
    return true;
}
