"""What inference servers do: pools that sleep, private pools, and compiled code."""

import shlex
import signal
import textwrap

import pytest

from support import CONTEXT, MIB, TORCH_PYTHON
from support.lab import pick

GIB = 1024 * MIB

# 4 GiB can sleep. 64 MiB of tensors, a graph's 40 MiB and a library's 32 MiB cannot.
SERVER = """
    import torch
    torch.cuda.init()
    buffer = torch_bytes(64 * MIB)
    workspace = Cuda().allocate(32 * MIB)
    plugin = ctypes.CDLL("./sleeping_allocator")
    allocator = torch.cuda.memory.CUDAPluggableAllocator(plugin._name, "pool_malloc", "pool_free")
    pools = [torch.cuda.MemPool(allocator.allocator()) for _ in range(2)]
    with torch.cuda.use_mem_pool(pools[0]):
        weights = [torch_bytes(256 * MIB) for _ in range(4)]
    with torch.cuda.use_mem_pool(pools[1]):
        kv_cache = [torch_bytes(1024 * MIB) for _ in range(3)]
    torch._C._cuda_beginAllocateCurrentThreadToPool(0, (1, 0))
    torch.empty(40 * MIB, dtype=torch.uint8, device=0)
    torch._C._cuda_endAllocateToPool(0, (1, 0))

    def finish():
        report(**torch_counters(), used_bytes=nvml_used(0))
    """
TOTALS = ["allocated_bytes", "reserved_bytes", "peak_reserved_bytes", "used_bytes"]


def server(lab, source):
    lab.compile("sleeping_allocator.c", "-shared", "-fPIC")
    return lab.torch(textwrap.dedent(SERVER) + textwrap.dedent(source))


def parts(breakdown):
    libraries = sum(library["bytes"] for library in breakdown["libraries"])
    tensors, idle, rest = (breakdown[f"{it}_bytes"] for it in ["tensors", "idle_cache", "rest"])
    return tensors, idle, libraries, rest


def unmapped_by_pool(device):
    return [(it["reserved_bytes"], it["unmapped_bytes"]) for it in device["private_pools"]]


def flat(text):
    return " ".join(text.split())


def test_a_sleeping_pool_is_shown_apart_from_what_stays(lab, slow_capture):
    trace = lab.run(*server(lab, "plugin.pool_sleep()\nfinish()"))

    device = trace.device()
    assert pick(device, TOTALS) == pick(trace.result, TOTALS)
    # Without probes, the library's memory is in the rest and the unmaps are inferred.
    library = 32 * MIB if slow_capture == "ebpf" else 0
    assert parts(device["breakdown"]) == (64 * MIB, 40 * MIB, library, CONTEXT + 32 * MIB - library)
    assert (device["unmapped_bytes"], device["unmapped_is_estimate"]) == (4 * GIB, not library)
    assert unmapped_by_pool(device) == [(3 * GIB, 3 * GIB), (GIB, GIB), (40 * MIB, 0)]
    report = flat(lab.memprof("analyze", "--full", lab.recording).stdout)
    assert "40.0 MiB CUDA graph pool (1, 0), from job0.py:" in report
    assert "What stays: live tensors 64.0 MiB, idle cache 40.0 MiB" in report


@pytest.mark.full
def test_a_pool_that_woke_counts_once_and_its_sleep_is_remembered(lab):
    source = """
        for _ in range(3):
            plugin.pool_sleep()
            activations = torch_bytes(5000 * MIB)
            del activations
            torch.cuda.empty_cache()
            time.sleep(0.5)
            assert plugin.pool_wake() == 0
        finish()
        """
    trace = lab.run(*server(lab, source), flags=["--capture", "ebpf"])

    device = trace.device()
    assert pick(device, TOTALS) == pick(trace.result, TOTALS)
    assert parts(device["breakdown"]) == (4 * GIB + 64 * MIB, 40 * MIB, 32 * MIB, CONTEXT)
    assert device["peak_used_bytes"] <= CONTEXT + 5136 * MIB < device["peak_reserved_bytes"]
    assert (device["unmapped_bytes"], device["last_sleep"]["unmapped_bytes"]) == (0, 4 * GIB)
    assert parts(device["last_sleep"]["breakdown"]) == (64 * MIB, 40 * MIB, 32 * MIB, CONTEXT)
    assert trace.summary["findings"] == trace.summary["recordings"][0]["alerts"] == []
    assert "puts its pools to sleep" in lab.memprof("whatif", lab.recording, code=1).stderr


