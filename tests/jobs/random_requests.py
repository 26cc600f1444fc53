"""Drives PyTorch's allocator with seeded random requests. See `reruns.py`."""

import random

import reruns
import torch

KIB, MIB = 1 << 10, 1 << 20
# Sizes at which the allocator's rules change, and near them.
EDGES = [512, MIB, 2 * MIB, 10 * MIB, 20 * MIB, 32 * MIB, 64 * MIB]


def size_of(rng):
    if rng.random() < 0.2:
        return max(1, rng.choice(EDGES) + rng.choice([-512, -1, 0, 0, 1, 512]))
    return int(2 ** rng.uniform(*rng.choice([(0, 20), (18, 24), (22, 27.5)])))


def drive(seed, requests=1500, fraction=None):
    rng, live = random.Random(seed), []
    streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    if fraction:
        torch.cuda.set_per_process_memory_fraction(fraction)
    for _ in range(requests):
        with torch.cuda.stream(rng.choices(streams, [6, 2, 1])[0]):
            live.append(torch.empty(size_of(rng), dtype=torch.uint8, device="cuda"))
        while live and rng.random() < len(live) / (len(live) + 40):
            live.pop(rng.randrange(len(live)))
        if rng.random() < 0.003:
            torch.cuda.empty_cache()


if __name__ == "__main__":
    reruns.main(drive)
