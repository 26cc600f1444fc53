/* Runtime API: the memory that a context owns. */
#include <string.h>

#include "runtime.h"

/* The driver rejects an empty request, where the runtime answers with a null pointer. */
static CUresult allocate_nothing(void **pointer)
{
    *pointer = NULL;
    return CUDA_SUCCESS;
}

static CUresult allocate_pitched(void **pointer, size_t *pitch, size_t width, size_t height)
{
    const unsigned element_size = 4;
    CUresult result = ensure_context();
    if (result != CUDA_SUCCESS) {
        return result;
    }
    if (width == 0 || height == 0) {
        *pitch = 0;
        return allocate_nothing(pointer);
    }
    return cuMemAllocPitch_v2((CUdeviceptr *)pointer, pitch, width, height, element_size);
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    CUresult result = ensure_context();
    if (result == CUDA_SUCCESS) {
        result = cuMemGetInfo_v2(free_bytes, total_bytes);
    }
    return report(result);
}

cudaError_t cudaMalloc(void **pointer, size_t size)
{
    CUresult result = ensure_context();
    if (result == CUDA_SUCCESS) {
        result = size ? cuMemAlloc_v2((CUdeviceptr *)pointer, size) : allocate_nothing(pointer);
    }
    return report(result);
}

cudaError_t cudaMallocManaged(void **pointer, size_t size, unsigned flags)
{
    CUresult result = ensure_context();
    if (result == CUDA_SUCCESS) {
        result = size ? cuMemAllocManaged((CUdeviceptr *)pointer, size, flags)
                      : allocate_nothing(pointer);
    }
    return report(result);
}

cudaError_t cudaMallocPitch(void **pointer, size_t *pitch, size_t width, size_t height)
{
    return report(allocate_pitched(pointer, pitch, width, height));
}

cudaError_t cudaMalloc3D(struct cudaPitchedPtr *pitched, struct cudaExtent extent)
{
    size_t rows;
    if (__builtin_mul_overflow(extent.height, extent.depth, &rows)) {
        return report(CUDA_ERROR_OUT_OF_MEMORY);
    }
    CUresult result = allocate_pitched(&pitched->ptr, &pitched->pitch, extent.width, rows);
    if (result == CUDA_SUCCESS) {
        pitched->xsize = extent.width;
        pitched->ysize = extent.height;
    }
    return report(result);
}

cudaError_t cudaFree(void *pointer)
{
    CUresult result = ensure_context();
    if (result == CUDA_SUCCESS && pointer) {
        result = cuMemFree_v2((CUdeviceptr)pointer);
    }
    return report(result);
}

cudaError_t cudaMallocHost(void **pointer, size_t size)
{
    CUresult result = ensure_context();
    if (result == CUDA_SUCCESS) {
        result = cuMemAllocHost_v2(pointer, size);
    }
    return report(result);
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags)
{
    CUresult result = ensure_context();
    if (result == CUDA_SUCCESS) {
        result = cuMemHostAlloc(pointer, size, flags);
    }
    return report(result);
}

cudaError_t cudaFreeHost(void *pointer)
{
    CUresult result = ensure_initialized();
    if (result == CUDA_SUCCESS && pointer) {
        result = cuMemFreeHost(pointer);
    }
    return report(result);
}

cudaError_t cudaHostRegister(void *pointer, size_t size, unsigned flags)
{
    CUresult result = ensure_context();
    if (result == CUDA_SUCCESS) {
        result = cuMemHostRegister_v2(pointer, size, flags);
    }
    return report(result);
}

cudaError_t cudaHostUnregister(void *pointer)
{
    CUresult result = ensure_initialized();
    if (result == CUDA_SUCCESS) {
        result = cuMemHostUnregister(pointer);
    }
    return report(result);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer)
{
    CUresult result = ensure_initialized();
    if (result != CUDA_SUCCESS) {
        return report(result);
    }
    /* The queries fail for ordinary host memory, and leave the zeros that describe it. */
    memset(attributes, 0, sizeof *attributes);
    CUdeviceptr address = (CUdeviceptr)pointer;
    int managed = 0;
    cuPointerGetAttribute(&attributes->type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address);
    cuPointerGetAttribute(&attributes->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address);
    cuPointerGetAttribute(&managed, CU_POINTER_ATTRIBUTE_IS_MANAGED, address);
    if (managed) {
        attributes->type = cudaMemoryTypeManaged;
    }
    return cudaSuccess;
}
