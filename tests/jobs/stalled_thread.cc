// In a fork, a thread that is about to keep 64 bytes stalls where it would hand over the ring, and the
// main thread keeps 700. With an argument the first then goes on, and the main thread keeps 13 more.
// Prints the fork's PID, and fails if that is left with another descriptor. Link it with -rdynamic.
#include <c10/core/CPUAllocator.h>
#include <dlfcn.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <filesystem>
#include <semaphore>
#include <thread>

static thread_local bool stalls;
static std::binary_semaphore has_stalled{0}, may_resume{0};

extern "C" long syscall(long number, ...) noexcept {
  static auto original = reinterpret_cast<long (*)(long, ...)>(dlsym(RTLD_NEXT, "syscall"));
  if (stalls && number == SYS_sendmsg) {
    has_stalled.release();
    may_resume.acquire();
  }
  long words[6];
  va_list arguments;
  va_start(arguments, number);
  for (long &word : words) word = va_arg(arguments, long);
  va_end(arguments);
  return original(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}

int main(int count, char **) {
  c10::Allocator *allocator = c10::GetDefaultCPUAllocator();
  if (pid_t child = fork()) {
    int status;
    std::printf("%d\n", waitpid(child, &status, 0));
    return status != 0;
  }
  auto descriptors = [] { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); };
  auto before = descriptors();
  c10::DataPtr kept[3];
  std::thread first([&] {
    stalls = true;
    kept[0] = allocator->allocate(64);
  });
  has_stalled.acquire();
  kept[1] = allocator->allocate(700);
  if (count == 1) _exit(0);
  may_resume.release();
  first.join();
  // This gives the collector time to receive the ring again.
  usleep(200'000);
  kept[2] = allocator->allocate(13);
  _exit(descriptors() != before);
}
