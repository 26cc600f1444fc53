/* HIP: initialisation and the choice of device. */
#include <pthread.h>
#include <stdlib.h>

#include "core/devices.h"
#include "core/lock.h"
#include "current.h"

static status_t init_status;
static __thread int current_device;

static void find_devices(void)
{
    /* Separate books keep HIP's processes out of NVML. */
    ledger_use_suffix(".hip");
    devices_init();
    init_status = devices_select(getenv("ROCR_VISIBLE_DEVICES"));
    if (init_status != SUCCESS) {
        return;
    }
    /* This list counts among the devices that the first one left. */
    const char *list = getenv("HIP_VISIBLE_DEVICES");
    if (!list) {
        list = getenv("CUDA_VISIBLE_DEVICES");
    }
    init_status = devices_select(list);
}

status_t ensure_initialized(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_devices);
    return init_status;
}

struct context *current_context(void)
{
    return context_primary(current_device);
}

status_t hipInit(unsigned flags)
{
    return ensure_initialized();
}

status_t hipGetDeviceCount(int *count)
{
    status_t status = ensure_initialized();
    *count = devices_count();
    return status;
}

status_t hipSetDevice(int device)
{
    status_t status = ensure_initialized();
    if (status == SUCCESS) {
        status = device_check(device);
    }
    if (status == SUCCESS) {
        current_device = device;
    }
    return status;
}

status_t hipGetDevice(int *device)
{
    status_t status = ensure_initialized();
    if (status == SUCCESS) {
        *device = current_device;
    }
    return status;
}

status_t hipDeviceReset(void)
{
    status_t status = ensure_initialized();
    if (status == SUCCESS) {
        core_lock();
        context_reset(current_context());
        core_unlock();
    }
    return status;
}
