/* The few public types that the driver and HIP need, restated so that they build with no vendor
 * headers. CUDA and HIP agree on every value and layout in this file. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MIB ((size_t)1 << 20)

/* CUresult, hipError_t */
typedef enum {
    SUCCESS = 0,
    ERROR_INVALID_VALUE = 1,
    ERROR_OUT_OF_MEMORY = 2,
    ERROR_NOT_INITIALIZED = 3,
    ERROR_NO_DEVICE = 100,
    ERROR_INVALID_DEVICE = 101,
    ERROR_INVALID_CONTEXT = 201,
    ERROR_NOT_FOUND = 500,
    ERROR_CONTEXT_IS_DESTROYED = 709,
    ERROR_ALREADY_REGISTERED = 712,
    ERROR_NOT_REGISTERED = 713,
    ERROR_NOT_SUPPORTED = 801,
} status_t;

enum { LOCATION_DEVICE = 1, LOCATION_HOST = 2, LOCATION_HOST_NUMA = 3 };

/* The fields that open both CUmemAllocationProp and CUmemPoolProps. */
struct placement {
    int allocation_type;
    int handle_types;
    int location_type;
    int location_id;
};

static inline size_t round_up(size_t size, size_t multiple)
{
    return (size + multiple - 1) / multiple * multiple;
}
