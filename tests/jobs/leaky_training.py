"""A transformer whose predictions pile up: `STEPS [PAUSE]`. With 0 steps it never ends."""

import itertools
import sys
import time

import models
import torch
from kit import report, torch_counters

steps, pause_seconds = int(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else 0
step, predictions = models.transformer(), []


def evaluate(model):
    batch = torch.randint(1000, (8, 128)).cuda()
    predictions.append(model(batch).detach())  # The leak.


for number in range(steps) if steps else itertools.count():
    with torch.profiler.record_function("train"):
        step()
    with torch.profiler.record_function("evaluate"):
        evaluate(step.model)
    if number == 2 and not steps:
        report()
    time.sleep(pause_seconds)
report(**torch_counters())
