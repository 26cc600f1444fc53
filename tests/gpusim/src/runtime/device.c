/* Runtime API: the description of the driver and its devices. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "runtime.h"

cudaError_t cudaDriverGetVersion(int *version)
{
    return report(cuDriverGetVersion(version));
}

cudaError_t cudaRuntimeGetVersion(int *version)
{
    *version = CUDART_VERSION;
    return cudaSuccess;
}

/* PyTorch reaches cuMemCreate and its like through this, by their names without a version. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status)
{
    char second_version[128];
    snprintf(second_version, sizeof second_version, "%s_v2", name);
    /* cuCtxGetDevice_v2 is a separate call with another argument, not a replacement. */
    *function = strcmp(name, "cuCtxGetDevice") == 0 ? NULL : dlsym(RTLD_DEFAULT, second_version);
    if (!*function) {
        *function = dlsym(RTLD_DEFAULT, name);
    }
    if (status) {
        *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can_access, int device, int peer)
{
    *can_access = 0;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device)
{
    CUresult result = ensure_initialized();
    if (result == CUDA_SUCCESS) {
        result = cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device);
    }
    return report(result);
}

static int attribute_of(int device, enum cudaDeviceAttr attribute)
{
    int value = 0;
    cuDeviceGetAttribute(&value, (CUdevice_attribute)attribute, device);
    return value;
}

static void read_attributes(struct cudaDeviceProp *out, int device)
{
    out->major = attribute_of(device, cudaDevAttrComputeCapabilityMajor);
    out->minor = attribute_of(device, cudaDevAttrComputeCapabilityMinor);
    out->pciBusID = attribute_of(device, cudaDevAttrPciBusId);
    out->multiProcessorCount = attribute_of(device, cudaDevAttrMultiProcessorCount);
    out->warpSize = attribute_of(device, cudaDevAttrWarpSize);
    out->l2CacheSize = attribute_of(device, cudaDevAttrL2CacheSize);
    out->maxThreadsPerBlock = attribute_of(device, cudaDevAttrMaxThreadsPerBlock);
    out->maxThreadsPerMultiProcessor = attribute_of(device, cudaDevAttrMaxThreadsPerMultiProcessor);
    out->maxThreadsDim[0] = attribute_of(device, cudaDevAttrMaxBlockDimX);
    out->maxThreadsDim[1] = attribute_of(device, cudaDevAttrMaxBlockDimY);
    out->maxThreadsDim[2] = attribute_of(device, cudaDevAttrMaxBlockDimZ);
    out->maxGridSize[0] = attribute_of(device, cudaDevAttrMaxGridDimX);
    out->maxGridSize[1] = attribute_of(device, cudaDevAttrMaxGridDimY);
    out->maxGridSize[2] = attribute_of(device, cudaDevAttrMaxGridDimZ);
    out->regsPerBlock = attribute_of(device, cudaDevAttrMaxRegistersPerBlock);
    out->regsPerMultiprocessor = attribute_of(device, cudaDevAttrMaxRegistersPerMultiprocessor);
    out->sharedMemPerBlock = attribute_of(device, cudaDevAttrMaxSharedMemoryPerBlock);
    out->sharedMemPerBlockOptin = attribute_of(device, cudaDevAttrMaxSharedMemoryPerBlockOptin);
    out->sharedMemPerMultiprocessor =
        attribute_of(device, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    out->unifiedAddressing = attribute_of(device, cudaDevAttrUnifiedAddressing);
    out->maxBlocksPerMultiProcessor = attribute_of(device, cudaDevAttrMaxBlocksPerMultiprocessor);
    out->memoryPoolsSupported = attribute_of(device, cudaDevAttrMemoryPoolsSupported);
    out->managedMemory = attribute_of(device, cudaDevAttrManagedMemory);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int ordinal)
{
    CUdevice device;
    CUresult result = ensure_initialized();
    if (result == CUDA_SUCCESS) {
        result = cuDeviceGet(&device, ordinal);
    }
    if (result != CUDA_SUCCESS) {
        return report(result);
    }
    memset(properties, 0, sizeof *properties);
    cuDeviceGetName(properties->name, sizeof properties->name, device);
    cuDeviceGetUuid_v2(&properties->uuid, device);
    cuDeviceTotalMem_v2(&properties->totalGlobalMem, device);
    read_attributes(properties, device);
    return cudaSuccess;
}
