"""Makes each kind of allocation through one API, keeps one of each, and reports what it holds.

Usage: every_call.py driver|runtime|hip LIBRARY. It needs two GPUs, and works on the second.
"""

import ctypes
import sys
from ctypes import byref, c_uint64

from kit import MIB, Api, Cuda, properties, report

NAMES = {
    "plain": ("cuMemAlloc_v2", "cudaMalloc", "hipMalloc"),
    "pitched": ("cuMemAllocPitch_v2", "cudaMallocPitch", "hipMemAllocPitch"),
    "3d": (None, "cudaMalloc3D", "hipMalloc3D"),
    "managed": ("cuMemAllocManaged", "cudaMallocManaged", "hipMallocManaged"),
    "async": ("cuMemAllocAsync_ptsz", "cudaMallocAsync", "hipMallocAsync"),
    "pool": ("cuMemPoolCreate", "cudaMemPoolCreate", "hipMemPoolCreate"),
    "from pool": ("cuMemAllocFromPoolAsync", "cudaMallocFromPoolAsync", "hipMallocFromPoolAsync"),
    "pinned": ("cuMemAllocHost_v2", "cudaHostAlloc", "hipMemAllocHost"),
    "register": ("cuMemHostRegister_v2", "cudaHostRegister", "hipHostRegister"),
    "free": ("cuMemFree_v2", "cudaFree", "hipFree"),
    "free async": ("cuMemFreeAsync", "cudaFreeAsync", "hipFreeAsync"),
    "free pinned": ("cuMemFreeHost", "cudaFreeHost", "hipHostFree"),
    "unregister": ("cuMemHostUnregister", "cudaHostUnregister", "hipHostUnregister"),
}


class Extent(ctypes.Structure):
    _fields_ = (("width", c_uint64), ("height", c_uint64), ("depth", c_uint64))


flavour = ["driver", "runtime", "hip"].index(sys.argv[1])
name = {kind: names[flavour] for kind, names in NAMES.items()}
if flavour == 0:
    api = Cuda(sys.argv[2], device=1)
else:
    api = Api(sys.argv[2])
    api.call([None, "cudaSetDevice", "hipSetDevice"][flavour], 1)
pool_on_first_gpu = api.get(name["pool"], properties(0))
buffers = []


def allocate_one_of_each():
    """Yields a device, a size, a pointer and how to free it."""
    yield "gpu:1", 12345, api.get(name["plain"], 12345), "free"
    pitch = c_uint64()
    pointer = api.get(name["pitched"], byref(pitch), 1000, 30, 4)
    yield "gpu:1", pitch.value * 30, pointer, "free"
    if name["3d"]:
        pitched = (c_uint64 * 4)()
        api.call(name["3d"], pitched, Extent(700, 5, 3))
        yield "gpu:1", pitched[1] * 5 * 3, pitched[0], "free"
    yield "gpu:1", 3 * MIB, api.get(name["managed"], 3 * MIB, 1), "free"
    yield "gpu:1", 5 * MIB, api.get(name["async"], 5 * MIB, 0), "free async"
    yield "gpu:0", 7 * MIB, api.get(name["from pool"], 7 * MIB, pool_on_first_gpu, 0), "free async"
    yield "cpu", 4096, api.get(name["pinned"], 4096, 0), "free pinned"
    buffers.append(ctypes.create_string_buffer(8192))
    api.call(name["register"], buffers[-1], 8192, 0)
    yield "cpu", 8192, ctypes.addressof(buffers[-1]), "unregister"


kept = list(allocate_one_of_each())
for _, _, pointer, how in list(allocate_one_of_each()):
    api.call(name[how], pointer, 0)
failure = api.status(name["plain"], byref(c_uint64()), 1 << 40)

sizes = {}
for device, size, _, _ in kept:
    sizes.setdefault(device, []).append(size)
report(sizes=sizes, plain=name["plain"], failure=failure)
