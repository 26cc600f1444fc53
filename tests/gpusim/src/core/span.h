/* Sets of address ranges that do not overlap, with logarithmic look-up. A record embeds a span as
 * its first member, so a span that is found can be cast back to the record. */
#pragma once
#include "types.h"

struct span {
    uintptr_t base;
    size_t size; /* never 0 */
};

struct span_set {
    void *root;
};

/* The span must not overlap any member. */
void span_insert(struct span_set *set, struct span *span);
void span_remove(struct span_set *set, struct span *span);

/* Any member that overlaps the range, or NULL. */
struct span *span_find(const struct span_set *set, uintptr_t base, size_t size);
