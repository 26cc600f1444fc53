// Allocates from two lines of a function that is inlined, on two threads, and then fails.
#include <cstddef>
#include <cstdint>
#include <thread>

extern "C" {
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(uint64_t *pointer, size_t size);
}

namespace solver {
struct Grid {
  uint64_t cells = 0, halo = 0;

  int grow(size_t size) {
    int status = cuMemAlloc_v2(&cells, size);        // cells
    return status + cuMemAlloc_v2(&halo, size / 8);  // halo
  }
};
}  // namespace solver

int main() {
  void *context;
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) {
    return 1;
  }
  solver::Grid grid;
  int failed = 0;
  std::thread([&] { failed = cuCtxSetCurrent(context) || grid.grow(8000); }).join();
  if (failed || grid.grow(80000)) {
    return 1;
  }
  return cuMemAlloc_v2(&grid.cells, 1ull << 40) ? 0 : 1;  // too much
}
