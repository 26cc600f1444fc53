/* NVML: the calls that an old driver lacks. The old-nvml build leaves this file out. */
#include "nvml.h"

struct memory_v2 {
    unsigned version;
    uint64_t total;
    uint64_t reserved;
    uint64_t free;
    uint64_t used;
};

nvml_status_t nvmlDeviceGetMemoryInfo_v2(nvml_device_t device, struct memory_v2 *memory)
{
    struct memory_v1 reading;
    nvml_status_t status = read_memory(device, &reading);
    if (status == NVML_SUCCESS) {
        memory->total = reading.total;
        memory->reserved = 0;
        memory->free = reading.free;
        memory->used = reading.used;
    }
    return status;
}

nvml_status_t nvmlDeviceGetComputeRunningProcesses_v3(nvml_device_t device, unsigned *count,
                                                      struct process_v2 *rows)
{
    return list_compute_processes(device, count, rows, sizeof *rows);
}

nvml_status_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvml_device_t device, unsigned *count,
                                                       struct process_v2 *rows)
{
    return list_no_processes(device, count);
}

nvml_status_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvml_device_t device, unsigned *count,
                                                         struct process_v2 *rows)
{
    return list_no_processes(device, count);
}
