"""PyTorch's allocator without the rest of the wheel, as `support.bare_torch` sets it up."""

import ctypes
import json
import os
from ctypes import CFUNCTYPE, c_uint64


class BareAllocator:
    def __init__(self):
        setup = json.loads(os.environ["BARE_TORCH"])
        self.runtime = ctypes.CDLL(setup["runtime"])
        pointer = c_uint64.in_dll(ctypes.CDLL(setup["library"]), setup["backend"])
        self.this = pointer.value
        self.methods = {name: ctypes.addressof(pointer) + at for name, at in setup["at"].items()}
        self.call("init", 1)

    def call(self, method, argument):
        return CFUNCTYPE(c_uint64, c_uint64, c_uint64)(self.methods[method])(self.this, argument)

    def allocate(self, size):
        return self.call("raw_alloc", size)

    def free(self, address):
        self.call("raw_delete", address)

    def reserved(self):
        return c_uint64.in_dll(self.runtime, "bytes_handed_out").value
