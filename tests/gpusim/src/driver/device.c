/* Driver API: initialisation and the description of devices. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/devices.h"
#include "core/machine.h"

/* CUdevice_attribute */
enum {
    MAX_THREADS_PER_BLOCK = 1,
    MAX_BLOCK_DIM_X = 2,
    MAX_BLOCK_DIM_Y = 3,
    MAX_BLOCK_DIM_Z = 4,
    MAX_GRID_DIM_X = 5,
    MAX_GRID_DIM_Y = 6,
    MAX_GRID_DIM_Z = 7,
    MAX_SHARED_MEMORY_PER_BLOCK = 8,
    WARP_SIZE = 10,
    MAX_REGISTERS_PER_BLOCK = 12,
    MULTIPROCESSOR_COUNT = 16,
    PCI_BUS_ID = 33,
    L2_CACHE_SIZE = 38,
    MAX_THREADS_PER_MULTIPROCESSOR = 39,
    UNIFIED_ADDRESSING = 41,
    COMPUTE_CAPABILITY_MAJOR = 75,
    COMPUTE_CAPABILITY_MINOR = 76,
    MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81,
    MAX_REGISTERS_PER_MULTIPROCESSOR = 82,
    MANAGED_MEMORY = 83,
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
    VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102,
    MAX_BLOCKS_PER_MULTIPROCESSOR = 106,
    MEMORY_POOLS_SUPPORTED = 115,
    ATTRIBUTE_LIMIT,
};

/* Roughly an A100. Anything not listed is 0, which means "unsupported". */
static const int fixed_attributes[ATTRIBUTE_LIMIT] = {
    [MAX_THREADS_PER_BLOCK] = 1024,
    [MAX_BLOCK_DIM_X] = 1024,
    [MAX_BLOCK_DIM_Y] = 1024,
    [MAX_BLOCK_DIM_Z] = 64,
    [MAX_GRID_DIM_X] = INT32_MAX,
    [MAX_GRID_DIM_Y] = 65535,
    [MAX_GRID_DIM_Z] = 65535,
    [MAX_SHARED_MEMORY_PER_BLOCK] = 48 * 1024,
    [WARP_SIZE] = 32,
    [MAX_REGISTERS_PER_BLOCK] = 65536,
    [MULTIPROCESSOR_COUNT] = 108,
    [L2_CACHE_SIZE] = 40 * MIB,
    [MAX_THREADS_PER_MULTIPROCESSOR] = 2048,
    [UNIFIED_ADDRESSING] = 1,
    [MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = 164 * 1024,
    [MAX_REGISTERS_PER_MULTIPROCESSOR] = 65536,
    [MANAGED_MEMORY] = 1,
    [MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = 163 * 1024,
    [VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED] = 1,
    [MAX_BLOCKS_PER_MULTIPROCESSOR] = 32,
    [MEMORY_POOLS_SUPPORTED] = 1,
};

static status_t init_status;

static void find_devices(void)
{
    devices_init();
    init_status = devices_select(getenv("CUDA_VISIBLE_DEVICES"));
}

static int attribute_value(unsigned attribute, int device)
{
    switch (attribute) {
    case PCI_BUS_ID:
        return gpu_pci_bus(device_gpu(device));
    case COMPUTE_CAPABILITY_MAJOR:
        return machine()->compute_capability / 10;
    case COMPUTE_CAPABILITY_MINOR:
        return machine()->compute_capability % 10;
    default:
        return attribute < ATTRIBUTE_LIMIT ? fixed_attributes[attribute] : 0;
    }
}

status_t cuInit(unsigned flags)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_devices);
    return init_status;
}

status_t cuDriverGetVersion(int *version)
{
    *version = DRIVER_CUDA_VERSION;
    return SUCCESS;
}

status_t cuDeviceGetCount(int *count)
{
    if (!devices_initialized()) {
        return ERROR_NOT_INITIALIZED;
    }
    *count = devices_count();
    return SUCCESS;
}

status_t cuDeviceGet(int *device, int ordinal)
{
    status_t status = device_check(ordinal);
    if (status == SUCCESS) {
        *device = ordinal;
    }
    return status;
}

status_t cuDeviceGetName(char *name, int size, int device)
{
    status_t status = device_check(device);
    if (status == SUCCESS) {
        snprintf(name, size, "%s", GPU_NAME);
    }
    return status;
}

status_t cuDeviceGetUuid_v2(unsigned char uuid[16], int device)
{
    status_t status = device_check(device);
    if (status == SUCCESS) {
        gpu_uuid_bytes(device_gpu(device), uuid);
    }
    return status;
}

status_t cuDeviceTotalMem_v2(size_t *bytes, int device)
{
    status_t status = device_check(device);
    if (status == SUCCESS) {
        *bytes = machine()->capacity;
    }
    return status;
}

status_t cuDeviceGetAttribute(int *value, unsigned attribute, int device)
{
    status_t status = device_check(device);
    if (status == SUCCESS) {
        *value = attribute_value(attribute, device);
    }
    return status;
}
