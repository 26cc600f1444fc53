// A stand-in for TensorFlow's pool, with the name and the hook of the real one.

#include <cstdint>
#include <string_view>

extern "C" int cuMemAlloc_v2(uint64_t *, size_t);

namespace tsl {
struct BFCAllocator {
    uint64_t region, used;
    [[gnu::noipa]] void Extend(size_t size) { cuMemAlloc_v2(&region, size); used = 0; }
    [[gnu::noipa]] void AddTraceMe(std::string_view, const void *, long, long) {}
};
}

extern "C" void use_pool(size_t reserved, long size, int count)
{
    static tsl::BFCAllocator pool;
    pool.Extend(reserved);
    for (; count > 0; count--, pool.used += size)
        pool.AddTraceMe("MemoryAllocation", (void *)(pool.region + pool.used), size, size);
}
