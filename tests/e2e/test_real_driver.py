"""Probes and hooks on the entry points of NVIDIA's real libcuda, with the simulated GPU behind."""

import re

import pytest

from support import CACHE, CONTEXT, JOBS, MIB, TORCH_PYTHON, TORCH_SIMULATOR
from support.lab import has_breakpoint, pick, wait_until
from support.real_driver import REAL_DRIVER, on_real_driver

# A static runtime's first calls, with the versions for which libcudart 11 to 13 ask.
STATIC_RUNTIME = """
    from real_driver import look_up
    def call(name, version, *arguments):
        assert look_up(name, version)(*arguments) == 0, name
    context, pointer = c_uint64(), c_uint64()
    call("cuInit", 2000, 0)
    call("cuDevicePrimaryCtxRetain", 7000, byref(context), 1)
    call("cuCtxSetCurrent", 4000, context)
    def allocate(size):
        call("cuMemAlloc", 3020, byref(pointer), c_uint64(size))
"""


def probed(trace):
    return [it["path"] for it in trace.process()["libraries"]]


@pytest.mark.parametrize("disabled", ["", pytest.param("uretprobe", marks=pytest.mark.full)])
def test_each_kind_of_allocation_counts_once(lab, disabled):
    source = f"""
        import real_driver, runpy
        sys.argv[1:] = ["driver", "libcuda.so.1"]
        runpy.run_path({str(JOBS / "every_call.py")!r})
        """
    trace = lab.run(*lab.python(source), env=on_real_driver(lab) | {"MEMPROF_DISABLE": disabled})

    assert probed(trace) == [str(REAL_DRIVER)]
    assert trace.process()["notes"] == []
    for name, sizes in trace.result["sizes"].items():
        expected = {"driver_bytes": sum(sizes), "peak_driver_bytes": 2 * sum(sizes)}
        assert pick(trace.device(name), expected) == expected, name
    (failure,) = trace.calls()["cuMemAlloc_v2"]["failures"]
    assert (failure["meaning"], failure["last_bytes"]) == ("out of memory", 1 << 40)
    assert {site["function"] for site in trace.process()["sites"]} <= {"Api.status", "status"}


def test_a_static_runtimes_reset_frees_its_memory(lab):
    source = """
    allocate(8 * MIB)
    call("cuDevicePrimaryCtxReset", 7000, 1)
    allocate(MIB)
    """
    device = lab.run(*lab.python(STATIC_RUNTIME + source), env=on_real_driver(lab)).device("gpu:1")

    assert (device["allocated_bytes"], device["peak_allocated_bytes"]) == (MIB, 8 * MIB)
    assert device["used_bytes"] == CONTEXT + MIB


def test_a_static_runtimes_release_at_exit_erases_no_leak(lab):
    """`_exit` gives memprof no sign of a teardown, as in a program without Python."""
    source = """
    allocate(8 * MIB)
    call("cuDevicePrimaryCtxRelease", 7000, 1)
    os._exit(0)
    """
    trace = lab.run(*lab.python(STATIC_RUNTIME + source), env=on_real_driver(lab))

    assert trace.device("gpu:1")["allocated_bytes"] == 8 * MIB


@pytest.mark.full
def test_a_pool_is_on_its_own_device_whichever_call_gave_it(lab):
    source = """
        from ctypes import c_int
        from real_driver import implement
        cuda = Cuda(device=0)
        function = sys.argv[1]
        if function == "cuDeviceGetMemPool":
            pool = cuda.get(function, 1)
        else:
            # The simulator's own function, which has no probe.
            default = implement("cuDeviceGetDefaultMemPool", 2, lambda *_: 1)
            device_in = lambda location: c_int.from_address(location + 4).value
            implement(function, 3, lambda pool, location, _: default(pool, device_in(location)))
            pool = cuda.get(function, (c_int * 2)(1, 1), 1)
        cuda.get("cuMemAllocFromPoolAsync", 3 * MIB, pool, 0)
        """
    for function in ["cuDeviceGetMemPool", "cuMemGetDefaultMemPool", "cuMemGetMemPool"]:
        trace = lab.run(*lab.python(source), function, env=on_real_driver(lab))

        assert trace.device("gpu:1")["allocated_bytes"] == 3 * MIB, function


