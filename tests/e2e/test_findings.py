"""Each known fault as a real traced program, beside its repaired version."""

import json
import os
import signal
from pathlib import Path

import pytest

from support import INTERPRETERS, JOBS, MIB, SIMULATOR, TENSORFLOW_PYTHON, TORCH, bare_torch
from support.events import line_of
from support.lab import pick

CASES = JOBS / "cases.py"
OOM = "out_of_memory"
# The kind, the cause, the marker of the line, and text that the finding must contain.
FAULTS = {
    "kept_graph": ("leak_suspected", None, "kept_graph", "a step"),
    "growth_in_counters": ("high_memory_growth", None, None, "memprof track"),
    "reference_cycle": ("delayed_release", None, "reference_cycle", "garbage collector"),
    "segment_blocker": ("fragmentation_detected", None, "segment_blocker", "16.0 MiB in 1 block"),
    "stranded_cache": ("stranded_cache", None, "stranded_cache", "3.0 GiB is cached"),
    "idle_context": ("idle_context", None, "idle_context", "3 processes hold 900.0 MiB"),
    "orphaned_process": ("orphaned_process", None, "orphaned_process", "holds 1.3 GiB"),
    "rank_imbalance": ("rank_imbalance", None, "rank_imbalance", "Rank 2 peaks 66%"),
    "worker_ram": ("host_memory_growth", None, None, "2 forked workers"),
    "pinned_host_memory": ("host_memory_growth", None, "pinned_host_memory", "510.0 MiB"),
    "high_memory_pressure": ("high_memory_pressure", None, "high_memory_pressure", "cases.py"),
    "fragmentation": (OOM, "fragmentation", "segment_blocker", "the largest free block is 4.8 GiB"),
    "cached_by_framework": (OOM, "cached_by_framework", "cached_by_framework", "NCCL"),
    "outside_framework": (OOM, "outside_framework", "outside_framework", "NCCL"),
    "live_tensors": (OOM, "live_tensors", "live_tensors", "holds the most: 5.9 GiB"),
    "other_process": (OOM, "other_process", "other_process", "hold 5.3 GiB"),
    "oversized_request": (OOM, "oversized_request", "oversized_request", "13.4 GiB"),
    "memory_limit": (OOM, "memory_limit", "memory_limit", "set_per_process_memory_fraction"),
}
FATAL = ["fragmentation", "outside_framework", "live_tensors", "oversized_request", "memory_limit"]
# These are about what other libraries ask of the driver.
NEED_EBPF = ["idle_context", "cached_by_framework", "outside_framework"]
NOT_FAULTS = [
    "warm_up_and_optimizer_state",
    "one_step",
    "a_deep_model_that_only_loads_and_runs_once",
    "a_cache_that_levels_off",
    "a_passing_spike",
    "a_failed_malloc_that_a_flush_cures",
]


def warnings(trace):
    return [finding for finding in trace.summary["findings"] if finding["severity"] != "info"]


def run_case(lab, name, *arguments, level="tensor", **options):
    nccl = "int cuMemAlloc_v2(); int take(long n) { long p; return -cuMemAlloc_v2(&p, n); }"
    lab.call("cc", "-shared", "-fPIC", "-o", "libnccl.so.2", lab.script(nccl, "nccl.c"))
    flags = ["--level", "counters" if name == "growth_in_counters" else level]
    lab.env["GPUSIM_DEVICES"] = 2
    if name in NEED_EBPF and lab.capture == "preload":
        lab.capture = "auto"
    return lab.run(*TORCH, CASES, name, *arguments, flags=flags, **options)


def assert_allocations_were_seen(trace, name):
    """An empty trace has no warning either, so compare this one with what the job reported."""
    if name == "worker_ram":
        # This job uses no GPU, and its parent and two workers each have PyTorch resident.
        resident = [trace.device("cpu", it["pid"])["peak_used_bytes"] for it in trace.results]
        assert len(resident) == 3 and min(resident) > 100 * MIB
    elif name == "pinned_host_memory":
        assert trace.device("cpu")["peak_driver_bytes"] == 128 * MIB
    else:
        expected = {
            (result["pid"], gpu): peak
            for result in trace.results
            for gpu, peak in result["peak_allocated_bytes"].items()
        }
        seen = {(pid, gpu): trace.device(gpu, pid)["peak_allocated_bytes"] for pid, gpu in expected}
        assert expected and seen == expected


