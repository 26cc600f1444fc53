/* A pluggable allocator for a MemPool, whose memory can be unmapped under live tensors. It makes the
 * driver calls that vLLM's and SGLang's sleep modes make. */
#include <stddef.h>
#include <stdint.h>

int cuMemAddressReserve(uint64_t *, size_t, size_t, uint64_t, uint64_t);
int cuMemAddressFree(uint64_t, size_t);
int cuMemCreate(uint64_t *, size_t, const void *, uint64_t);
int cuMemRelease(uint64_t);
int cuMemMap(uint64_t, size_t, size_t, uint64_t, uint64_t);
int cuMemUnmap(uint64_t, size_t);

static struct segment {
    uint64_t address, size, handle;
} segments[256];
static int count;

static int map(struct segment *segment)
{
    static const int on_first_gpu[32] = {1, 0, 1, 0};
    int status = cuMemCreate(&segment->handle, segment->size, on_first_gpu, 0);
    return status ? status : cuMemMap(segment->address, segment->size, 0, segment->handle, 0);
}

static void unmap(struct segment *segment)
{
    if (segment->handle) {
        cuMemUnmap(segment->address, segment->size);
        cuMemRelease(segment->handle);
        segment->handle = 0;
    }
}

void *pool_malloc(size_t size, int device, void *stream)
{
    struct segment *segment = &segments[count++];
    segment->size = size;
    cuMemAddressReserve(&segment->address, size, 0, 0, 0);
    return map(segment) ? NULL : (void *)segment->address;
}

void pool_free(void *pointer, size_t size, int device, void *stream)
{
    for (int index = 0; index < count; index++) {
        if (segments[index].address == (uint64_t)pointer) {
            unmap(&segments[index]);
            cuMemAddressFree(segments[index].address, size);
            segments[index].address = 0;
        }
    }
}

void pool_sleep(void)
{
    for (int index = 0; index < count; index++) {
        unmap(&segments[index]);
    }
}

int pool_wake(void)
{
    int status = 0;
    for (int index = 0; index < count && !status; index++) {
        if (segments[index].address && !segments[index].handle) {
            status = map(&segments[index]);
        }
    }
    return status;
}
