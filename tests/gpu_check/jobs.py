"""What the checks trace: `jobs.py FUNCTION HARNESS_PID SCRATCH_DIR SECONDS_LEFT`.

A job prints a line of JSON and waits for a line, one or more times. What it keeps is in `state`, so
that its last report still holds at the interpreter's end, where memprof takes its figures.
"""

import atexit
import contextlib
import ctypes
import faulthandler
import importlib.util
import json
import os
import shutil
import statistics
import sys
import time
from collections import Counter

import nvml

MIB = 1 << 20
STEPS = 24
PR_SET_PTRACER = 0x59616D61


class State:
    pass


state = State()


def report(**values):
    """Returns whether the harness wants more."""
    for name in ["maps", "status"]:
        with contextlib.suppress(OSError), open(f"/proc/self/{name}") as source:
            save(f"{sys.argv[1]}-{name}.txt", source.read())
    print("\nRESULT", json.dumps({"pid": os.getpid(), **values}), flush=True)
    return bool(sys.stdin.readline())


def save(name, text):
    with open(name, "w") as file:
        file.write(text)


def skip(reason):
    report(not_run=reason)
    sys.exit()


def need(package):
    if importlib.util.find_spec(package) is None:
        skip(f"{package} is not installed")


def here():
    return sys._getframe(1).f_lineno


def allow_dumps():
    """Under Yama, only root or an ancestor may read a process, unless it names another."""
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, *map(ctypes.c_ulong, [int(sys.argv[2]), 0, 0, 0]))


def load_torch(records_history=True):
    global torch, nn
    need("torch")
    import torch
    from torch import nn

    if not torch.cuda.is_available():
        skip("PyTorch sees none")
    if records_history and torch.cuda.get_allocator_backend() == "native":
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=5000)


def live_blocks():
    """Yields each block's address and size, and the innermost line of this file in its stack."""
    for segment in torch.cuda.memory._snapshot()["segments"]:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                lines = [it["line"] for it in block.get("frames", []) if it["filename"] == __file__]
                yield address, block["size"], lines[0] if lines else None
            address += block["size"]


def report_torch(**values):
    """Reports PyTorch's own view, and saves its statistics and its snapshot."""
    torch.cuda.synchronize()
    stats, blocks, lines = torch.cuda.memory_stats(), {}, Counter()
    save("memory-stats.json", json.dumps(stats))
    if torch.cuda.get_allocator_backend() == "native":
        save("snapshot.json", json.dumps(torch.cuda.memory._snapshot(), default=str))
        for address, size, line in live_blocks():
            blocks[address] = size
            lines[line] += size
    if hasattr(state, "model"):
        sizes = [blocks.get(it.data_ptr(), 0) for it in state.model.parameters()]
        values["parameters_bytes"] = sum(sizes)
    counters = {
        "allocated_bytes": stats["allocated_bytes.all.current"],
        "peak_allocated_bytes": stats["allocated_bytes.all.peak"],
        "reserved_bytes": stats["reserved_bytes.all.current"],
        "peak_reserved_bytes": stats["reserved_bytes.all.peak"],
    }
    lines.pop(None, None)
    # A trace without eBPF has to poll a job that it did not start.
    time.sleep(0.6)
    return report(
        counters=counters, blocks=list(blocks.items()), lines=lines, nvml=nvml.reading(), **values
    )


def prepare(model, shape, wrap=lambda model: model):
    state.model, state.shape = model.cuda(), shape
    state.optimizer = torch.optim.SGD(state.model.parameters(), 1e-4, 0.9)
    state.forward = wrap(state.model)


def step():
    state.optimizer.zero_grad()
    loss = state.forward(torch.randn(state.shape, device="cuda")).square().mean()
    # This has a line of its own, since only memprof charges a backward thread's blocks to it.
    loss.backward()
    state.optimizer.step()


def mlp():
    return nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024))


def train(steps=4):
    for _ in range(steps):
        step()
    report_torch()


def describe():
    load_torch(records_history=False)
    properties = torch.cuda.get_device_properties(0)
    save("pytorch.txt", f"{torch.__config__.show()}\n{properties}\n")
    report(version=torch.__version__, cuda=torch.version.cuda, gpu=properties.name)


def leaking():
    load_torch()
    prepare(mlp(), (256, 1024))
    state.history = []
    while True:
        for _ in range(STEPS):
            step()
            line = here() + 1
            state.history.append(torch.zeros(1024, 1024, device="cuda"))
        if not report_torch(leak={"line": line, "steps": len(state.history), "each": 4 * MIB}):
            return


def leaking_untraced():
    allow_dumps()
    leaking()


def context():
    allow_dumps()
    before = nvml.reading()
    load_torch()
    state.small = torch.zeros(1, device="cuda")
    report_torch(before=before)
    state.large = torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda")
    report_torch()


def nvml_times():
    def timed(call, *arguments):
        start = time.perf_counter()
        call(*arguments)
        return time.perf_counter() - start

    try:
        seconds, library = {"start": [timed(nvml.Nvml)]}, nvml.Nvml()
        for call in [library.used, library.processes]:
            seconds[call.__name__] = [timed(call, library.devices[0]) for _ in range(21)]
    except (OSError, AttributeError) as error:
        return report(error=str(error))
    report(seconds=seconds)


