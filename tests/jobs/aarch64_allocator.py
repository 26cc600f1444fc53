"""Makes random requests of PyTorch's CUDA allocator, beside one call of the simulated driver."""

import random

from bare_allocator import BareAllocator
from kit import MIB, Cuda, pause, report

Cuda().allocate(64 * MIB)
allocator, rng, live = BareAllocator(), random.Random(1), {}
allocator.set_memory_fraction(0.5)
for _ in range(200):
    size = rng.randrange(1, 1 << 22)
    live[allocator.allocate(size)] = size  # A request.
    if rng.random() < 0.5:
        address = rng.choice(list(live))
        allocator.free(address)
        del live[address]
report(live=live, reserved=allocator.reserved())
pause()
