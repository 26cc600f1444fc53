/* Each library has one lock. Its exported functions hold it while they read or change the core's
 * state, so the rest of the core is written as if there were one thread. */
#pragma once

void core_lock(void);
void core_unlock(void);
