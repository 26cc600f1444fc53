/* The few NVML types in use, restated from its documentation, and what its files share. */
#pragma once
#include "core/types.h"

typedef enum {
    NVML_SUCCESS = 0,
    NVML_INVALID_ARGUMENT = 2,
    NVML_NOT_SUPPORTED = 3,
    NVML_NO_PERMISSION = 4,
    NVML_NOT_FOUND = 6,
    NVML_INSUFFICIENT_SIZE = 7,
    NVML_DRIVER_NOT_LOADED = 9,
    NVML_GPU_IS_LOST = 15,
} nvml_status_t;

/* An opaque pointer to callers. Here it is the GPU's index plus one, so that it is never null. */
typedef uintptr_t nvml_device_t;

/* Under MIG, the handle of the one physical GPU. */
#define MIG_PARENT ((nvml_device_t)0x100)

struct memory_v1 {
    uint64_t total;
    uint64_t free;
    uint64_t used;
};

struct process_v1 {
    unsigned pid;
    uint64_t used;
};

/* The _v3 calls use this too. */
struct process_v2 {
    unsigned pid;
    uint64_t used;
    unsigned gpu_instance;
    unsigned compute_instance;
};

/* Real ids are in no order of the indices either. */
static inline unsigned gpu_instance_id(int gpu)
{
    return 20 - gpu;
}

#pragma GCC visibility push(hidden)

bool handle_is_valid(nvml_device_t device);
int handle_gpu(nvml_device_t device);
nvml_device_t gpu_handle(int gpu);

/* Whether the file that this variable names exists now. */
bool is_switched_on(const char *variable);

nvml_status_t read_memory(nvml_device_t device, struct memory_v1 *memory);

/* `row_size` is the size of the caller's process struct. */
nvml_status_t list_compute_processes(nvml_device_t device, unsigned *count, void *rows,
                                     size_t row_size);

/* For graphics and MPS clients, of which there are none. */
nvml_status_t list_no_processes(nvml_device_t device, unsigned *count);

#pragma GCC visibility pop
