"""Trains, churns on threads and two devices, runs out of memory, and empties its cache."""

import random
import threading

import models
import torch
from kit import MIB, nvml_used, report, torch_bytes, torch_counters

kept = []


def churn(seed):
    rng = random.Random(seed)
    live = []
    for _ in range(1500):
        size = rng.choice([1, 1000, 70_000, MIB, 3 * MIB, 11 * MIB]) + rng.randrange(999)
        live.append(torch_bytes(size, rng.randrange(2)))
        if len(live) > 12:
            live.pop(rng.randrange(len(live)))
        if rng.random() < 0.01:
            torch.cuda.empty_cache()
    kept.extend(live[:3])


def main():
    step = models.transformer()
    kept.append(step)
    threads = [threading.Thread(target=churn, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for _ in range(5):
        step()
    for thread in threads:
        thread.join()

    kept.append(torch_bytes(900 * MIB, 1))
    try:
        torch_bytes(900 * MIB, 1)
    except torch.OutOfMemoryError:
        kept.pop()
    # End with a segment release, for which PyTorch calls no profiler hook.
    torch.cuda.empty_cache()


main()
report(devices=[torch_counters(gpu) | {"used_bytes": nvml_used(gpu)} for gpu in range(2)])
