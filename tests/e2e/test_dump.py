"""`memprof dump`, against PyTorch's own snapshot."""

import json

import pytest

from support import CONTEXT, INTERPRETERS, MIB, bare_torch
from support.events import line_of
from support.lab import pick

ALLOCATORS = ["", "expandable_segments:True"]

IDLE = """
    import models, torch
    step = models.transformer()
    for _ in range(3):
        step()
    side, pool = torch.cuda.Stream(), torch.cuda.MemPool()
    with torch.cuda.stream(side):
        kept = [torch_bytes(size) for size in (700, 3 * MIB, 30 * MIB, 90 * MIB, 5 * MIB)]
    del kept[3]
    with torch.cuda.use_mem_pool(pool):
        kept += [torch_bytes(size) for size in (100, 40 * MIB, 25 * MIB)]
    del kept[-2]
    kept.append(torch_bytes(7 * MIB, 1))
    try:
        torch_bytes(1 << 40)
    except torch.OutOfMemoryError:
        step()
    shared = torch_bytes(2 * MIB)
    shared.record_stream(side)
    del shared
    report(
        segments=torch.cuda.memory._snapshot()["segments"],
        counters=[
            torch_counters(gpu) | {"retries": torch.cuda.memory_stats(gpu)["num_alloc_retries"]}
            for gpu in range(2)
        ],
    )
    pause()
    """

TRAINING = """
    import models
    step = models.transformer()
    step()
    pause()
    while True:
        step()
    """

CHURN = """
    import random, torch
    live = [torch_bytes(MIB) for _ in range(200)]
    pause()
    while True:
        live[random.randrange(200)] = torch_bytes(random.randrange(1, 1 << random.randrange(9, 24)))
        if random.random() < 0.001:
            torch.cuda.empty_cache()
    """


def assert_consistent(device):
    blocks = device["blocks"]
    live = [block for block in blocks if block["state"] == "active_allocated"]
    assert sum(block["size"] for block in blocks) == device["reserved_bytes"]
    assert sum(block["size"] for block in live) == device["allocated_bytes"]
    assert len(live) == device["allocations"] - device["frees"]
    assert all(a["address"] + a["size"] <= b["address"] for a, b in zip(blocks, blocks[1:]))


@pytest.mark.parametrize("settings", ALLOCATORS)
def test_an_idle_jobs_blocks_equal_its_snapshot(lab, settings):
    lab.env |= {"PYTORCH_CUDA_ALLOC_CONF": settings, "GPUSIM_DEVICES": 3}
    job = lab.start(*lab.torch(IDLE), env={"CUDA_VISIBLE_DEVICES": "2,0"})
    truth = job.result()
    dump = lab.dump("--pid", job.pid, "--blocks")

    for ordinal, name in enumerate(["gpu:2", "gpu:0"]):
        device, counters = dump.device(name), truth["counters"][ordinal]
        segments = [segment for segment in truth["segments"] if segment["device"] == ordinal]
        segments.sort(key=lambda segment: segment["address"])
        blocks = [block | {"stream": s["stream"]} for s in segments for block in s["blocks"]]
        assert pick(device, counters) == counters
        assert device["segments"] == [pick(s, device["segments"][0]) for s in segments]
        assert device["blocks"] == [pick(block, device["blocks"][0]) for block in blocks]

    first = dump.device("gpu:2")
    assert len({block["state"] for block in first["blocks"]}) == 3
    assert len({segment["stream"] for segment in first["segments"]}) == 2
    assert first["cache"]["private_pool_bytes"] > 0 and first["out_of_memory"] == 1
    assert "private pool" in lab.memprof("dump", "--pid", job.pid, "--blocks").stdout


@pytest.mark.parametrize("settings", ALLOCATORS)
def test_releasable_bytes_equal_what_empty_cache_then_frees(lab, settings):
    source = """
        import torch
        torch_bytes(500 * MIB)
        parts = [torch_bytes(100 * MIB) for _ in range(5)]
        del parts[::2]
        torch_bytes(150 * MIB)
        pause()
        before = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        report(released=before - torch.cuda.memory_reserved())
        """
    job = lab.start_paused(*lab.torch(source), env={"PYTORCH_CUDA_ALLOC_CONF": settings})
    cache = lab.dump("--pid", job.pid).device()["cache"]
    job.resume()

    assert cache["releasable_bytes"] == job.result()["released"]
    if settings:
        assert cache["fragmentation"] == 0
    else:
        assert cache["largest_free_block_bytes"] == 150 * MIB
        assert cache["fragmentation"] == pytest.approx(300 / 450)


@pytest.mark.parametrize(
    ("source", "settings", "count"),
    [
        pytest.param(TRAINING, "", 1000, marks=pytest.mark.full),
        (CHURN, "", 100),
        (CHURN, ALLOCATORS[1], 100),
    ],
    ids=["training", "churn", "expandable churn"],
)
def test_dumps_of_a_busy_job_are_consistent_or_unknown(lab, source, settings, count):
    job = lab.start_paused(*lab.torch(source), env={"PYTORCH_CUDA_ALLOC_CONF": settings})
    job.resume()
    devices = [lab.dump("--pid", job.pid, "--blocks", "--no-heap").device() for _ in range(count)]

    known = [device for device in devices if "blocks" in device]
    for device in known:
        assert_consistent(device)
    assert all(device["unknown"] for device in devices if "blocks" not in device)
    assert len(known) >= 0.97 * count
    assert len({device["allocations"] for device in known}) > count / 2, "the job was allocating"


