/* The calling thread's current context. */
#pragma once
#include "core/context.h"

/* NULL if the thread has none. */
__attribute__((visibility("hidden"))) struct context *current_context(void);
