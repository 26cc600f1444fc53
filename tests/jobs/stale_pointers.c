// A preloaded malloc whose chunks come full of one pointer, as a reused chunk may.
#include <stddef.h>

void *__libc_malloc(size_t size);

void *stale_pointer;

void *malloc(size_t size) {
    void **chunk = __libc_malloc(size);
    if (chunk && stale_pointer)
        for (size_t word = 0; word < size / 8 && word < 512; word++) chunk[word] = stale_pointer;
    return chunk;
}
