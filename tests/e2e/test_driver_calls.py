"""CUDA and HIP calls, on the simulated libraries and on the real ones."""

import pytest

from support import CACHE, CONTEXT, JOBS, MIB, PYTHON, SIMULATOR, TORCH_SIMULATOR
from support.lab import pick

APIS = {
    "driver": SIMULATOR / "libcuda.so.1",
    "runtime": TORCH_SIMULATOR / "libcudart.so.13",
    "hip": SIMULATOR / "libamdhip64.so.6",
}
TWO_GPUS = {"GPUSIM_DEVICES": 2, "LD_LIBRARY_PATH": TORCH_SIMULATOR}


@pytest.mark.parametrize("disabled", ["", "uprobe_multi", "uretprobe"])
@pytest.mark.parametrize("api", APIS)
def test_each_kind_of_allocation_counts_once(lab, api, disabled):
    env = TWO_GPUS | {"MEMPROF_DISABLE": disabled}
    if api == "hip":
        # Otherwise NVML's GPUs would come first in the node's numbering.
        env["LD_LIBRARY_PATH"] = None
    trace = lab.run(PYTHON, JOBS / "every_call.py", api, APIS[api], env=env)

    for name, sizes in trace.result["sizes"].items():
        expected = {"driver_bytes": sum(sizes), "peak_driver_bytes": 2 * sum(sizes)}
        if name != "cpu":
            expected |= {
                "allocated_bytes": sum(sizes),
                "allocations": 2 * len(sizes),
                "frees": len(sizes),
            }
        assert pick(trace.device(name), expected) == expected, name
    plain = trace.calls()[trace.result["plain"]]
    assert plain["count"] == 3 and 0 < plain["median_ns"] <= plain["max_ns"]
    failure = {
        "code": trace.result["failure"],
        "meaning": "out of memory",
        "count": 1,
        "last_bytes": 1 << 40,
    }
    assert [pick(f, failure) for c in trace.calls().values() for f in c["failures"]] == [failure]


@pytest.mark.parametrize("prefix", ["cu", "hip"])
def test_virtual_memory_lives_until_released_and_unmapped(lab, prefix):
    source = f"""
        api = Cuda() if "{prefix}" == "cu" else Api("libamdhip64.so.6")
        base = api.get("{prefix}MemAddressReserve", 1024 * MIB, 0, 0, 0)
        handles = [api.get("{prefix}MemCreate", 2 * MIB, properties(1), 0) for _ in range(5)]
        for index, handle in enumerate(handles):
            api.call("{prefix}MemMap", base + index * 2 * MIB, 2 * MIB, 0, handle, 0)
        for handle in handles[:4]:
            api.call("{prefix}MemRelease", handle)
        # Two go; two stay by their mappings, and one by its handle.
        api.call("{prefix}MemUnmap", base + 4 * MIB, 6 * MIB)
        """
    env = {
        "GPUSIM_DEVICES": 2,
        "LD_LIBRARY_PATH": None,
        "LD_PRELOAD": f"{APIS['driver']}:{APIS['hip']}",
    }
    device = lab.run(*lab.python(source), env=env).device("gpu:1")

    assert (device["allocated_bytes"], device["peak_allocated_bytes"]) == (6 * MIB, 10 * MIB)


def test_a_driver_that_memprof_itself_has_preloaded_is_no_missing_library(lab):
    trace = lab.run(*lab.python("Cuda().allocate(MIB)"), env={"LD_PRELOAD": APIS["driver"]})

    assert (trace.device()["allocated_bytes"], trace.process()["notes"]) == (MIB, [])


