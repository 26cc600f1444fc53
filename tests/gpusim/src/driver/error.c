/* Driver API: the text of errors. */
#include "core/types.h"

static const char *describe(status_t status)
{
    switch (status) {
    case SUCCESS:
        return "no error";
    case ERROR_INVALID_VALUE:
        return "invalid argument";
    case ERROR_OUT_OF_MEMORY:
        return "out of memory";
    case ERROR_NOT_INITIALIZED:
        return "initialization error";
    case ERROR_NO_DEVICE:
        return "no CUDA-capable device is detected";
    case ERROR_INVALID_DEVICE:
        return "invalid device ordinal";
    case ERROR_INVALID_CONTEXT:
        return "invalid device context";
    case ERROR_NOT_FOUND:
        return "named symbol not found";
    case ERROR_CONTEXT_IS_DESTROYED:
        return "context is destroyed";
    case ERROR_ALREADY_REGISTERED:
        return "part or all of the requested memory range is already mapped";
    case ERROR_NOT_REGISTERED:
        return "pointer does not correspond to a registered memory region";
    case ERROR_NOT_SUPPORTED:
        return "operation not supported (by gpusim)";
    }
    return "unknown error";
}

status_t cuGetErrorString(status_t status, const char **text)
{
    *text = describe(status);
    return SUCCESS;
}
