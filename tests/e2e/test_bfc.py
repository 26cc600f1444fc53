"""The BFC allocator of TensorFlow and JAX."""

import re
import signal
import subprocess

import pytest

from support import CACHE, MIB, TENSORFLOW_PYTHON
from support.lab import pick
from support.real_driver import on_real_driver

JAX_PLUGIN = CACHE / "libraries/jax-0.12.1/xla_cuda_plugin.so"
BFC_ON_CPU = {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": 256}


@pytest.mark.parametrize("env", [BFC_ON_CPU, {"TF_ENABLE_ONEDNN_OPTS": 1}], ids=["asked", "oneDNN"])
def test_tensorflows_pool_equals_get_memory_info(lab, env):
    source = """
        import tensorflow as tf
        # With a GPU library loaded, only the pool's name says that it is the host's.
        Cuda()
        kept = [tf.ones(size) + 1 for size in (3_000_000, 1000, 77_777)]
        for _ in range(20):
            product = tf.matmul(tf.ones((500, 500)), tf.ones((500, 900)))
        del kept[0]
        info = tf.config.experimental.get_memory_info("CPU:0")
        report(expected={"allocated_bytes": info["current"], "peak_allocated_bytes": info["peak"]})
        """
    trace = lab.run(*lab.python(source, TENSORFLOW_PYTHON), env=env)

    assert trace.result["expected"]["peak_allocated_bytes"] > 20 * MIB
    assert pick(trace.device("cpu"), trace.result["expected"]) == trace.result["expected"]


def test_a_running_tensorflows_totals_are_read_from_outside(lab):
    source = """
        import tensorflow as tf
        kept = []
        while True:
            kept.append(tf.ones(3_000_000) + 1)
            tf.ones(5_000_000 + 999_000 * len(kept)) + 1
            info = tf.config.experimental.get_memory_info("CPU:0")
            report(allocated_bytes=info["current"], peak_allocated_bytes=info["peak"])
            pause()
        """
    job = lab.start(*lab.python(source, TENSORFLOW_PYTHON), env=BFC_ON_CPU)
    keys = ["allocated_bytes", "peak_allocated_bytes"]
    expected = pick(job.result(), keys)
    dumped = lab.dump("--pid", job.pid).device("cpu")
    assert pick(dumped, keys) == expected
    assert expected["peak_allocated_bytes"] <= dumped["reserved_bytes"] <= 256 * MIB

    for level in ["counters", "driver", "tensor"]:
        tracker = lab.track("--pid", job.pid, "--level", level)
        job.resume()
        expected = pick(job.result(), keys)
        tracker.finish(signal.SIGINT)
        assert pick(lab.analyze().device("cpu"), keys) == expected, level


@pytest.mark.full
def test_tensorflow_survives_its_oom_and_it_is_recorded(lab):
    source = """
        import tensorflow as tf
        try:
            tf.ones(100 * MIB) + 1
        except tf.errors.ResourceExhaustedError:
            report(caught=True)
        """
    trace = lab.run(*lab.python(source, TENSORFLOW_PYTHON), env=BFC_ON_CPU)

    assert trace.result["caught"]
    assert trace.device("cpu")["last_refused_bytes"] == 400 * MIB


@pytest.mark.full
def test_jaxs_hook_is_found_and_its_pool_named(lab):
    """The plugin needs a GPU to start, so the job calls the hook as the allocator would."""
    symbols = {
        line.split()[-1]: int(line.split()[0], 16)
        for line in subprocess.check_output(
            ["nm", "--defined-only", JAX_PLUGIN], text=True
        ).splitlines()
        if "BFCAllocator10AddTraceMe" in line or " GetPjrtApi" in line
    }
    (hook,) = [
        address
        for name, address in symbols.items()
        if name.endswith("PKvll") and name.startswith("_ZN3tsl")
    ]
    (anchor,) = [address for name, address in symbols.items() if name.startswith("GetPjrtApi")]
    source = f"""
        hook = Api({str(JAX_PLUGIN)!r}).address("GetPjrtApi") + {hook - anchor}
        allocator, name = ctypes.create_string_buffer(4096), b"GPU_1_bfc"
        allocator[0x3E8 : 0x3E9 + len(name)] = bytes([len(name) * 2]) + name
        call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6)(hook)
        # This build's string view is a pointer and then a length.
        for label, address in [(b"Allocation", 1), (b"Allocation", 2), (b"Deallocation", 1)]:
            call(allocator, b"Memory" + label, len(b"Memory" + label), address << 12, 1000, 1024)
        """
    trace = lab.run(*lab.python(source), env={"GPUSIM_DEVICES": 2})

    expected = {"allocated_bytes": 1024, "peak_allocated_bytes": 2048}
    assert pick(trace.device("gpu:1"), expected) == expected


@pytest.mark.full
def test_old_jax_gets_fallback_probes_for_its_inlined_hook(lab):
    plugin = CACHE / "libraries/jax-0.4.35/xla_cuda_plugin.so"
    trace = lab.run(*lab.python(f"Api({str(plugin)!r})"), flags=["-v"])

    assert f"6 probes on {plugin}" in trace.finished.stderr


@pytest.mark.full
@pytest.mark.parametrize("preallocates", [True, False])
def test_jaxs_async_preallocation_is_not_its_peak(lab, preallocates):
    """The plugin needs a GPU to start, so the job lays out an allocator and calls its methods."""
    listing = subprocess.check_output(["nm", "--defined-only", JAX_PLUGIN], text=True)
    symbols = re.findall(
        r"^(\w+) \w (GetPjrtApi|_Z[NTV]+15stream_executor27GpuCuda\w+)", listing, re.M
    )
    source = f"""
        from real_driver import implement
        symbols = {{name: int(value, 16) for value, name in {symbols}}}
        base = Api({str(JAX_PLUGIN)!r}).address("GetPjrtApi") - symbols["GetPjrtApi"]
        def address(part):
            return base + next(value for name, value in symbols.items() if part in name)
        def words(*values):
            kept.append((c_uint64 * len(values))(*values))
            return ctypes.addressof(kept[-1])
        def store(value):
            return lambda at, *_: ctypes.memmove(at, words(value), 8) * 0
        kept, method = [], ctypes.CFUNCTYPE(c_uint64, c_uint64, c_uint64, c_uint64)

        # XLA preallocates as much as the pool's release threshold.
        implement("cuMemPoolGetAttribute", 3, lambda pool, _, value: store(6 << 30)(value))
        activate = method(store(0))
        executor = words(words(0, 0, ctypes.cast(activate, ctypes.c_void_p).value))
        stream_and_pool = words(0, Cuda().get("cuDeviceGetDefaultMemPool", 0))
        fields = [address("_ZTV") + 16, executor, stream_and_pool, 0, 0, 0, {preallocates:d}]
        allocator = words(*fields, *[0] * 16)
        method(address("SetStreamAndPreallocateMemory"))(allocator, 1, 0)
        for size in [5 * MIB, 3 * MIB]:
            block = method(address("11AllocateRaw"))(allocator, 64, size)
        method(address("13DeallocateRaw"))(allocator, block, 0)
        """
    trace = lab.run(*lab.python(source), env=on_real_driver(lab))

    expected = {"allocated_bytes": 5 * MIB, "peak_allocated_bytes": 8 * MIB, "allocations": 2}
    assert pick(trace.device(), expected) == expected
    assert (trace.device()["used_bytes"] > 6 << 30) == preallocates
    assert ("XLA preallocated 6144 MiB" in trace.finished.stdout) == preallocates
