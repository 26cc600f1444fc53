#include "devices.h"

#include <stdlib.h>
#include <string.h>

#include "machine.h"

#define NO_MATCH (-1)

static bool initialized;
static int visible_gpus[MAX_GPUS];
static int visible_count;

static int match_uuid_prefix(const char *prefix, size_t length)
{
    int match = NO_MATCH;
    for (int device = 0; device < visible_count; device++) {
        char uuid[GPU_UUID_SIZE];
        gpu_uuid_text(visible_gpus[device], uuid);
        if (strncmp(uuid, prefix, length) != 0) {
            continue;
        }
        if (match != NO_MATCH) {
            return NO_MATCH;
        }
        match = device;
    }
    return match;
}

/* The device that one entry of a list names. */
static int match_entry(const char *entry, size_t length)
{
    if (strncmp(entry, "GPU-", 4) == 0 || strncmp(entry, "MIG-", 4) == 0) {
        return match_uuid_prefix(entry, length);
    }
    char *end;
    long index = strtol(entry, &end, 10);
    if (end == entry || index < 0 || index >= visible_count) {
        return NO_MATCH;
    }
    return index;
}

static status_t apply_list(const char *list)
{
    int chosen_gpus[MAX_GPUS];
    int chosen_count = 0;
    bool seen[MAX_GPUS] = {false};
    while (*list) {
        size_t length = strcspn(list, ",");
        int device = match_entry(list, length);
        if (device == NO_MATCH) {
            break;
        }
        if (seen[device]) { /* a repeat voids the whole list */
            visible_count = 0;
            return ERROR_INVALID_DEVICE;
        }
        seen[device] = true;
        chosen_gpus[chosen_count] = visible_gpus[device];
        chosen_count++;
        list += length;
        if (*list == ',') {
            list++;
        }
    }
    memcpy(visible_gpus, chosen_gpus, chosen_count * sizeof chosen_gpus[0]);
    visible_count = chosen_count;
    return SUCCESS;
}

void devices_init(void)
{
    visible_count = machine()->gpu_count;
    for (int gpu = 0; gpu < visible_count; gpu++) {
        visible_gpus[gpu] = gpu;
    }
    const char *allowed = getenv("GPUSIM_CGROUP_DEVICES");
    if (allowed) {
        apply_list(allowed);
    }
    initialized = true;
}

status_t devices_select(const char *list)
{
    status_t status = list ? apply_list(list) : SUCCESS;
    if (status == SUCCESS && visible_count == 0) {
        return ERROR_NO_DEVICE;
    }
    return status;
}

bool devices_initialized(void)
{
    return initialized && visible_count > 0;
}

int devices_count(void)
{
    return visible_count;
}

status_t device_check(int device)
{
    if (!devices_initialized()) {
        return ERROR_NOT_INITIALIZED;
    }
    return device >= 0 && device < visible_count ? SUCCESS : ERROR_INVALID_DEVICE;
}

int device_gpu(int device)
{
    return visible_gpus[device];
}
