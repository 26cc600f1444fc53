/* Runtime API: stream-ordered memory. */
#include "runtime.h"

/* cuda.h declares these only for code that is built for per-thread default streams. */
CUresult cuMemAllocAsync_ptsz(CUdeviceptr *pointer, size_t size, CUstream stream);
CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *pointer, size_t size, CUmemoryPool pool,
                                      CUstream stream);
CUresult cuMemFreeAsync_ptsz(CUdeviceptr pointer, CUstream stream);

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int device)
{
    CUresult result = ensure_initialized();
    if (result == CUDA_SUCCESS) {
        result = cuDeviceGetDefaultMemPool(pool, device);
    }
    return report(result);
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const struct cudaMemPoolProps *properties)
{
    CUresult result = ensure_initialized();
    if (result == CUDA_SUCCESS) {
        result = cuMemPoolCreate(pool, (const CUmemPoolProps *)properties);
    }
    return report(result);
}

cudaError_t cudaMallocAsync(void **pointer, size_t size, cudaStream_t stream)
{
    CUresult result = ensure_context();
    if (result == CUDA_SUCCESS) {
        result = cuMemAllocAsync((CUdeviceptr *)pointer, size, stream);
    }
    return report(result);
}

cudaError_t cudaMallocAsync_ptsz(void **pointer, size_t size, cudaStream_t stream)
{
    CUresult result = ensure_context();
    if (result == CUDA_SUCCESS) {
        result = cuMemAllocAsync_ptsz((CUdeviceptr *)pointer, size, stream);
    }
    return report(result);
}

cudaError_t cudaMallocFromPoolAsync(void **pointer, size_t size, cudaMemPool_t pool,
                                    cudaStream_t stream)
{
    CUresult result = ensure_context();
    if (result == CUDA_SUCCESS) {
        result = cuMemAllocFromPoolAsync((CUdeviceptr *)pointer, size, pool, stream);
    }
    return report(result);
}

cudaError_t cudaMallocFromPoolAsync_ptsz(void **pointer, size_t size, cudaMemPool_t pool,
                                         cudaStream_t stream)
{
    CUresult result = ensure_context();
    if (result == CUDA_SUCCESS) {
        result = cuMemAllocFromPoolAsync_ptsz((CUdeviceptr *)pointer, size, pool, stream);
    }
    return report(result);
}

cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream)
{
    CUresult result = ensure_initialized();
    if (result == CUDA_SUCCESS && pointer) {
        result = cuMemFreeAsync((CUdeviceptr)pointer, stream);
    }
    return report(result);
}

cudaError_t cudaFreeAsync_ptsz(void *pointer, cudaStream_t stream)
{
    CUresult result = ensure_initialized();
    if (result == CUDA_SUCCESS && pointer) {
        result = cuMemFreeAsync_ptsz((CUdeviceptr)pointer, stream);
    }
    return report(result);
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t bytes_to_keep)
{
    return report(cuMemPoolTrimTo(pool, bytes_to_keep));
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value)
{
    return report(cuMemPoolGetAttribute(pool, (CUmemPool_attribute)attribute, value));
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value)
{
    return report(cuMemPoolSetAttribute(pool, (CUmemPool_attribute)attribute, value));
}

/* PyTorch adds what graphs hold to the pool's counters. There are no graphs. */
cudaError_t cudaDeviceGetGraphMemAttribute(int device, enum cudaGraphMemAttributeType attribute,
                                           void *value)
{
    *(uint64_t *)value = 0;
    return cudaSuccess;
}
