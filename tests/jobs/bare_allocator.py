"""PyTorch's allocator without the rest of the wheel, as `support.bare_torch` sets it up."""

import ctypes
import json
import os
from ctypes import CFUNCTYPE, c_double, c_uint64


class BareAllocator:
    def __init__(self):
        setup = json.loads(os.environ["BARE_TORCH"])
        self.runtime = ctypes.CDLL(setup["runtime"])
        self.library = ctypes.CDLL(setup["library"])
        pointer = c_uint64.in_dll(self.library, setup["backend"])
        self.this = pointer.value
        self.methods = {name: ctypes.addressof(pointer) + at for name, at in setup["at"].items()}
        self.call("init", 1)

    def call(self, method, *arguments):
        types = [c_double if isinstance(it, float) else c_uint64 for it in arguments]
        return CFUNCTYPE(c_uint64, c_uint64, *types)(self.methods[method])(self.this, *arguments)

    def allocate(self, size):
        return self.call("raw_alloc", size)

    def allocate_on(self, stream, size):
        return self.call("raw_alloc_with_stream", size, stream)

    def empty_cache(self):
        # Newer versions take a pool's id.
        self.call("emptyCache", 0, 0)

    def set_memory_fraction(self, fraction):
        self.call("setMemoryFraction", fraction, 0)

    def set_settings(self, conf):
        """Only up to 2.6, whose `std::string` is one pointer."""
        setter = self.library["_ZN3c104cuda20CUDACachingAllocator20setAllocatorSettingsERKSs"]
        setter(ctypes.byref(ctypes.c_char_p(conf)))

    def free(self, address):
        self.call("raw_delete", address)

    def reserved(self):
        return c_uint64.in_dll(self.runtime, "bytes_handed_out").value
