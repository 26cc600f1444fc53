/* Blocks come in powers of two, cut from large mappings, because a mapping for each would run into
 * vm.max_map_count. The block freed last is reused first, so a tracer meets recycled addresses as
 * it does on a real driver. */
#include "address.h"

#include <sys/mman.h>

#include "heap.h"

#define MIN_DEVICE_ORDER 9 /* 512 bytes */
#define MIN_HOST_ORDER 12  /* a page */
#define MAX_ORDER 44
#define MIN_SLAB_SIZE (64 * MIB)

struct free_block {
    struct free_block *next;
    uintptr_t base;
};

struct size_class {
    struct free_block *free_blocks;
    uintptr_t slab_next;
    uintptr_t slab_end;
};

static struct size_class size_classes[SPACE_COUNT][MAX_ORDER + 1];

static int order_of(enum address_space space, size_t size)
{
    int order = space == SPACE_HOST ? MIN_HOST_ORDER : MIN_DEVICE_ORDER;
    while (((size_t)1 << order) < size) {
        order++;
    }
    return order;
}

static bool map_slab(struct size_class *class, enum address_space space, size_t block_size)
{
    size_t slab_size = round_up(MIN_SLAB_SIZE, block_size);
    int protection = space == SPACE_HOST ? PROT_READ | PROT_WRITE : PROT_NONE;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    /* The extra block leaves room to align. */
    void *mapping = mmap(NULL, slab_size + block_size, protection, flags, -1, 0);
    if (mapping == MAP_FAILED) {
        return false;
    }
    class->slab_next = round_up((uintptr_t)mapping, block_size);
    class->slab_end = class->slab_next + slab_size;
    return true;
}

uintptr_t address_take(enum address_space space, size_t size)
{
    if (size > (size_t)1 << MAX_ORDER) {
        return 0;
    }
    int order = order_of(space, size);
    struct size_class *class = &size_classes[space][order];
    struct free_block *block = class->free_blocks;
    if (block) {
        uintptr_t base = block->base;
        class->free_blocks = block->next;
        free(block);
        return base;
    }
    size_t block_size = (size_t)1 << order;
    if (class->slab_next == class->slab_end && !map_slab(class, space, block_size)) {
        return 0;
    }
    uintptr_t base = class->slab_next;
    class->slab_next += block_size;
    return base;
}

void address_return(enum address_space space, uintptr_t base, size_t size)
{
    if (space == SPACE_HOST) {
        madvise((void *)base, size, MADV_DONTNEED);
    }
    struct size_class *class = &size_classes[space][order_of(space, size)];
    struct free_block *block = heap_zeroed(sizeof *block);
    block->base = base;
    block->next = class->free_blocks;
    class->free_blocks = block;
}
