"""A job whose predictions pile up: `OUTPUT OPTIONS`, where the options are JSON.

It writes PyTorch's snapshot or, with `profile`, the profiler's files. It runs on PyTorch 2.1 too.
"""

import contextlib
import json
import sys
import traceback

import torch
from kit import report, torch_counters
from torch import nn


def train(model, steps, leaks):
    optimizer, predictions = torch.optim.Adam(model.parameters()), []
    for _ in range(steps):
        batch = torch.randn(3000, 1500, device="cuda")
        output = model(batch)  # The leak.
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if leaks:
            predictions.append(output.detach())
    return optimizer, predictions


path, options = sys.argv[1], json.loads(sys.argv[2])
steps, leaks = options.pop("steps", 12), options.pop("leaks", True)
profiler = options.pop("profile", False) and torch.profiler.profile(
    activities=[torch.profiler.ProfilerActivity.CPU],
    profile_memory=True,
    record_shapes=True,
    with_stack=True,
)
if not profiler:
    torch.cuda.memory._record_memory_history(**options)
network = nn.Sequential(*[nn.Linear(1500, 1500) for _ in range(3)]).cuda()
with profiler or contextlib.nullcontext():
    try:
        kept = train(network, steps, leaks)
    except torch.cuda.OutOfMemoryError as error:
        kept = error
        traceback.print_exc()
        print(torch.cuda.memory_summary(), file=sys.stderr)
if profiler:
    profiler.export_chrome_trace(f"{path}.trace.json.gz")
    profiler.export_memory_timeline(f"{path}.json", "cuda:0")
    profiler.export_memory_timeline(f"{path}.raw.json.gz", "cuda:0")
else:
    torch.cuda.memory._dump_snapshot(path)
report(**torch_counters())
