/* The GPUs that this process sees, in the order in which it sees them. The list is fixed at
 * initialisation, so reading it needs no lock. */
#pragma once
#include "types.h"

/* Make every GPU visible that the process's cgroup allows. */
void devices_init(void);

/* Filter and reorder the visible GPUs by a list in the syntax of CUDA_VISIBLE_DEVICES. NULL keeps
 * them all. Fails if none is left. */
status_t devices_select(const char *list);

bool devices_initialized(void);
int devices_count(void);
status_t device_check(int device);

/* The physical index of a device that passed device_check. */
int device_gpu(int device);
