"""Runs a function on many fresh GPUs, each in a fork, so that PyTorch is imported only once."""

import json
import os
import sys

import torch
import torch._dynamo  # An optimizer would import this in each fork.
from kit import report


def outcome(work, **options):
    """Runs `work`, and reports what PyTorch's own counters say."""
    try:
        work(**options)
        fits = True
    except torch.OutOfMemoryError:
        fits = False
    stats = torch.cuda.memory_stats()
    report(
        fits=fits,
        peak_allocated_bytes=stats["allocated_bytes.all.peak"],
        peak_reserved_bytes=stats["reserved_bytes.all.peak"],
        retries=stats["num_alloc_retries"],
        granted=stats["allocation.all.allocated"],
    )


def main(work):
    """The argument is the JSON of one run's options, or of a list of runs to fork."""
    runs = json.loads(sys.argv[1])
    if isinstance(runs, dict):
        return outcome(work, **runs)
    for options in runs:
        if (child := os.fork()) == 0:
            os.environ["GPUSIM_LEDGER"] += str(os.getpid())
            os.environ["GPUSIM_CAPACITY_MIB"] = str(options.pop("capacity_mib", 8192))
            torch._C._accelerator_setAllocatorSettings(options.pop("conf", ""))
            outcome(work, **options)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, options
    return None