def runtimes():
    """memprof knows a runtime by its file's name, so a copy is to it what a static one is."""
    load_torch(records_history=False)
    with open("/proc/self/maps") as maps:
        paths = [line.split(None, 5)[-1].strip() for line in maps if "/libcudart" in line]
    if not paths:
        skip("this PyTorch has no shared CUDA runtime")
    # Of several, PyTorch uses the one that comes first in the search order.
    first = getattr(ctypes.CDLL(None), "cudaMalloc", None)
    address = ctypes.cast(first, ctypes.c_void_p).value
    functions = {it: ctypes.cast(ctypes.CDLL(it).cudaMalloc, ctypes.c_void_p).value for it in paths}
    path = next((path for path, found in functions.items() if found == address), paths[0])
    static = ctypes.CDLL(shutil.copy(path, os.path.join(sys.argv[3], "libstatic.so")))
    shared, out = ctypes.CDLL(path), ctypes.byref(ctypes.c_void_p())

    statuses = [static.cudaMalloc(out, ctypes.c_size_t(778 * MIB)), static.cudaDeviceReset()]
    by_static = static.cudaMalloc(out, ctypes.c_size_t(78 * MIB)), here(), 78 * MIB
    by_shared = shared.cudaMalloc(out, ctypes.c_size_t(34 * MIB)), here(), 34 * MIB
    assert [*statuses, by_static[0], by_shared[0]] == [0] * 4, (statuses, by_static, by_shared)
    report(reset_bytes=778 * MIB, static=by_static[1:], shared=by_shared[1:])
    # As in a C program, the runtimes' exit handlers run with no sign of a teardown before them.
    ctypes.CDLL(None).exit(0)


def cudnn():
    load_torch()
    if not torch.backends.cudnn.is_available():
        skip("this PyTorch has no cuDNN")
    torch.backends.cudnn.benchmark = True
    prepare(nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64)), (32, 3, 128, 128))
    train()


def nccl():
    load_torch()
    from torch import distributed

    if not (distributed.is_available() and distributed.is_nccl_available()):
        skip("this PyTorch has no NCCL")
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    atexit.register(distributed.destroy_process_group)
    distributed.all_reduce(torch.zeros(1024, device="cuda"))
    prepare(mlp(), (256, 1024), nn.parallel.DistributedDataParallel)
    train()


def graphs():
    load_torch()
    state.model, state.graph = mlp().cuda(), torch.cuda.CUDAGraph()
    state.batch = torch.randn(64, 1024, device="cuda")
    state.model(state.batch)
    with torch.no_grad(), torch.cuda.graph(state.graph):
        state.output = state.model(state.batch)
    state.graph.replay()
    report_torch()


def graphs_untraced():
    allow_dumps()
    graphs()


def compiled():
    need("triton")
    if not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        skip("Triton needs a C compiler")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(sys.argv[3], "compiled")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    load_torch()
    prepare(mlp(), (256, 1024), torch.compile)
    train()


def language_model():
    need("transformers")
    os.environ["HF_HUB_OFFLINE"] = "1"
    load_torch()
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=2000, hidden_size=256, intermediate_size=704, num_hidden_layers=4,
        num_attention_heads=4, attn_implementation="eager",
    )  # fmt: skip
    state.model = transformers.LlamaForCausalLM(config).cuda()
    state.optimizer = torch.optim.AdamW(state.model.parameters())
    state.tokens = torch.zeros(2, 64, dtype=torch.long, device="cuda")
    for _ in range(4):
        loss = state.model(state.tokens, labels=state.tokens, use_cache=False).loss
        loss.backward()
        del loss
        state.optimizer.step()
        state.optimizer.zero_grad()
    report_torch()


class Samples:
    def __len__(self):
        return 40

    def __getitem__(self, _):
        return torch.empty(1000), os.getpid(), here()


def loader():
    load_torch()
    state.pinned = torch.empty(64 * MIB, dtype=torch.uint8, pin_memory=True), here()
    state.batches, samples = [], Counter()
    options = {"num_workers": 2, "pin_memory": True, "multiprocessing_context": "fork"}
    for batch, workers, lines in torch.utils.data.DataLoader(Samples(), 4, **options):
        state.batches.append(batch.cuda(non_blocking=True))
        samples.update(zip(workers.tolist(), lines.tolist()))
    report_torch(pinned=[state.pinned[1], 64 * MIB], samples=[[*k, v] for k, v in samples.items()])


def out_of_memory():
    load_torch()
    if torch.cuda.get_device_properties(0).is_integrated:
        skip("this GPU's memory is the host's, and filling it could hang the host")
    state.kept, size = [], torch.cuda.mem_get_info()[0] // 10
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        while True:
            line = here() + 1
            state.kept.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    report_torch(line=line, size=size)


def timed():
    """Its kernels are tiny, so the step waits for the host, and hides none of the overhead."""
    load_torch(records_history=False)
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    prepare(nn.TransformerEncoder(layer, 4), (4, 32, 64))
    while True:
        times = []
        while sum(times) < 0.25:
            start = time.perf_counter()
            step()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        if not report(seconds=statistics.median(times), allocations=allocations):
            return


def with_jax():
    need("jax")
    import jax

    if jax.default_backend() != "gpu":
        skip("this JAX has no GPU backend")
    state.kept = [jax.numpy.ones((2048, 2048 + it)).block_until_ready() for it in range(4)]
    time.sleep(1)
    stats = jax.devices()[0].memory_stats()
    counters = {"allocated_bytes": stats["bytes_in_use"]}
    counters["peak_allocated_bytes"] = stats["peak_bytes_in_use"]
    report(counters=counters, stats=stats, nvml=nvml.reading())


if __name__ == "__main__":
    # The log then shows where a job crashed, or where it was when its time ran out.
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(float(sys.argv[4]) - 1, 0.1))
    globals()[sys.argv[1]]()
