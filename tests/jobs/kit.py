"""Helpers for traced jobs: reporting to the test, and calling C libraries."""

import ctypes
import json
import os
import sys
import time
from ctypes import byref, c_uint64

MIB = 1 << 20


def report(**values):
    # One write, so that the lines of several processes stay whole.
    os.write(1, f"RESULT {json.dumps({'pid': os.getpid(), **values})}\n".encode())


def pause():
    os.write(1, b"PAUSED\n")
    sys.stdin.readline()


def median_time(step, seconds):
    times, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]


class Api:
    """A library whose calls must succeed. Plain integers are passed as 64 bits."""

    def __init__(self, name):
        self.library = ctypes.CDLL(str(name))

    def status(self, function, *arguments):
        c_arguments = [c_uint64(a) if isinstance(a, int) else a for a in arguments]
        return self.library[function](*c_arguments)

    def call(self, function, *arguments):
        status = self.status(function, *arguments)
        assert status == 0, f"{function} gave {status}"

    def get(self, function, *arguments):
        """Calls a function whose first argument receives a pointer or a handle."""
        result = c_uint64()
        self.call(function, byref(result), *arguments)
        return result.value

    def address(self, function):
        return ctypes.cast(self.library[function], ctypes.c_void_p).value


class Cuda(Api):
    def __init__(self, name="libcuda.so.1", device=0):
        super().__init__(name)
        self.call("cuInit", 0)
        self.use(device)

    def use(self, device):
        self.call("cuCtxSetCurrent", self.get("cuDevicePrimaryCtxRetain", device))

    def allocate(self, size):
        return self.get("cuMemAlloc_v2", size)

    def free(self, pointer):
        self.call("cuMemFree_v2", pointer)


def properties(device):
    """Properties for `cuMemCreate` or `cuMemPoolCreate`: pinned, on this device."""
    return (ctypes.c_int * 32)(1, 0, 1, device)


def nvml_used(index):
    """Returns NVML's used bytes for this process on the node's GPU `index`."""
    nvml = Api("libnvidia-ml.so.1")
    nvml.call("nvmlInit_v2")
    device, count, rows = c_uint64(), ctypes.c_uint(64), (c_uint64 * 3 * 64)()
    nvml.call("nvmlDeviceGetHandleByIndex_v2", index, byref(device))
    nvml.call("nvmlDeviceGetComputeRunningProcesses_v3", device, byref(count), rows)
    return {row[0] & 0xFFFFFFFF: row[1] for row in rows[: count.value]}.get(os.getpid())


def torch_counters(device=0):
    """PyTorch's own counters, under memprof's names."""
    import torch

    stats = torch.cuda.memory_stats(device)
    return {
        "allocated_bytes": stats["allocated_bytes.all.current"],
        "peak_allocated_bytes": stats["allocated_bytes.all.peak"],
        "reserved_bytes": stats["reserved_bytes.all.current"],
        "peak_reserved_bytes": stats["reserved_bytes.all.peak"],
        "allocations": stats["allocation.all.allocated"],
        "frees": stats["allocation.all.freed"],
        "out_of_memory": stats["num_ooms"],
    }


def torch_bytes(size, device=0):
    import torch

    return torch.empty(size, dtype=torch.uint8, device=device)
