/* Memory for the simulator's own records. Running out aborts, so that it is never mistaken for a
 * full GPU. */
#pragma once
#include <stdio.h>
#include <stdlib.h>

static inline void *heap_require(void *pointer)
{
    if (!pointer) {
        fputs("gpusim: out of host memory\n", stderr);
        abort();
    }
    return pointer;
}

static inline void *heap_zeroed(size_t size)
{
    return heap_require(calloc(1, size));
}
