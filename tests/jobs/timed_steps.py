"""For each line "RECORDER DEPTH" of its input, reports the median time of a transformer step."""

import statistics
import sys
import time

import models
import torch
from kit import pause, report

STEPS = 40


def time_step(depth):
    if depth:
        return time_step(depth - 1)
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


step = models.transformer()
for _ in range(10):
    step()
pause()
for line in sys.stdin:
    recorder, depth = line.split()
    if recorder != "off":
        torch.cuda.memory._record_memory_history(stacks=recorder, max_entries=100_000)
    seconds = statistics.median(time_step(int(depth)) for _ in range(STEPS))
    torch.cuda.memory._record_memory_history(None)
    report(seconds=seconds)
