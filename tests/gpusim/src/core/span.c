#include "span.h"

#include <search.h>

#include "heap.h"

/* Spans that overlap compare equal. Subtracting the bases avoids overflow. */
static int compare(const void *left_pointer, const void *right_pointer)
{
    const struct span *left = left_pointer;
    const struct span *right = right_pointer;
    if (left->base < right->base) {
        return right->base - left->base < left->size ? 0 : -1;
    }
    return left->base - right->base < right->size ? 0 : 1;
}

void span_insert(struct span_set *set, struct span *span)
{
    heap_require(tsearch(span, &set->root, compare));
}

void span_remove(struct span_set *set, struct span *span)
{
    tdelete(span, &set->root, compare);
}

struct span *span_find(const struct span_set *set, uintptr_t base, size_t size)
{
    struct span key = {.base = base, .size = size};
    struct span **node = tfind(&key, &set->root, compare);
    return node ? *node : NULL;
}
