/* Built under the name of NCCL, cuBLAS or any other library that takes memory of its own. */
#include <stddef.h>
#include <stdint.h>

int cuMemAlloc_v2(uint64_t *pointer, size_t size);

int take_buffer(size_t size) {
  uint64_t pointer;
  return cuMemAlloc_v2(&pointer, size);
}
