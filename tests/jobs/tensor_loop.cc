// Takes and returns host blocks through PyTorch's own allocator, with no interpreter to slow it.
// Usage: tensor_loop COUNT
#include <c10/core/CPUAllocator.h>

#include <cstdlib>

int main(int, char **argv) {
  c10::Allocator *allocator = c10::GetDefaultCPUAllocator();
  for (long left = std::atol(argv[1]); left > 0; left--) {
    allocator->allocate(64 + left % 1000);
  }
}
