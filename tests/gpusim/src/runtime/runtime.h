/* What the runtime's files share. The runtime is a thin layer over the driver's exported functions,
 * and the error numbers in use are the same in both APIs. */
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#pragma GCC visibility push(hidden)

/* Keep a failure for cudaGetLastError, and return it as the runtime's type. */
cudaError_t report(CUresult result);

/* Call cuInit, the first time. */
CUresult ensure_initialized(void);

/* Initialise, and give the thread a context if it has none. */
CUresult ensure_context(void);

#pragma GCC visibility pop
