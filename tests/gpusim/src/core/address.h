/* The addresses that allocations return. */
#pragma once
#include "types.h"

enum address_space {
    SPACE_DEVICE, /* faults when touched, and costs no RAM */
    SPACE_HOST,   /* readable and writable */
    SPACE_COUNT,
};

/* A range aligned to its size rounded up to a power of two, or 0 if there is no room. */
uintptr_t address_take(enum address_space space, size_t size);
void address_return(enum address_space space, uintptr_t base, size_t size);
