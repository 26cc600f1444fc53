"""Makes NVIDIA's real libcuda, which LD_LIBRARY_PATH must lead to, work on the simulated GPU.

Each of its exports calls through a slot of a table. Importing this points those slots at the
simulator, in this process's memory. memprof knows a driver by its file's name, so it probes the
real one and not the copy that SIMULATED_DRIVER names.
"""

import ctypes
import os
import re
import struct
from ctypes import byref, c_void_p

from kit import Api

real = Api("libcuda.so.1")
_simulated = ctypes.CDLL(os.environ["SIMULATED_DRIVER"], os.RTLD_DEEPBIND)
_callbacks = []


def slot(function):
    """The pointer in `call *OFFSET(%rip)` or `jmp *OFFSET(%rip)`."""
    start = real.address(function)
    code = ctypes.string_at(start, 80)
    end = re.search(rb"\xff[\x15\x25]", code).end()
    return c_void_p.from_address(start + end + 4 + struct.unpack_from("<i", code, end)[0])


def implement(function, arguments, body):
    """Makes `function` call `body` with that many integers. Returns what it called before."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * arguments)
    before = signature(slot(function).value)
    _callbacks.append(signature(body))
    slot(function).value = ctypes.cast(_callbacks[-1], c_void_p).value
    return before


def look_up(name, version):
    """A function, as a statically linked runtime gets it."""
    address = c_void_p()
    real.call("cuGetProcAddress_v2", name.encode(), byref(address), version, 0, None)
    return ctypes.CFUNCTYPE(ctypes.c_int)(address.value)


def _redirect():
    with open(os.environ["SIMULATED_DRIVER"], "rb") as file:
        names = {name.decode() for name in re.findall(rb"cu[A-Z]\w+(?=\0)", file.read())}
    targets = {name: name for name in names if not name.startswith("cuGetProcAddress")}
    targets["cuDevicePrimaryCtxRelease"] = "cuDevicePrimaryCtxRelease_v2"
    targets["cuDeviceGetMemPool"] = "cuDeviceGetDefaultMemPool"
    for name, target in targets.items():
        if hasattr(real.library, name) and hasattr(_simulated, target):
            slot(name).value = ctypes.cast(_simulated[target], c_void_p).value


_redirect()
