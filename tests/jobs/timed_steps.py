"""For each line "WORKLOAD RECORDER SECONDS" of its input, reports the median time of a step."""

import sys

import models
import torch
from kit import median_time, pause, report

# As PyTorch's guide to the recorder has it.
ENTRIES = 100_000
torch.set_num_threads(1)
transformer = models.transformer()
layer = torch.nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=256, batch_first=True)
optimizer = torch.optim.Adam(layer.parameters())


def deep(depth=60):
    return deep(depth - 1) if depth else transformer()


def loop():
    for _ in range(1000):
        torch.empty(1024, device=0)


def cpu():
    optimizer.zero_grad()
    layer(torch.randn(8, 64, 64)).square().mean().backward()
    optimizer.step()


def fill_recorder(step):
    """In a long run it is full, and each new entry pushes out an old one."""

    def requests():
        return torch.cuda.memory_stats()["allocation.all.allocated"]

    # An allocation makes one entry, and its free two.
    enough = requests() + ENTRIES / 3
    while requests() < enough:
        step()


workloads = {"transformer": transformer, "deep": deep, "loop": loop, "cpu": cpu}
for step in list(workloads.values()) * 5:
    step()
pause()
for line in sys.stdin:
    workload, recorder, window = line.split()
    if recorder == "tracker":
        from gpumemprof.tracker import MemoryTracker

        tracker = MemoryTracker()
        tracker.start_tracking()
    elif recorder != "off":
        torch.cuda.memory._record_memory_history(stacks=recorder, max_entries=ENTRIES)
        fill_recorder(workloads[workload])
    seconds = median_time(workloads[workload], float(window))
    if recorder == "tracker":
        tracker.stop_tracking()
    torch.cuda.memory._record_memory_history(None)
    report(seconds=seconds)
