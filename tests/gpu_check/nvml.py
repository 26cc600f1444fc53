"""NVML through ctypes: a reading that owes nothing to memprof."""

import ctypes
import os
from ctypes import byref, c_uint, c_uint64, c_void_p


class ProcessInfo(ctypes.Structure):
    """`nvmlProcessInfo_v2_t` (nvml.h)."""

    _fields_ = (("pid", c_uint), ("used", c_uint64), ("instances", c_uint * 2))


class Nvml:
    def __init__(self):
        self.library, count = ctypes.CDLL("libnvidia-ml.so.1"), c_uint()
        self.call("nvmlInit_v2")
        self.call("nvmlDeviceGetCount_v2", byref(count))
        self.devices = [c_void_p() for _ in range(count.value)]
        for index, device in enumerate(self.devices):
            self.call("nvmlDeviceGetHandleByIndex_v2", index, byref(device))

    def call(self, function, *arguments):
        if status := self.library[function](*arguments):
            raise OSError(f"{function} returned {status}")

    def used(self, device):
        total_free_used = (c_uint64 * 3)()
        self.call("nvmlDeviceGetMemoryInfo", device, total_free_used)
        return total_free_used[2]

    def processes(self, device):
        count, rows = c_uint(1024), (ProcessInfo * 1024)()
        self.call("nvmlDeviceGetComputeRunningProcesses_v2", device, byref(count), rows)
        return [(row.pid, row.used) for row in rows[: count.value]]


def reading():
    """`process_bytes` is None where NVML does not know this process, as in many containers."""
    found = {"process_bytes": None, "device_bytes": None}
    try:
        nvml = Nvml()
        found["processes"] = [it for device in nvml.devices for it in nvml.processes(device)]
        own = [used for pid, used in found["processes"] if pid == os.getpid() and used < 1 << 63]
        found["process_bytes"] = sum(own) if own else None
        found["device_bytes"] = sum(map(nvml.used, nvml.devices))
    except (OSError, AttributeError) as error:
        found["error"] = str(error)
    return found
