#include "machine.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct machine settings;

/* A mistyped setting aborts, because a test on the wrong machine would mislead. */
static size_t read_setting(const char *name, size_t fallback, size_t maximum)
{
    const char *text = getenv(name);
    if (!text || !*text) {
        return fallback;
    }
    char *end;
    size_t value = strtoull(text, &end, 10);
    if (*end || value > maximum) {
        fprintf(stderr, "gpusim: %s must be a number from 0 to %zu\n", name, maximum);
        abort();
    }
    return value;
}

static void read_settings(void)
{
    const size_t max_mib = 1 << 22;
    settings.gpu_count = read_setting("GPUSIM_DEVICES", 1, MAX_GPUS);
    settings.capacity = read_setting("GPUSIM_CAPACITY_MIB", 8192, max_mib) * MIB;
    settings.context_overhead = read_setting("GPUSIM_CONTEXT_MIB", 300, max_mib) * MIB;
    settings.compute_capability = read_setting("GPUSIM_SM", 80, 999);
    settings.nvml_latency_ms = read_setting("GPUSIM_NVML_LATENCY_MS", 0, 999);
    settings.is_mig = read_setting("GPUSIM_MIG", 0, 1);
}

const struct machine *machine(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_settings);
    return &settings;
}

/* The number comes first so that short prefixes are unique. */
void gpu_uuid_text(int gpu, char text[GPU_UUID_SIZE])
{
    const char *kind = machine()->is_mig ? "MIG" : "GPU";
    snprintf(text, GPU_UUID_SIZE, "%s-%08x-0000-0000-0000-000000000000", kind, gpu + 1);
}

void gpu_uuid_bytes(int gpu, unsigned char bytes[16])
{
    memset(bytes, 0, 16);
    bytes[3] = gpu + 1;
}

int gpu_pci_bus(int gpu)
{
    return machine()->is_mig ? 1 : gpu + 1;
}
