// Takes and returns host blocks through PyTorch's own allocator, with no interpreter to slow it.
// Usage: tensor_loop COUNT [SECONDS]. It stops at whichever limit comes first.
#include <c10/core/CPUAllocator.h>

#include <chrono>
#include <cstdlib>

int main(int count, char **arguments) {
  using Clock = std::chrono::steady_clock;
  auto end = Clock::now() + std::chrono::seconds(count > 2 ? std::atol(arguments[2]) : 86400);
  c10::Allocator *allocator = c10::GetDefaultCPUAllocator();
  for (long left = std::atol(arguments[1]); left > 0 && (left % 4096 || Clock::now() < end); left--) {
    allocator->allocate(64 + left % 1000);
  }
}
