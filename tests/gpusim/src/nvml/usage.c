/* NVML: who uses how much memory, read from the ledger. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/ledger.h"
#include "core/lock.h"
#include "core/machine.h"
#include "nvml.h"

#define VALUE_NOT_AVAILABLE UINT64_MAX
#define NO_INSTANCE UINT32_MAX

static bool is_unsupported(const char *feature)
{
    const char *list = getenv("GPUSIM_NVML_UNSUPPORTED");
    while (list && *list) {
        size_t length = strcspn(list, ",");
        if (length == strlen(feature) && strncmp(list, feature, length) == 0) {
            return true;
        }
        list += length;
        list += strspn(list, ",");
    }
    return false;
}

bool is_switched_on(const char *variable)
{
    const char *path = getenv(variable);
    return path && access(path, F_OK) == 0;
}

nvml_status_t nvmlInit_v2(void)
{
    return is_switched_on("GPUSIM_NVML_UNLOADED_FILE") ? NVML_DRIVER_NOT_LOADED : NVML_SUCCESS;
}

nvml_status_t nvmlInit(void)
{
    return nvmlInit_v2();
}

nvml_status_t nvmlInitWithFlags(unsigned flags)
{
    return nvmlInit_v2();
}

static void log_query(nvml_device_t device, const char *feature)
{
    const char *path = getenv("GPUSIM_NVML_LOG");
    FILE *log = path ? fopen(path, "ae") : NULL;
    if (log) {
        fprintf(log, "%s %d\n", feature, handle_gpu(device));
        fclose(log);
    }
}

static nvml_status_t check_query(nvml_device_t device, const char *feature)
{
    if (!handle_is_valid(device)) {
        return NVML_INVALID_ARGUMENT;
    }
    if (device == MIG_PARENT) { /* as for a caller without the monitor capability */
        return NVML_NO_PERMISSION;
    }
    log_query(device, feature);
    while (is_switched_on("GPUSIM_NVML_HANG_FILE")) {
        usleep(10000);
    }
    if (is_switched_on("GPUSIM_NVML_LOST_FILE")) {
        return NVML_GPU_IS_LOST;
    }
    return is_unsupported(feature) ? NVML_NOT_SUPPORTED : NVML_SUCCESS;
}

nvml_status_t read_memory(nvml_device_t device, struct memory_v1 *memory)
{
    nvml_status_t status = check_query(device, "memory");
    if (status != NVML_SUCCESS) {
        return status;
    }
    core_lock();
    memory->used = ledger_used(handle_gpu(device));
    core_unlock();
    memory->total = machine()->capacity;
    memory->free = memory->total - memory->used;
    return NVML_SUCCESS;
}

nvml_status_t list_compute_processes(nvml_device_t device, unsigned *count, void *rows,
                                     size_t row_size)
{
    nvml_status_t status = check_query(device, "processes");
    if (status != NVML_SUCCESS) {
        return status;
    }
    struct ledger_row holders[LEDGER_SLOTS];
    unsigned room = *count;
    core_lock();
    *count = ledger_rows(handle_gpu(device), holders);
    core_unlock();
    if (*count > room) {
        return NVML_INSUFFICIENT_SIZE;
    }
    usleep(machine()->nvml_latency_ms * 1000);
    bool hide_memory = is_unsupported("process_memory");
    for (unsigned index = 0; index < *count; index++) {
        struct process_v2 row = {
            .pid = holders[index].pid,
            .used = hide_memory ? VALUE_NOT_AVAILABLE : holders[index].bytes,
            .gpu_instance = machine()->is_mig ? gpu_instance_id(handle_gpu(device)) : NO_INSTANCE,
            .compute_instance = machine()->is_mig ? 0 : NO_INSTANCE,
        };
        /* The first version of the struct is a prefix of the second. */
        memcpy((char *)rows + index * row_size, &row, row_size);
    }
    return NVML_SUCCESS;
}

nvml_status_t list_no_processes(nvml_device_t device, unsigned *count)
{
    nvml_status_t status = check_query(device, "processes");
    if (status == NVML_SUCCESS) {
        *count = 0;
    }
    return status;
}

nvml_status_t nvmlDeviceGetMemoryInfo(nvml_device_t device, struct memory_v1 *memory)
{
    return read_memory(device, memory);
}

nvml_status_t nvmlDeviceGetComputeRunningProcesses(nvml_device_t device, unsigned *count,
                                                   struct process_v1 *rows)
{
    return list_compute_processes(device, count, rows, sizeof *rows);
}

nvml_status_t nvmlDeviceGetComputeRunningProcesses_v2(nvml_device_t device, unsigned *count,
                                                      struct process_v2 *rows)
{
    return list_compute_processes(device, count, rows, sizeof *rows);
}

nvml_status_t nvmlDeviceGetGraphicsRunningProcesses_v2(nvml_device_t device, unsigned *count,
                                                       struct process_v2 *rows)
{
    return list_no_processes(device, count);
}

nvml_status_t nvmlDeviceGetMPSComputeRunningProcesses_v2(nvml_device_t device, unsigned *count,
                                                         struct process_v2 *rows)
{
    return list_no_processes(device, count);
}
