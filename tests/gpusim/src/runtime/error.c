/* Runtime API: errors. */
#include "runtime.h"

static __thread cudaError_t last_error;

cudaError_t report(CUresult result)
{
    if (result != CUDA_SUCCESS) {
        last_error = (cudaError_t)result;
    }
    return (cudaError_t)result;
}

cudaError_t cudaGetLastError(void)
{
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaPeekAtLastError(void)
{
    return last_error;
}

const char *cudaGetErrorString(cudaError_t error)
{
    const char *text;
    cuGetErrorString((CUresult)error, &text);
    return text;
}

const char *cudaGetErrorName(cudaError_t error)
{
    if (error == cudaErrorMemoryAllocation) {
        return "cudaErrorMemoryAllocation";
    }
    return cudaGetErrorString(error);
}
