/* HIP has no explicit start and no contexts of its own: any call initialises it, and each thread
 * works in the primary context of its chosen device. */
#pragma once
#include "core/context.h"

#pragma GCC visibility push(hidden)

/* Find the visible devices, the first time. Fails if there is none. */
status_t ensure_initialized(void);

/* Call with the lock held, after ensure_initialized has succeeded. */
struct context *current_context(void);

#pragma GCC visibility pop
