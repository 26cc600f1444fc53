/* NVML: the system and the identity of its GPUs. CUDA_VISIBLE_DEVICES has no effect here. */
#include <stdio.h>
#include <string.h>

#include "core/machine.h"
#include "nvml.h"

struct pci_info {
    char legacy_bus_id[16];
    unsigned domain;
    unsigned bus;
    unsigned device;
    unsigned device_id;
    unsigned subsystem_id;
    char bus_id[32];
};

bool handle_is_valid(nvml_device_t device)
{
    return (device >= 1 && device <= (nvml_device_t)machine()->gpu_count) ||
           (device == MIG_PARENT && machine()->is_mig);
}

int handle_gpu(nvml_device_t device)
{
    return device == MIG_PARENT ? 0 : device - 1;
}

nvml_device_t gpu_handle(int gpu)
{
    return gpu + 1;
}

static nvml_status_t copy_text(char *buffer, unsigned size, const char *text)
{
    if (strlen(text) >= size) {
        return NVML_INSUFFICIENT_SIZE;
    }
    strcpy(buffer, text);
    return NVML_SUCCESS;
}

static unsigned physical_gpu_count(void)
{
    return machine()->is_mig ? 1 : machine()->gpu_count;
}

static bool is_physical(nvml_device_t device)
{
    return machine()->is_mig ? device == MIG_PARENT : handle_is_valid(device);
}

static nvml_status_t read_index(nvml_device_t device, unsigned *index)
{
    if (!is_physical(device)) {
        return NVML_INVALID_ARGUMENT;
    }
    *index = handle_gpu(device);
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvml_status_t status)
{
    switch (status) {
    case NVML_SUCCESS:
        return "Success";
    case NVML_INVALID_ARGUMENT:
        return "Invalid Argument";
    case NVML_NOT_SUPPORTED:
        return "Not Supported";
    case NVML_NO_PERMISSION:
        return "Insufficient Permissions";
    case NVML_DRIVER_NOT_LOADED:
        return "Driver Not Loaded";
    case NVML_NOT_FOUND:
        return "Not Found";
    case NVML_INSUFFICIENT_SIZE:
        return "Insufficient Size";
    case NVML_GPU_IS_LOST:
        return "GPU is lost";
    }
    return "Unknown Error";
}

nvml_status_t nvmlSystemGetDriverVersion(char *version, unsigned size)
{
    return copy_text(version, size, "595.45.04");
}

nvml_status_t nvmlSystemGetCudaDriverVersion(int *version)
{
    *version = DRIVER_CUDA_VERSION;
    return NVML_SUCCESS;
}

nvml_status_t nvmlSystemGetCudaDriverVersion_v2(int *version)
{
    *version = DRIVER_CUDA_VERSION;
    return NVML_SUCCESS;
}

nvml_status_t nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = physical_gpu_count();
    return NVML_SUCCESS;
}

nvml_status_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvml_device_t *device)
{
    if (index >= physical_gpu_count()) {
        return NVML_INVALID_ARGUMENT;
    }
    *device = machine()->is_mig ? MIG_PARENT : gpu_handle(index);
    return NVML_SUCCESS;
}

nvml_status_t nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, nvml_device_t *device)
{
    unsigned bus;
    if (sscanf(bus_id, "%*x:%x", &bus) != 1) {
        return NVML_INVALID_ARGUMENT;
    }
    for (int gpu = 0; gpu < machine()->gpu_count; gpu++) {
        if ((unsigned)gpu_pci_bus(gpu) == bus) {
            *device = gpu_handle(gpu);
            return NVML_SUCCESS;
        }
    }
    return NVML_NOT_FOUND;
}

nvml_status_t nvmlDeviceGetHandleByUUID(const char *wanted, nvml_device_t *device)
{
    for (int gpu = 0; gpu < machine()->gpu_count; gpu++) {
        char uuid[GPU_UUID_SIZE];
        gpu_uuid_text(gpu, uuid);
        if (strcmp(uuid, wanted) == 0) {
            *device = gpu_handle(gpu);
            return NVML_SUCCESS;
        }
    }
    return NVML_NOT_FOUND;
}

nvml_status_t nvmlDeviceGetName(nvml_device_t device, char *name, unsigned size)
{
    return handle_is_valid(device) ? copy_text(name, size, GPU_NAME) : NVML_INVALID_ARGUMENT;
}

nvml_status_t nvmlDeviceGetUUID(nvml_device_t device, char *buffer, unsigned size)
{
    if (!handle_is_valid(device)) {
        return NVML_INVALID_ARGUMENT;
    }
    char uuid[GPU_UUID_SIZE];
    gpu_uuid_text(handle_gpu(device), uuid);
    if (device == MIG_PARENT) {
        memcpy(uuid, "GPU", 3);
    }
    return copy_text(buffer, size, uuid);
}

nvml_status_t nvmlDeviceGetIndex(nvml_device_t device, unsigned *index)
{
    return read_index(device, index);
}

nvml_status_t nvmlDeviceGetMinorNumber(nvml_device_t device, unsigned *minor)
{
    return read_index(device, minor);
}

nvml_status_t nvmlDeviceGetPciInfo_v3(nvml_device_t device, struct pci_info *info)
{
    if (!is_physical(device)) {
        return NVML_INVALID_ARGUMENT;
    }
    unsigned char bus = gpu_pci_bus(handle_gpu(device));
    *info = (struct pci_info){.bus = bus};
    snprintf(info->legacy_bus_id, sizeof info->legacy_bus_id, "0000:%02X:00.0", bus);
    snprintf(info->bus_id, sizeof info->bus_id, "00000000:%02X:00.0", bus);
    return NVML_SUCCESS;
}

nvml_status_t nvmlDeviceGetUtilizationRates(void)
{
    return NVML_NOT_SUPPORTED;
}

/* PyTorch asserts that the two NvLink calls exist. */
nvml_status_t nvmlDeviceGetNvLinkRemoteDeviceType(void)
{
    return NVML_NOT_SUPPORTED;
}

nvml_status_t nvmlDeviceGetNvLinkRemotePciInfo_v2(void)
{
    return NVML_NOT_SUPPORTED;
}