def test_a_retained_handle_keeps_its_memory(lab):
    source = """
        cuda = Cuda()
        base = cuda.get("cuMemAddressReserve", 2 * MIB, 0, 0, 0)
        handle = cuda.get("cuMemCreate", 2 * MIB, properties(0), 0)
        cuda.call("cuMemMap", base, 2 * MIB, 0, handle, 0)
        cuda.get("cuMemRetainAllocationHandle", base + 100)
        cuda.call("cuMemRelease", handle)
        cuda.call("cuMemUnmap", base, 2 * MIB)
        report(used=nvml_used(0))
        """
    trace = lab.run(*lab.python(source))

    assert trace.device()["allocated_bytes"] == trace.result["used"] - CONTEXT == 2 * MIB


@pytest.mark.parametrize(
    ("ending", "left"),
    [
        ('cuda.call("cuDevicePrimaryCtxReset_v2", 0)', 2 + 4),
        ('cuda.call("cuDevicePrimaryCtxRelease_v2", 0)', 2 + 4),
        ('Api("libcudart.so.13").call("cudaDeviceReset")', 2 + 4),
        ('cuda.call("cuCtxDestroy_v2", own)', 1 + 2),
    ],
)
def test_destroying_a_context_frees_its_memory(lab, ending, left):
    source = f"""
        cuda = Cuda()
        cuda.allocate(MIB)
        cuda.get("cuMemAllocAsync", 2 * MIB, 0)
        own = cuda.get("cuCtxCreate_v2", 0, 0)
        cuda.allocate(4 * MIB)
        cuda.get("cuCtxPopCurrent_v2")
        {ending}
        """
    device = lab.run(*lab.python(source), env=TWO_GPUS).device()

    assert (device["allocated_bytes"], device["peak_allocated_bytes"]) == (left * MIB, 7 * MIB)


def test_threads_that_reuse_each_others_addresses_stay_exact(lab):
    source = """
        import threading
        cuda = Cuda()
        def churn(device):
            cuda.use(device)
            for _ in range(3000):
                cuda.free(cuda.allocate(4096))
            cuda.allocate(1000 + device)
        for device in [0, 1, 0, 1]:
            threading.Thread(target=churn, args=(device,)).start()
        # The interpreter waits for them inside Py_FinalizeEx.
        """
    trace = lab.run(*lab.python(source), env=TWO_GPUS)

    for device in range(2):
        expected = {"allocated_bytes": 2000 + 2 * device, "allocations": 6002, "frees": 6000}
        assert pick(trace.device(f"gpu:{device}"), expected) == expected


@pytest.mark.parametrize(
    ("pattern", "function"),
    [
        (f"{CACHE}/venvs/torch/lib/*/site-packages/nvidia/*/lib/libcudart.so.13", "cudaMalloc"),
        ("/usr/lib/x86_64-linux-gnu/libamdhip64.so.5", "hipMalloc"),
    ],
)
def test_the_real_runtimes_failures_are_recorded(lab, pattern, function):
    source = f"""
        import glob
        (library,) = glob.glob({pattern!r})
        report(code=Api(library).status("{function}", byref(c_uint64()), 12345))
        """
    env = {"LD_LIBRARY_PATH": None, "CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
    trace = lab.run(*lab.python(source), env=env)

    (failure,) = trace.calls()[function]["failures"]
    assert trace.result["code"] != 0
    assert (failure["code"], failure["count"], failure["last_bytes"]) == (
        trace.result["code"],
        1,
        12345,
    )


@pytest.mark.parametrize("disabled", ["", "uretprobe"])
def test_a_job_under_a_seccomp_filter_survives(lab, disabled):
    command = [lab.compile("confine.c"), lab.compile("churn.c"), 100]
    trace = lab.run(*command, env={"MEMPROF_DISABLE": disabled})

    assert (trace.device()["allocations"], trace.device()["frees"]) == (100, 99)


def test_driver_calls_at_full_speed_are_all_seen(lab):
    device = lab.run(lab.compile("churn.c"), 100_000).device()

    expected = {"allocations": 100_000, "frees": 99_999, "used_bytes": CONTEXT + 4096}
    assert pick(device, expected) == expected