@pytest.mark.parametrize("version", ["2.1.2", "2.6.0", "2.11.0"])
def test_older_wheels_are_read(lab, version):
    bare_torch.prepare(lab, version)
    source = """
        import bare_allocator, random
        allocator, rng, live = bare_allocator.BareAllocator(), random.Random(1), {}
        for _ in range(600):
            size = rng.randrange(1, 1 << rng.randrange(9, 25))
            live[allocator.allocate(size)] = size
            if rng.random() < 0.5:
                address = rng.choice(list(live))
                allocator.free(address)
                del live[address]
        report(live=live, reserved=allocator.reserved())
        pause()
        """
    job = lab.start(*lab.python(source))
    truth = job.result()
    device = lab.dump("--pid", job.pid, "--blocks").device()

    assert_consistent(device)
    live = [block for block in device["blocks"] if block["state"] == "active_allocated"]
    assert {str(block["address"]): block["requested_size"] for block in live} == truth["live"]
    assert (device["reserved_bytes"], device["allocations"]) == (truth["reserved"], 600)


@pytest.mark.parametrize("interpreter", INTERPRETERS)
def test_each_threads_stack_is_shown(lab, interpreter):
    source = """
        import threading
        lock, started = threading.Lock(), threading.Event()
        def hang():
            started.set(); lock.acquire()  # hung
        lock.acquire()
        thread = threading.Thread(target=hang, daemon=True)
        thread.start()
        started.wait()
        report(thread=thread.native_id)
        pause()  # paused
        """
    python, script = lab.python(source, INTERPRETERS[interpreter])
    job = lab.start(python, script)
    other = job.result()["thread"]
    job.wait_for_pause()

    threads = {t["thread_id"]: t["stack"] for t in lab.dump("--pid", job.pid).process()["threads"]}
    lines = {id: [f["line"] for f in s if f["file"] == str(script)] for id, s in threads.items()}
    assert lines == {job.pid: [line_of(script, "# paused")], other: [line_of(script, "# hung")]}
    assert "lock.acquire()  # hung" in lab.memprof("dump", "--pid", job.pid).stdout


def test_a_backend_with_no_pool_is_unknown_with_its_reason(lab):
    env = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    job = lab.start_paused(*lab.torch("kept = torch_bytes(MIB)\npause()"), env=env)

    device = lab.dump("--pid", job.pid).device()
    assert device["allocated_bytes"] is None and "cudaMallocAsync" in device["unknown"]["allocated"]


def test_a_forked_worker_is_not_charged_its_parents_pool(lab):
    source = """
        kept = torch_bytes(50 * MIB)
        if os.fork() == 0:
            report()
        sys.stdin.read()
        """
    parent = lab.start(*lab.torch(source))
    worker = parent.result()["pid"]

    assert lab.dump("--pid", parent.pid).device()["allocated_bytes"] == 50 * MIB
    assert list(lab.dump("--pid", worker).devices()) == ["cpu"]


def test_the_ledger_adds_up_in_dump_info_and_analyze(lab):
    source = """
        torch_bytes(200 * MIB)
        kept = torch_bytes(120 * MIB), Cuda().allocate(64 * MIB)
        pause()
        """
    other = lab.start_paused(*lab.python("Cuda().allocate(1000 * MIB)\npause()"))
    runner = lab.start_run(
        *lab.torch("report()\n" + source.replace("        ", "")), flags=["--full"]
    )
    pid = runner.result()["pid"]
    runner.wait_for_pause()
    dump, info = lab.dump(), json.loads(lab.memprof("info", "--format", "json").stdout)
    texts = [lab.memprof(command).stdout for command in ["dump", "info"]]
    runner.resume()
    runner.finish()
    trace = lab.analyze()

    gpus = [it.summary["recordings"][0]["devices"][0] for it in (dump, trace)] + info["devices"][:1]
    for gpu in [gpu["ledger"] for gpu in gpus]:
        used = {process["pid"]: process["used_bytes"] for process in gpu["processes"]}
        assert used == {other.pid: CONTEXT + 1000 * MIB, pid: CONTEXT + 264 * MIB}
        unused = gpu["free_bytes"] + gpu["driver_reserved_bytes"]
        assert (gpu["total_bytes"], gpu["rest_bytes"]) == (sum(used.values()) + unused, 0)
    pool = {"tensors_bytes": 120 * MIB, "idle_cache_bytes": 80 * MIB, "managed_bytes": 0}
    unprobed = pool | {"libraries": [], "rest_bytes": CONTEXT + 64 * MIB}
    probed = pool | {"libraries": [{"name": "Python", "bytes": 64 * MIB}], "rest_bytes": CONTEXT}
    assert dump.device(pid=pid)["breakdown"] == unprobed
    assert info["devices"][0]["processes"][1]["breakdown"] == unprobed
    assert trace.device()["breakdown"] == probed
    assert all("80.0 MiB  idle cache" in text for text in [*texts, runner.output])
