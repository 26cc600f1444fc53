/* As much of the CUDA runtime as PyTorch's allocator needs, for any version of either. */

#include <stddef.h>
#include <stdint.h>

#define TOTAL_BYTES (8ULL << 30)

static uint64_t next_address = 0x7000ULL << 28;
uint64_t bytes_handed_out;

int cudaMalloc(uint64_t *pointer, size_t size)
{
    *pointer = next_address;
    next_address += size;
    bytes_handed_out += size;
    return 0;
}

static int set_result(int *result, int value)
{
    *result = value;
    return 0;
}

int cudaMemGetInfo(size_t *free, size_t *total)
{
    *total = TOTAL_BYTES;
    *free = *total - bytes_handed_out;
    return 0;
}

/* `cudaDeviceProp` has `totalGlobalMem` after 288 bytes of names. */
int cudaGetDeviceProperties(uint64_t *properties, int device)
{
    properties[288 / sizeof *properties] = TOTAL_BYTES;
    return 0;
}

int cudaGetDevice(int *device) { return set_result(device, 0); }
int cudaGetDeviceCount(int *count) { return set_result(count, 1); }
int cudaStreamIsCapturing(void *stream, int *status) { return set_result(status, 0); }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return set_result(status, 0); }
