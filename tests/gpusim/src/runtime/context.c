/* Runtime API: lazy initialisation and the choice of device. */
#include <pthread.h>

#include "core/lock.h"
#include "core/machine.h"
#include "runtime.h"

static CUresult init_result;
static CUcontext primary_contexts[MAX_GPUS];

/* The device to use while the thread has no context. */
static __thread int chosen_device;

static void initialize_driver(void)
{
    init_result = cuInit(0);
}

CUresult ensure_initialized(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, initialize_driver);
    return init_result;
}

static CUresult bind_primary_context(int device)
{
    if (device < 0 || device >= MAX_GPUS) {
        return CUDA_ERROR_INVALID_DEVICE;
    }
    CUresult result = CUDA_SUCCESS;
    core_lock();
    if (!primary_contexts[device]) {
        result = cuDevicePrimaryCtxRetain(&primary_contexts[device], device);
    }
    core_unlock();
    return result == CUDA_SUCCESS ? cuCtxSetCurrent(primary_contexts[device]) : result;
}

CUresult ensure_context(void)
{
    CUresult result = ensure_initialized();
    if (result != CUDA_SUCCESS) {
        return result;
    }
    CUcontext context;
    cuCtxGetCurrent(&context);
    return context ? CUDA_SUCCESS : bind_primary_context(chosen_device);
}

static int current_device(void)
{
    CUdevice device;
    return cuCtxGetDevice(&device) == CUDA_SUCCESS ? device : chosen_device;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = 0;
    CUresult result = ensure_initialized();
    if (result == CUDA_SUCCESS) {
        result = cuDeviceGetCount(count);
    }
    return report(result);
}

cudaError_t cudaGetDevice(int *device)
{
    CUresult result = ensure_initialized();
    if (result == CUDA_SUCCESS) {
        *device = current_device();
    }
    return report(result);
}

cudaError_t cudaSetDevice(int device)
{
    CUresult result = ensure_initialized();
    if (result == CUDA_SUCCESS) {
        result = bind_primary_context(device);
    }
    if (result == CUDA_SUCCESS) {
        chosen_device = device;
    }
    return report(result);
}

cudaError_t cudaDeviceSynchronize(void)
{
    return report(ensure_context());
}

/* NVIDIA's runtimes call the unsuffixed function, which cuda.h hides behind a macro. */
#undef cuDevicePrimaryCtxReset
CUresult cuDevicePrimaryCtxReset(CUdevice device);

/* The context stays retained, and the driver starts it again at its next use. */
cudaError_t cudaDeviceReset(void)
{
    CUresult result = ensure_initialized();
    if (result == CUDA_SUCCESS) {
        result = cuDevicePrimaryCtxReset(current_device());
    }
    return report(result);
}
