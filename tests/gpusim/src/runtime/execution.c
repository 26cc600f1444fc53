/* Runtime API: copies, streams, events and kernels. Nothing runs, so all work is done at once. */
#include <stdatomic.h>
#include <string.h>

#include "runtime.h"

/* Distinct, and clear of the small values that name the default streams. */
static void *new_handle(void)
{
    static atomic_uintptr_t issued;
    return (void *)((atomic_fetch_add(&issued, 1) + 1) << 8);
}

/* The device holds no data: writes are dropped and reads give zeros. */
static cudaError_t copy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind)
{
    if (kind == cudaMemcpyDeviceToHost) {
        memset(target, 0, size);
    } else if (kind == cudaMemcpyHostToHost) {
        memmove(target, source, size);
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind)
{
    return copy(target, source, size, kind);
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    return copy(target, source, size, kind);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority)
{
    *stream = new_handle();
    return report(ensure_context());
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
{
    *status = cudaStreamCaptureStatusNone;
    return report(ensure_context());
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count)
{
    *status = cudaStreamCaptureStatusNone;
    return report(ensure_context());
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    *event = new_handle();
    return report(ensure_context());
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end)
{
    *milliseconds = 0;
    return cudaSuccess;
}

/* This runs while libraries load, so it must not initialise the driver: the program may yet set
 * CUDA_VISIBLE_DEVICES. */
void **__cudaRegisterFatBinary(void *fat_binary)
{
    static void *module;
    return &module;
}

cudaError_t __cudaLaunchKernel(void)
{
    return report(ensure_context());
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                             size_t shared_memory, cudaStream_t stream)
{
    return report(ensure_context());
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel)
{
    /* All devices are alike, so ask the first. */
    int major = 0;
    int minor = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, 0);
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024,
        .numRegs = 32,
        .ptxVersion = major * 10 + minor,
        .binaryVersion = major * 10 + minor,
    };
    return cudaSuccess;
}

/* Host code divides by the occupancy, so it cannot be left at zero. */
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel,
                                                          int block_size, size_t shared_memory)
{
    *blocks = 2;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel,
                                                                   int block_size,
                                                                   size_t shared_memory,
                                                                   unsigned flags)
{
    *blocks = 2;
    return cudaSuccess;
}
