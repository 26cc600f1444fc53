"""Snapshots of seeded random requests. The argument is a JSON list, with each run's options.

Each run reports PyTorch's own totals after every allocation.
"""

import json
import os
import random
import sys

import torch
from kit import report, torch_counters
from random_requests import size_of


def drive(path, seed, conf="", start=0, devices=1, requests=800, **history):
    os.environ["PYTORCH_ALLOC_CONF"] = conf
    torch._C._accelerator_setAllocatorSettings(conf)
    rng, live, totals = random.Random(seed), [], []
    streams = [torch.cuda.Stream(device) for device in range(devices) for _ in range(2)]
    for number in range(requests):
        if number == start:
            torch.cuda.memory._record_memory_history(stacks="python", **history)
        stream = rng.choice(streams)
        with torch.cuda.stream(stream):
            try:
                live.append(torch.empty(size_of(rng), dtype=torch.uint8, device=stream.device))
                now = torch_counters(stream.device)
                totals.append([stream.device.index, now["allocated_bytes"], now["reserved_bytes"]])
            except torch.OutOfMemoryError:
                pass
        while live and rng.random() < len(live) / (len(live) + 40):
            live.pop(rng.randrange(len(live)))
        if rng.random() < 0.005:
            torch.cuda.empty_cache()
    torch.cuda.memory._dump_snapshot(path)
    report(totals=totals, counters=[torch_counters(device) for device in range(devices)])


# A child for each run spares all but the first the import of PyTorch.
for options in json.loads(sys.argv[1]):
    if os.fork() == 0:
        drive(**options)
        os._exit(0)
    assert os.wait()[1] == 0