@pytest.mark.usefixtures("slow_capture")
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gets_its_kind_cause_and_line(lab, name):
    kind, cause, marker, text = FAULTS[name]
    trace = run_case(lab, name, code=int(name in FATAL))

    worst = warnings(trace)[0]
    assert (worst["kind"], worst["cause"]) == (kind, cause)
    assert (worst["site"] and worst["site"]["line"]) == (marker and line_of(CASES, f"# {marker}"))
    assert text in worst["summary"] + worst["advice"]
    assert {finding["kind"] for finding in warnings(trace)} <= {kind, "fragmentation_detected"}
    assert (worst["severity"] == "critical") == (kind == OOM)
    assert kind in trace.finished.stdout, "`run` ends with the findings"


@pytest.mark.usefixtures("slow_capture")
@pytest.mark.parametrize(
    "name", [*(pytest.param(it, marks=pytest.mark.full) for it in FAULTS), *NOT_FAULTS]
)
def test_a_healthy_job_raises_no_warning(lab, name):
    trace = run_case(lab, name, "repaired")

    assert_allocations_were_seen(trace, name)
    assert warnings(trace) == []


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if fault[0] == OOM])
@pytest.mark.full
def test_level_driver_gives_the_same_cause(lab, name):
    trace = run_case(lab, name, level="driver", code=int(name in FATAL))

    assert warnings(trace)[0]["cause"] == FAULTS[name][1]


def test_the_forecast_is_the_step_at_which_the_gpu_really_fills(lab):
    source = """
        cuda = Cuda()
        for step in range(int(sys.argv[1])):
            if cuda.status("cuMemAlloc_v2", byref(c_uint64()), 20 * MIB):
                report(steps=step)
                break
        """
    forecast = warnings(lab.run(*lab.python(source), 100))[0]["evidence"]
    failed = lab.run(*lab.python(source), 1000)

    assert forecast["bytes_per_step"] == 20 * MIB
    assert 100 + forecast["steps_until_full"] == failed.result["steps"]
    assert [(f["kind"], f["cause"]) for f in warnings(failed)] == [
        (OOM, "live_tensors"),
        ("leak_suspected", None),
    ]


@pytest.mark.usefixtures("slow_capture")
def test_expandable_segments_are_not_advised_when_they_are_on(lab):
    source = """
        kept = [torch_bytes(6 * MIB) for _ in range(1250)][::3]
        torch_bytes(3000 * MIB)
        """
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    worst = warnings(lab.run(*lab.torch(source), env=env, code=1))[0]

    assert worst["cause"] == "fragmentation" and "expandable" not in worst["advice"]


@pytest.mark.parametrize(("reserved", "kinds"), [(7400, ["unused_preallocation"]), (128, [])])
def test_a_preallocated_pool_is_a_finding_only_if_mostly_unused(lab, reserved, kinds):
    link = [f"-L{SIMULATOR}", "-l:libcuda.so.1"]
    pool = "./libtensorflow_framework.so.2"
    lab.call("c++", "-O1", "-shared", "-fPIC", "-o", pool, JOBS / "greedy_pool.cc", *link)
    source = f"Cuda()\nApi({pool!r}).status('use_pool', {reserved} * MIB, 20 * MIB, 4)"
    trace = lab.run(*lab.python(source))
    found = warnings(trace)

    expected = {"allocated_bytes": 80 * MIB, "reserved_bytes": reserved * MIB}
    assert pick(trace.device(), expected) == expected
    assert [finding["kind"] for finding in found] == kinds
    assert all("TF_FORCE_GPU_ALLOW_GROWTH" in finding["advice"] for finding in found)