@pytest.mark.full
@pytest.mark.parametrize("is_attached", [False, True])
def test_at_level_driver_a_pool_that_woke_counts_once(lab, is_attached):
    source = """
        pause()
        time.sleep(3)
        plugin.pool_sleep()
        time.sleep(0.5)
        assert plugin.pool_wake() == 0
        time.sleep(0.5)
        """
    if is_attached:
        job = lab.start_paused(*server(lab, source + "pause()"))
        tracker = lab.track("--pid", job.pid, "--level", "driver")
        job.resume()
        job.wait_for_pause()
        tracker.finish(signal.SIGINT)
        device = lab.analyze().device()
    else:
        job = server(lab, source.replace("pause()", ""))
        device = lab.run(*job, flags=["--level", "driver"]).device()

    library = 0 if is_attached else 32 * MIB
    rest = CONTEXT + 32 * MIB - library
    assert parts(device["breakdown"]) == (4 * GIB + 64 * MIB, 40 * MIB, library, rest)
    assert (device["unmapped_bytes"], device["last_sleep"]["unmapped_bytes"]) == (0, 4 * GIB)
    assert parts(device["last_sleep"]["breakdown"]) == (64 * MIB, 40 * MIB, library, rest)


@pytest.mark.full
def test_whatif_does_not_answer_for_a_trainer_alone_beside_a_server_that_slept(lab):
    trainer = lab.torch("import torch\nkept = torch_bytes(MIB)")
    both = ["sh", "-c", f'{shlex.join(map(str, trainer))} && exec "$@"', "sh"]
    lab.run(*both, *server(lab, "plugin.pool_sleep()"))

    assert "puts its pools to sleep" in lab.memprof("whatif", lab.recording, code=1).stderr


@pytest.mark.full
def test_a_failure_to_wake_is_blamed_on_what_took_the_room(lab):
    source = """
        plugin.pool_sleep()
        optimizer_state = torch.empty(7600 * MIB, dtype=torch.uint8, device=0)
        assert plugin.pool_wake() == 0
        """
    trace = lab.run(*server(lab, source), flags=["--capture", "ebpf"], code=1)

    (oom,) = [it for it in trace.summary["findings"] if it["kind"] == "out_of_memory"]
    state = oom["post_mortem"]
    assert state["allocated_bytes"] == (7600 + 64) * MIB
    assert [it["bytes"] for it in state["sites"]] == [7600 * MIB, 64 * MIB]
    assert state["free_bytes"] == (8192 - 7600 - 64 - 40 - 32) * MIB - CONTEXT


@pytest.mark.full
def test_a_server_that_is_found_asleep_is_dumped_and_then_followed(lab):
    source = """
        plugin.pool_sleep()
        pause()
        assert plugin.pool_wake() == 0
        pause()
        """
    job = lab.start_paused(*server(lab, source))

    asleep = lab.dump("--pid", job.pid).device()
    assert parts(asleep["breakdown"]) == (64 * MIB, 40 * MIB, 0, CONTEXT + 32 * MIB)
    assert unmapped_by_pool(asleep) == [(3 * GIB, 3 * GIB), (GIB, GIB), (40 * MIB, 0)]
    for command in [["dump", "--pid", job.pid], ["info"]]:
        assert "4.0 GiB of the pools on gpu:0 is unmapped" in flat(lab.memprof(*command).stdout)

    tracker = lab.track("--pid", job.pid)
    job.resume()
    job.wait_for_pause()
    tracker.finish(signal.SIGINT)
    awake = lab.analyze().device()
    assert parts(awake["breakdown"]) == (4 * GIB + 64 * MIB, 40 * MIB, 0, CONTEXT + 32 * MIB)


@pytest.mark.full
def test_compiled_code_is_charged_to_its_function_wherever_the_cache_is(lab):
    source = """
        import torch
        @torch.compile
        def project(x):
            return (x @ x).relu() + 1
        x = torch.ones(1024, 1024)
        kept = [project(x) for _ in range(3)]
        """
    env = {"TORCHINDUCTOR_CACHE_DIR": lab.dir / "cache", "TORCHINDUCTOR_COMPILE_THREADS": 1}
    trace = lab.run(*lab.python(source, TORCH_PYTHON), env=env)

    largest = max(trace.process()["sites"], key=lambda site: site["live_bytes"])
    assert (largest["live_bytes"], largest["function"]) == (12 * MIB, "project")
    assert any(f"{lab.dir}/cache/" in (frame["file"] or "") for frame in largest["stack"])
