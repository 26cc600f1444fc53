"""Unmodified PyTorch, against its own counters."""

import pytest

from support import CACHE, CONTEXT, JOBS, MIB, TORCH, TORCH_PYTHON, TORCH_SIMULATOR
from support.lab import pick

TWO_SMALL_GPUS = {"GPUSIM_DEVICES": 2, "GPUSIM_CAPACITY_MIB": 2048}
REPORT = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"


@pytest.mark.usefixtures("capture")
@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_every_counter_equals_memory_stats(lab, settings):
    env = TWO_SMALL_GPUS | {"PYTORCH_CUDA_ALLOC_CONF": settings}
    trace = lab.run(*TORCH, JOBS / "torch_workload.py", env=env)

    assert list(trace.devices()) == ["gpu:0", "gpu:1", "cpu"]
    for index, expected in enumerate(trace.result["devices"]):
        device = trace.device(f"gpu:{index}")
        assert expected["allocations"] > 2000 and expected["allocated_bytes"] > 0
        assert pick(device, expected) == expected
        assert device["driver_bytes"] == expected["used_bytes"] - CONTEXT
        assert sum(block["size"] for block in device["blocks"]) == expected["allocated_bytes"]
    assert trace.device("gpu:1")["last_refused_bytes"] == 900 * MIB
    assert ("cuMemCreate" in trace.calls()) == bool(settings)


@pytest.mark.usefixtures("slow_capture")
def test_the_async_backend_is_counted_from_driver_calls(lab):
    source = """
        import models, torch
        step = models.mlp()
        step()
        other_library = Cuda().allocate(10 * MIB)
        report(expected={
            "allocated_bytes": torch.cuda.memory_allocated(),
            "peak_allocated_bytes": torch.cuda.max_memory_allocated(),
        })
        """
    env = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    trace = lab.run(*lab.torch(source), env=env)

    assert pick(trace.device(), trace.result["expected"]) == trace.result["expected"]
    assert trace.device()["allocated_from"] == "driver"


@pytest.mark.usefixtures("slow_capture")
def test_devices_chosen_from_python_get_the_nodes_numbers(lab):
    source = """
        import torch
        os.environ["CUDA_VISIBLE_DEVICES"] = "2,0"
        kept = torch_bytes(MIB, 0), torch_bytes(3 * MIB, 1)
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        report(uuid=f"GPU-{torch.cuda.get_device_properties(0).uuid}")
        """
    trace = lab.run(*lab.torch(source), env={"GPUSIM_DEVICES": 3})

    sizes = {name: device["allocated_bytes"] for name, device in trace.devices().items()}
    assert sizes == {"gpu:0": 3 * MIB, "gpu:2": MIB, "cpu": 0}
    assert trace.device("gpu:2")["uuid"] == trace.result["uuid"]


@pytest.mark.usefixtures("capture")
def test_host_tensors_match_in_size_and_address(lab):
    source = """
        import torch
        kept = [torch_bytes(size, "cpu") for size in (1000, 4096, MIB)]
        torch_bytes(7 * MIB, "cpu"), torch_bytes(0, "cpu")
        with torch.profiler.profile(profile_memory=True):
            kept.append(torch_bytes(777, "cpu"))
        kept.append(torch_bytes(5000, "cpu").share_memory_())
        report(blocks={t.data_ptr(): t.numel() for t in kept})
        """
    trace = lab.run(*lab.python(source, TORCH_PYTHON), env={"LD_LIBRARY_PATH": None})

    host = trace.device("cpu")
    assert {str(b["address"]): b["size"] for b in host["blocks"]} == trace.result["blocks"]
    assert host["peak_allocated_bytes"] == 1000 + 4096 + 8 * MIB
    assert (host["allocations"], host["frees"]) == (7, 2)


@pytest.mark.usefixtures("capture")
def test_forked_workers_are_traced_from_their_first_tensor(lab):
    source = """
        import torch
        for size in range(1000, 1004):
            if os.fork() == 0:
                kept = torch_bytes(size, "cpu")
                report(size=size)
                os._exit(0)
        for _ in range(4):
            os.wait()
        """
    trace = lab.run(*lab.python(source, TORCH_PYTHON))

    assert len(trace.results) == 4
    for worker in trace.results:
        assert trace.device("cpu", worker["pid"])["allocated_bytes"] == worker["size"]


@pytest.mark.usefixtures("slow_capture")
@pytest.mark.parametrize("level", ["driver", "tensor"])
def test_a_job_that_catches_gpu_and_host_ooms_survives(lab, level):
    source = """
        import torch
        caught = []
        for size, device in [(1 << 40, 0), (1 << 60, "cpu")]:
            try:
                torch_bytes(size, device)
            except RuntimeError as error:
                caught.append(type(error).__name__)
        kept = torch_bytes(MIB)
        report(caught=caught)
        """
    trace = lab.run(*lab.torch(source), flags=["--level", level])

    assert len(trace.result["caught"]) == 2
    assert [trace.device(name)["last_refused_bytes"] for name in ["gpu:0", "cpu"]] == [
        1 << 40,
        1 << 60,
    ]
    assert trace.calls()["cudaMalloc"]["failures"][0]["meaning"] == "out of memory"
    assert trace.device()["allocated_bytes"] == MIB


def test_level_driver_has_no_probe_in_a_steady_step(lab):
    source = """
        import models
        step = models.transformer()
        for _ in range(3):
            step()
        pause()
        for _ in range(3):
            step()
        pause()
        """
    job = lab.start_paused(*lab.torch(source))
    # A ring this small would overflow at a single hit in each of the step's operators.
    tracker = lab.track("--pid", job.pid, "--level", "driver", "--ring-size", "4KiB")
    job.resume()
    job.wait_for_pause()
    tracker.finish(signal=2)

    trace = lab.analyze()
    assert str(TORCH_SIMULATOR / "libcuda.so.1") in [
        x["path"] for x in trace.process()["libraries"]
    ]
    assert trace.device()["allocations"] > 100, "the steps ran while memprof was attached"
    assert (trace.calls(), trace.summary["lost_events"]) == ({}, 0)


@pytest.mark.usefixtures("slow_capture")
def test_a_loop_at_one_cores_full_speed_loses_nothing(lab):
    trace = lab.run(lab.compile_tensor_loop(), 3_000_000)

    expected = {"allocations": 3_000_000, "frees": 3_000_000, "peak_allocated_bytes": 1063}
    assert pick(trace.device("cpu"), expected) == expected


@pytest.mark.parametrize("version", ["2.1.2", "2.6.0", "2.11.0"])
def test_older_wheels_hooks_are_found_and_rocm_devices_understood(lab, version):
    source = f"""
        c10 = Api({str(CACHE / f"libraries/torch-{version}/libc10.so")!r})
        reporter, noise = ctypes.create_string_buffer(4096), 0xFFFF0000
        c10.status("_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm", reporter, 0x1000, 1000)
        c10.status("{REPORT}", 0x2000, 512, 1536, 2 * MIB, noise | 0x0001)
        c10.status("{REPORT}", 0x3000, 1024, 1024, 20 * MIB, noise | 0x0106)
        """
    # Only a probe sees a call that goes through none of PyTorch's own pointers.
    trace = lab.run(*lab.python(source), flags=["--capture", "ebpf"], env={"GPUSIM_DEVICES": 2})

    totals = {n: (d["allocated_bytes"], d["reserved_bytes"]) for n, d in trace.devices().items()}
    assert totals == {"gpu:0": (1536, 2 * MIB), "gpu:1": (1024, 20 * MIB), "cpu": (1000, None)}
