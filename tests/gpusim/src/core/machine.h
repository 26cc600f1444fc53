/* The simulated hardware, as the GPUSIM_* variables describe it. A "gpu" is a physical index, as
 * NVML counts; a "device" is an ordinal among those that one process sees (see devices.h). */
#pragma once
#include "types.h"

#define MAX_GPUS 16
#define GPU_NAME "gpusim (no GPU)"
#define GPU_UUID_SIZE 41
#define DRIVER_CUDA_VERSION 13020

struct machine {
    int gpu_count;
    size_t capacity;
    size_t context_overhead;
    int compute_capability; /* 80 for 8.0 */
    unsigned nvml_latency_ms;
    bool is_mig; /* each "gpu" is then a MIG instance of one parent */
};

const struct machine *machine(void);

void gpu_uuid_text(int gpu, char text[GPU_UUID_SIZE]);
void gpu_uuid_bytes(int gpu, unsigned char bytes[16]);
int gpu_pci_bus(int gpu);
