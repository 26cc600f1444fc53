/* Allocates from its first instruction on, as fast as it can, and keeps the last allocation.
 * Usage: churn COUNT */
#include <stdint.h>
#include <stdlib.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(uint64_t *pointer, size_t size);
int cuMemFree_v2(uint64_t pointer);

int main(int argc, char **argv) {
  void *context;
  if (argc != 2 || cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) {
    return 1;
  }
  for (long left = atol(argv[1]); left > 0; left--) {
    uint64_t pointer;
    if (cuMemAlloc_v2(&pointer, 4096) || (left > 1 && cuMemFree_v2(pointer))) {
      return 1;
    }
  }
  return 0;
}
