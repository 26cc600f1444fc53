/* Built under cuBLAS's name, and preloaded before the simulated one. Like the real library, it takes
 * memory of its own from the driver for each handle. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

int cuMemAlloc_v2(uint64_t *pointer, size_t size);

int cublasCreate_v2(void **handle) {
  int (*create)(void **) = dlsym(RTLD_NEXT, "cublasCreate_v2");
  uint64_t pointer;
  return cuMemAlloc_v2(&pointer, 8 << 20) ? 3 : create(handle);
}
