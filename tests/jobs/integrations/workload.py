"""A model whose memory the arguments steer, and PyTorch's own counters for each part of its run."""

import argparse
import logging.handlers
import os
import signal
import time

import torch
from kit import MIB, nvml_used, report, torch_bytes

parser = argparse.ArgumentParser()
parser.add_argument("--package", default="lightning")
parser.add_argument("--logger", nargs="+", default=["tensorboard"])
parser.add_argument("--strategy", default="auto")
parser.add_argument("--evaluate", type=int, help="Only evaluate this many batches")
parser.add_argument("--fault", choices=["leak", "oom", "SIGKILL", "SIGSTOP"])
options = parser.parse_args()

STEPS, SPIKE_STEP = (5000 if options.fault == "leak" else 7), 2
warnings = logging.handlers.BufferingHandler(1000)
logging.getLogger("memprof").addHandler(warnings)
logging.getLogger("memprof").addHandler(logging.StreamHandler())
counters, history = [], []
# The simulator's copies to the host give zeros, which DDP would take for the other ranks' shapes.
torch.nn.parallel.distributed._verify_param_shape_across_processes = lambda *_: None


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(16, 1024), torch.nn.Linear(1024, 1024))
        self.batches = 0

    def forward(self, x):
        output = self.layers(x)
        if self.training:
            self.batches += 1
            # It is the first of a step's two batches, and no log follows that step.
            if self.batches == 2 * SPIKE_STEP - 1:
                torch_bytes((500 + 200 * rank()) * MIB, x.device)
            self.misbehave(x.device)
        else:
            torch_bytes(900 * MIB, x.device)
        return output.sum()

    def misbehave(self, device):
        if options.fault == "leak":
            history.append(torch_bytes(4 * MIB, device))
            time.sleep(0.02)
        elif options.fault == "oom" and self.batches == 9:
            scores = torch_bytes(5000 * MIB, device)
            torch.empty_like(scores)
        elif options.fault in ("SIGKILL", "SIGSTOP") and self.batches == 9:
            os.kill(engine_pid(), signal.Signals[options.fault])


def engine_pid():
    with open(f"/proc/self/task/{os.getpid()}/children") as children:
        pids = children.read().split()
    for pid in pids:
        with open(f"/proc/{pid}/cmdline") as command:
            if "serve" in command.read().split("\0"):
                return int(pid)


def is_leak_reported():
    return options.fault == "leak" and bool(warnings.buffer)


def note(phase, step):
    """Ends an interval of PyTorch's peak."""
    if torch.cuda.is_initialized():
        peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()
        used = nvml_used(torch.cuda.current_device())
        counters.append([phase, step, peak / MIB, reserved / MIB, used / MIB])
        torch.cuda.reset_peak_memory_stats()


def finish(**values):
    messages = [record.getMessage() for record in warnings.buffer]
    report(rank=rank(), counters=counters, warnings=messages, engine=engine_pid(), **values)