@pytest.mark.parametrize("interpreter", INTERPRETERS)
@pytest.mark.parametrize("is_cycle", [True, False])
def test_only_the_garbage_collectors_bursts_are_delayed(lab, interpreter, is_cycle):
    bare_torch.prepare(lab, "2.6.0")
    source = f"""
        import bare_allocator, gc
        allocator = bare_allocator.BareAllocator()
        class Tensor:
            def __init__(self):
                self.address, self.itself = allocator.allocate(50 * MIB), {is_cycle} and self
            def __del__(self):
                allocator.free(self.address)
        for _ in range(5):
            [Tensor() for _ in range(10)]
            gc.collect()
        """
    trace = lab.run(*lab.python(source, INTERPRETERS[interpreter]))

    assert (trace.device()["allocations"], trace.device()["frees"]) == (50, 50)
    assert [finding["kind"] for finding in warnings(trace)] == ["delayed_release"] * is_cycle


def test_a_post_mortem_survives_a_victim_that_dies_at_once(lab):
    source = """
        import torch
        torch.empty(4900 * MIB, dtype=torch.uint8, device=0)
        kept = torch_bytes(16 * MIB)
        try:
            torch.empty(4900 * MIB, dtype=torch.uint8, device=0)  # asks
        finally:
            os.kill(os.getpid(), 9)
        """
    job = lab.start_paused(
        *lab.torch("import torch\npause()\n" + source.replace("\n        ", "\n"))
    )
    tracker = lab.track("--pid", job.pid)
    collector = lab.collector_of(tracker)
    os.kill(collector, signal.SIGSTOP)
    job.finish()
    os.kill(collector, signal.SIGCONT)
    tracker.finish()

    worst = warnings(lab.analyze())[0]
    post_mortem = worst["post_mortem"]
    assert (worst["cause"], post_mortem["requested_bytes"]) == ("fragmentation", 4900 * MIB)
    assert post_mortem["largest_free_block_bytes"] == 4884 * MIB
    assert post_mortem["requested_at"]["source"].endswith("# asks")


def test_an_orphan_is_found_after_its_parent_has_gone(lab):
    source = """
        if os.fork() == 0:
            Cuda().allocate(900 * MIB)
            report()
            sys.stdin.read()
        """
    parent = lab.start(*lab.python(source))
    orphan = parent.result()["pid"]
    parent.wait()
    lab.memprof("monitor", "--pid", orphan, "--duration", 1, "-o", lab.recording)

    assert [(f["kind"], f["pid"]) for f in warnings(lab.analyze())] == [
        ("orphaned_process", orphan)
    ]


