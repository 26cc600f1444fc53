/* NVML: one GPU in MIG mode. Its instances have the odd indices, since the list can have gaps. */
#include "core/machine.h"
#include "nvml.h"

nvml_status_t nvmlDeviceGetMigMode(nvml_device_t device, unsigned *current, unsigned *pending)
{
    if (device != MIG_PARENT) {
        return NVML_NOT_SUPPORTED;
    }
    *current = *pending = 1;
    return NVML_SUCCESS;
}

nvml_status_t nvmlDeviceGetMaxMigDeviceCount(nvml_device_t device, unsigned *count)
{
    *count = device == MIG_PARENT ? 2 * machine()->gpu_count : 0;
    return NVML_SUCCESS;
}

nvml_status_t nvmlDeviceGetMigDeviceHandleByIndex(nvml_device_t device, unsigned index,
                                                  nvml_device_t *instance)
{
    if (device != MIG_PARENT || index >= 2u * machine()->gpu_count) {
        return NVML_INVALID_ARGUMENT;
    }
    if (index % 2 == 0 || is_switched_on("GPUSIM_NVML_NO_INSTANCES_FILE")) {
        return NVML_NOT_FOUND;
    }
    *instance = gpu_handle(index / 2);
    return NVML_SUCCESS;
}

nvml_status_t nvmlDeviceGetGpuInstanceId(nvml_device_t device, unsigned *id)
{
    if (!machine()->is_mig || device == MIG_PARENT) {
        return NVML_NOT_SUPPORTED;
    }
    *id = gpu_instance_id(handle_gpu(device));
    return NVML_SUCCESS;
}