def test_what_the_real_runtime_looks_up_is_probed(lab):
    """It fetches every function that it may call before it finds that there is no GPU."""
    (runtime,) = CACHE.glob("venvs/torch/lib/*/site-packages/nvidia/*/lib/libcudart.so.13")
    source = f"""
        from real_driver import implement
        fetched = []
        def watch(name, function, *rest):
            status = look_up(name, function, *rest)
            fetched.append((ctypes.string_at(name).decode(), c_uint64.from_address(function).value))
            return status
        look_up = implement("cuGetProcAddress_v2", 5, watch)
        implement("cuInit", 1, lambda _: 100)
        Api({str(runtime)!r}).status("cudaFree", 0)
        # The probe of an entry alone is on the jump at byte 10.
        is_probed = lambda address: 0xCC in ctypes.string_at(address, 11)[::10]
        report(probed=[(name, is_probed(address)) for name, address in fetched if address])
        """
    trace = lab.run(*lab.python(source), env=on_real_driver(lab))

    pattern = (
        r"cuMem(Alloc|Free|HostAlloc|HostRegister|HostUnregister|PoolCreate)|cu\w*Get\w*MemPool"
        r"|cuDevicePrimaryCtx(Retain|Release|Reset)|cuCtx(Create|Destroy|(Set|Push|Pop)Current)"
    )
    wanted = [(name, has) for name, has in trace.result["probed"] if re.match(pattern, name)]
    assert len(wanted) > 20
    assert {name for name, has in wanted if not has} == {"cuDevicePrimaryCtxRelease"}


@pytest.mark.full
@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_pytorch_on_the_real_driver_equals_its_counters(lab, capture, settings):
    source = """
        import real_driver, models, torch
        torch.cuda.set_device(1)
        step = models.mlp()
        step()
        pinned = torch.empty(MIB, dtype=torch.uint8, pin_memory=True)
        torch_bytes(100 * MIB, 1)
        torch.cuda.empty_cache()
        report(counters=torch_counters(1), used=nvml_used(1))
        """
    # The simulator's own launcher would put its driver first.
    runtime = f"{TORCH_SIMULATOR}/libcudart.so.13:{TORCH_SIMULATOR}/libgpusim_blas.so"
    launcher = ["sh", "-c", f'LD_PRELOAD={runtime}:$LD_PRELOAD exec "$@"', "sh"]
    env = on_real_driver(lab) | {"PYTORCH_CUDA_ALLOC_CONF": settings}
    trace = lab.run(*launcher, *lab.python(source, TORCH_PYTHON), env=env)

    counters, device = trace.result["counters"], trace.device("gpu:1")
    assert pick(device, counters) == counters
    assert device["driver_bytes"] == counters["reserved_bytes"] == trace.result["used"] - CONTEXT
    # The loss comes to the host through 4 pinned bytes.
    assert trace.device("cpu")["driver_bytes"] == MIB + 4
    assert ("cuMemCreate" in trace.calls()) == bool(settings)
    assert (str(REAL_DRIVER) in probed(trace)) == (capture == "ebpf")


def test_the_context_probe_is_detached_while_there_is_only_one_context(lab):
    source = """
        from real_driver import real
        cuda = Cuda()
        primary = cuda.get("cuCtxGetCurrent")
        for _ in range(1000):
            cuda.call("cuCtxSetCurrent", primary)
        cuda.allocate(MIB)
        report(probe=real.address("cuCtxSetCurrent") + 10)
        pause()
        own = cuda.get("cuCtxCreate_v2", 0, 0)
        cuda.allocate(2 * MIB)
        pause()
        cuda.call("cuCtxSetCurrent", primary)
        cuda.allocate(4 * MIB)
        cuda.call("cuCtxDestroy_v2", own)
        """
    job = lab.start_run(*lab.python(source), env=on_real_driver(lab) | {"CUDA_VISIBLE_DEVICES": 1})
    probe = pick(job.result(), ["pid", "probe"]).values()
    for is_probed in [False, True]:
        job.wait_for_pause()
        wait_until(lambda wanted=is_probed: has_breakpoint(*probe) == wanted, "the probe")
        job.resume()

    assert job.finish() == 0, job.errors
    device = lab.analyze().device("gpu:1")
    assert (device["allocated_bytes"], device["peak_allocated_bytes"]) == (5 * MIB, 7 * MIB)
