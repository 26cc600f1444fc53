"""What goes wrong with GPU memory: `cases.py NAME` has the fault, `cases.py NAME repaired` has not.

A comment marks the line that must be blamed. The GPU has 8 GiB.
"""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import models
import torch
from kit import MIB, Cuda, report, torch_bytes
from torch import nn

GIB = 1024 * MIB
FAULTY = "repaired" not in sys.argv
# The other start methods add a resource tracker process, which `os.wait` would wait for.
FORK = multiprocessing.get_context("fork")


def nccl_stub():
    """A stand-in for NCCL that the test has built."""
    Cuda()
    nccl = ctypes.CDLL("./libnccl.so.2")
    nccl.take.argtypes = [ctypes.c_size_t]
    return nccl


def report_peaks():
    """Reports PyTorch's own peak on each GPU that this process has used."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    peaks = {f"gpu:{gpu}": torch.cuda.max_memory_allocated(gpu) for gpu in gpus}
    report(peak_allocated_bytes={gpu: peak for gpu, peak in peaks.items() if peak})


def ignoring_oom():
    return contextlib.suppress(torch.OutOfMemoryError)


def kept_graph(pause=0):
    step, total = models.mlp(), 0
    for _ in range(60):
        step()
        with torch.set_grad_enabled(FAULTY):
            batch = torch.randn(256, 784).cuda()
            term = step.model(batch).square().mean()  # kept_graph
        total = total + term
        time.sleep(pause)


def growth_in_counters():
    kept_graph(pause=0.04)


class Node:
    def __init__(self, tensor):
        self.tensor, self.itself = tensor, self if FAULTY else None


def reference_cycle():
    for _ in range(1500):
        Node(torch.empty(4 * MIB, dtype=torch.uint8, device=0))  # reference_cycle


def segment_blocker(asks_again=False):
    if not FAULTY:
        kept = torch.empty(16 * MIB, dtype=torch.uint8, device=0)
    torch_bytes(int(4.8 * GIB))
    if FAULTY:
        kept = torch.empty(16 * MIB, dtype=torch.uint8, device=0)  # segment_blocker
    if asks_again:
        torch_bytes(int(4.8 * GIB))
    return kept


def fragmentation():
    return segment_blocker(asks_again=True)


def stranded_cache():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(3 * GIB, dtype=torch.uint8, device=0)  # stranded_cache
    if not FAULTY:
        torch.cuda.empty_cache()
    return train(5)


def cached_by_framework():
    torch_bytes(7 * GIB)
    if not FAULTY:
        torch.cuda.empty_cache()
    nccl_stub().take(2 * GIB)  # cached_by_framework


def outside_framework():
    nccl_stub().take(5 * GIB if FAULTY else GIB)  # outside_framework
    return [torch_bytes(GIB) for _ in range(4)]


def live_tensors():
    kept = [torch_bytes(GIB)]
    for _ in range(5 if FAULTY else 2):
        kept.append(torch.empty(1500 * MIB, dtype=torch.uint8, device=0))  # live_tensors
        kept.append(torch_bytes(10 * MIB))


def other_process():
    size = 5 * GIB if FAULTY else GIB
    code = f"from kit import *; Cuda().allocate({size}); pause()"
    neighbour = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1)
    neighbour.stdout.readline()
    with ignoring_oom():
        torch.empty(4 * GIB, dtype=torch.uint8, device=0)  # other_process
    neighbour.communicate()


def oversized_request():
    rows = torch.empty(60_000, 1, device=0)
    return rows - (rows.T if FAULTY else rows)  # oversized_request


def memory_limit():
    torch.cuda.set_per_process_memory_fraction(0.2 if FAULTY else 0.5)
    return torch.empty(2 * GIB, dtype=torch.uint8, device=0)  # memory_limit


def in_workers(count, work):
    all_allocated = FORK.Barrier(count)
    for index in range(count):
        if os.fork() == 0:
            kept = work(index)
            report_peaks()
            all_allocated.wait()
            # The workers hold their memory together for several sampling intervals.
            time.sleep(0.6)
            os._exit(kept is None)
    for _ in range(count):
        assert os.wait()[1] == 0


def idle_context():
    def work(index):
        if FAULTY:
            driver = ctypes.CDLL("libcuda.so.1")
            driver.cuInit(0)
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)  # idle_context
        return torch_bytes(100 * MIB, 1)

    in_workers(3, work)


def rank_imbalance():
    def work(rank):
        os.environ["RANK"] = str(rank)
        size = int(GIB * (1.7 if FAULTY and rank == 2 else 1 + rank / 50))
        weights = torch.empty(size, dtype=torch.uint8, device=rank % 2)  # rank_imbalance
        return torch_bytes(10 * MIB, rank % 2), weights

    in_workers(4, work)


def orphaned_process():
    # So the orphan's new parent is this process, and not PID 1.
    ctypes.CDLL(None).prctl(36, 1)
    has_allocated = FORK.Event()
    if (parent := os.fork()) == 0:
        if os.fork() == 0:
            ctypes.CDLL(None).prctl(15, b"renamed")
            kept = torch.empty(GIB, dtype=torch.uint8, device=0)  # orphaned_process
            report_peaks()
            has_allocated.set()
            # The orphan stays idle for many sampling intervals.
            time.sleep(3)
            os._exit(kept is None)
        os.wait()
        os._exit(0)
    has_allocated.wait()
    if FAULTY:
        os.kill(parent, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while os.wait():
            pass


def worker_ram():
    count = 3_000_000
    samples = [f"sample {i}" for i in range(count)] if FAULTY else bytes(64 * count)
    gc.freeze()

    def work(_):
        for part in range(10):
            time.sleep(0.15)
            for index in range(part * count // 10, (part + 1) * count // 10):
                samples[index]
        return True

    in_workers(2, work)


def pinned_host_memory():
    for power in range(20, 28):
        size = 2**power + 1 if FAULTY else 2**27
        torch.empty(size, dtype=torch.uint8, pin_memory=True)  # pinned_host_memory


def high_memory_pressure():
    kept = torch.empty(7 * GIB, dtype=torch.uint8, device=0)  # high_memory_pressure
    if not FAULTY:
        kept = torch_bytes(MIB)
    return train(20), kept


def train(steps, model=models.transformer):
    step = model()
    for _ in range(steps):
        step()
    return step


def warm_up_and_optimizer_state():
    return train(60)


def one_step():
    return train(1)


def a_deep_model_that_only_loads_and_runs_once():
    model = nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(80)]).cuda()
    return model, model(torch.empty(512, 1024, device=0))


def a_cache_that_levels_off():
    step, cache = models.mlp(), {}
    for index in range(120):
        step()
        cache[index % 40] = torch_bytes(8 * MIB)
    return step, cache


def a_passing_spike():
    step = train(20)
    torch_bytes(int(6.5 * GIB))
    for _ in range(40):
        step()
    return step


def a_failed_malloc_that_a_flush_cures():
    torch_bytes(4 * GIB)
    torch_bytes(5 * GIB)
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 1


result = globals()[sys.argv[1]]()
report_peaks()
