"""What the checks trace: `jobs.py NAME`. A job prints one line of JSON, and waits for a line."""

import contextlib
import ctypes
import importlib.util
import json
import os
import statistics
import sys
import time

MIB = 1 << 20


def report(**values):
    print("RESULT", json.dumps({"pid": os.getpid(), **values}), flush=True)
    sys.stdin.readline()


def skip(reason):
    report(not_run=reason)
    sys.exit()


def counters():
    torch.cuda.synchronize()
    stats = torch.cuda.memory_stats()
    return {
        "allocated_bytes": stats["allocated_bytes.all.current"],
        "peak_allocated_bytes": stats["allocated_bytes.all.peak"],
        "reserved_bytes": stats["reserved_bytes.all.current"],
        "peak_reserved_bytes": stats["reserved_bytes.all.peak"],
    }


def stepper(model, shape, wrap=lambda model: model):
    model = model.cuda()
    optimizer, forward = torch.optim.SGD(model.parameters(), 1e-4, 0.9), wrap(model)

    def step():
        optimizer.zero_grad()
        forward(torch.randn(shape, device="cuda")).square().mean().backward()
        optimizer.step()

    return step


def mlp(width=1024):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))


def repeat(step):
    for _ in range(5):
        step()
    report(**counters())


def training():
    repeat(stepper(mlp(), (256, 1024)))


def cudnn():
    if not torch.backends.cudnn.is_available():
        skip("this PyTorch has no cuDNN")
    torch.backends.cudnn.benchmark = True
    repeat(stepper(nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64)), (32, 3, 128, 128)))


def graphs():
    model, batch, graph = mlp().cuda(), torch.randn(64, 1024, device="cuda"), torch.cuda.CUDAGraph()
    model(batch)
    with torch.no_grad(), torch.cuda.graph(graph):
        _output = model(batch)
    repeat(graph.replay)


def compiled():
    if importlib.util.find_spec("triton") is None:
        skip("Triton is not installed")
    repeat(stepper(mlp(), (256, 1024), torch.compile))


def nccl():
    from torch import distributed

    if not distributed.is_nccl_available():
        skip("this PyTorch has no NCCL")
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    repeat(stepper(mlp(), (256, 1024), nn.parallel.DistributedDataParallel))
    distributed.destroy_process_group()


def one_malloc():
    torch.ones(1, device="cuda")
    with open("/proc/self/maps") as maps:
        paths = {line.split()[-1] for line in maps if "/libcudart" in line}
    if not paths:
        skip("this PyTorch has no shared CUDA runtime")
    runtime = (
        ctypes.CDLL(None) if hasattr(ctypes.CDLL(None), "cudaMalloc") else ctypes.CDLL(paths.pop())
    )
    pointer = ctypes.c_void_p()
    assert runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(778 * MIB)) == 0
    report(size=778 * MIB)


def growing():
    kept = [torch.ones(32 * MIB, dtype=torch.uint8, device="cuda")]
    report(**counters())
    kept.append(torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda"))
    report(**counters())


def out_of_memory():
    kept, size = [], torch.cuda.mem_get_info()[0] // 10
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        while True:
            kept.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    time.sleep(1)
    report(**counters())


def timed():
    step = stepper(mlp(4096), (4096, 4096))
    while True:
        times = []
        while sum(times) < 1:
            start = time.perf_counter()
            step()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        report(seconds=statistics.median(times))


def with_jax():
    if importlib.util.find_spec("jax") is None:
        skip("JAX is not installed")
    import jax

    if jax.default_backend() != "gpu":
        skip("this JAX has no GPU backend")
    _kept = [jax.numpy.ones((2048, 2048 + it)).block_until_ready() for it in range(4)]
    stats = jax.devices()[0].memory_stats()
    report(allocated_bytes=stats["bytes_in_use"], peak_allocated_bytes=stats["peak_bytes_in_use"])


if sys.argv[1] != "with_jax":
    import torch
    from torch import nn

    if not torch.cuda.is_available():
        skip("PyTorch sees no GPU")
globals()[sys.argv[1]]()