@pytest.fixture
def small_cgroup():
    """The `cgroup.procs` of a new control group with 200 MiB."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = {line.split(":")[1]: line.split(":")[2] for line in lines}
    root, limits = Path("/sys/fs/cgroup"), {"memory.max": 200 * MIB, "memory.swap.max": 0}
    if "memory" in own:
        root, limits = root / f"memory{own['memory']}", {"memory.limit_in_bytes": 200 * MIB}
    group = root / f"memprof-test-{os.getpid()}"
    group.mkdir()
    for name, value in limits.items():
        (group / name).write_text(str(value))
    yield group / "cgroup.procs"
    group.rmdir()


@pytest.mark.parametrize("ending", ["b'x' * (900 * MIB)", "os.kill(os.getpid(), 9)"])
def test_only_a_kill_by_the_kernel_is_reported(lab, small_cgroup, ending):
    job = lab.start_paused(*lab.python(f"cuda = Cuda()\npause()\ncuda.allocate(2 * MIB)\n{ending}"))
    small_cgroup.write_text(str(job.pid))
    tracker = lab.track("--pid", job.pid)
    assert job.finish() == -9
    tracker.finish()

    trace = lab.analyze()
    assert trace.device()["allocated_bytes"] == 2 * MIB
    found = [(f["cause"], f["post_mortem"]["total_bytes"]) for f in warnings(trace)]
    assert found == [("memory_limit", 200 * MIB)] * ("900" in ending)


@pytest.mark.full
def test_tensorflows_oom_gets_a_post_mortem(lab):
    source = "import tensorflow as tf\nkept = tf.ones(MIB) + 1\ntf.ones(100 * MIB) + 1"
    env = {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": 256}
    worst = warnings(lab.run(*lab.python(source, TENSORFLOW_PYTHON), env=env, code=1))[0]

    assert (worst["cause"], worst["site"]["line"]) == ("memory_limit", 4)


@pytest.mark.usefixtures("slow_capture")
def test_a_leaking_run_cannot_score_well(lab):
    scores = {}
    for variant in ["repaired", "faulty"]:
        run_case(lab, "kept_graph", variant)
        flags = ["--optimize", "--detect-leaks", "--report", "report.json"]
        text = lab.memprof("analyze", lab.recording, *flags).stdout
        optimization = json.loads((lab.dir / "report.json").read_text())["optimization"]
        scores[variant] = optimization["scores"]["overall"]
        assert ("none detected" in text) == (variant == "repaired") and "Memory growth" in text

    assert scores["faulty"] <= 4 < 7 < scores["repaired"]
    assert optimization["recommendations"][0]["site"]["line"] == line_of(CASES, "# kept_graph")


def test_a_short_or_empty_recording_says_what_it_cannot_show(lab):
    assert "too short" in lab.run(*lab.python("Cuda().allocate(MIB)")).finished.stdout
    assert "cannot tell" in lab.memprof("analyze", lab.recording, "--detect-leaks").stdout


@pytest.mark.usefixtures("slow_capture")
def test_the_leak_rate_of_a_line_outside_the_model_is_per_run_of_that_line(lab):
    source = """
        import torch
        model, kept = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(4)]).cuda(), []
        for _ in range(100):
            model(torch.ones(8, 8, device=0))
            kept.append(torch_bytes(4 * MIB))
        """
    (finding,) = warnings(lab.run(*lab.torch(source)))

    assert finding["evidence"]["bytes_per_step"] == 4 * MIB


def test_an_oom_seen_after_the_job_recovered_is_explained_from_the_peak(lab):
    source = """
        import torch
        try:
            kept = [torch_bytes(1000 * MIB) for _ in range(9)]
        except torch.OutOfMemoryError:
            kept = torch_bytes(100 * MIB)
        pause()
        """
    job = lab.start_paused(*lab.torch(source))
    (finding,) = warnings(lab.dump("--pid", job.pid))

    assert (finding["cause"], finding["post_mortem"]["is_from_peak"]) == ("live_tensors", True)
    assert finding["post_mortem"]["allocated_bytes"] == 7000 * MIB


@pytest.mark.usefixtures("slow_capture")
def test_the_leak_rate_is_right_for_bursts_and_for_a_second_loop(lab):
    source = """
        import torch
        model, kept = torch.nn.Linear(1024, 1024).cuda(), []
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(50):
            model(torch.ones(8, 1024, device=0)).sum().backward()
            optimizer.step()
            if step % 10 == 9 and sys.argv[1] == "bursts":
                kept += [torch_bytes(20 * MIB) for _ in range(8)]
        with torch.no_grad():
            for _ in range(60 * (sys.argv[1] == "second")):
                kept.append(model(torch.ones(4096, 1024, device=0)))
        """
    for name in ["bursts", "second"]:
        (finding,) = warnings(lab.run(*lab.torch(source), name))
        assert finding["evidence"]["bytes_per_step"] == pytest.approx(16 * MIB, rel=0.03), name


def test_the_forecast_leaves_room_for_a_steps_temporary_memory(lab):
    source = """
        cuda = Cuda()
        for step in range(100):
            cuda.library.cuMemAlloc_v2(byref(c_uint64()), c_uint64(20 * MIB))
            cuda.free(cuda.allocate(2000 * MIB))
        """
    (finding,) = warnings(lab.run(*lab.python(source)))

    assert finding["evidence"]["steps_until_full"] == (8192 - 300 - 2000) // 20 - 100
