"""NVML, AMD's files and host memory, and the numbering of devices."""

import json
import signal

import pytest

from support import CONTEXT, MEMPROF, MIB, SIMULATOR
from support.lab import pick

HOLD_MEMORY = """
    Cuda().allocate(5 * MIB)
    host = bytearray(b"x") * (100 * MIB)
    pause()
    """


def info(lab, *flags, **options):
    return json.loads(lab.memprof("info", "--format", "json", *flags, **options).stdout)


def test_info_shows_who_is_on_each_device(lab):
    lab.env["GPUSIM_DEVICES"] = 2
    job = lab.start_paused(*lab.python(HOLD_MEMORY), env={"CUDA_VISIBLE_DEVICES": 1})

    first, second, host = info(lab)["devices"]
    assert (first["processes"], first["used_bytes"], host["device"]) == ([], 0, "cpu")
    assert (second["used_bytes"], second["total_bytes"]) == (CONTEXT + 5 * MIB, 8192 * MIB)
    assert [(p["pid"], p["user"], p["used_bytes"]) for p in second["processes"]] == [
        (job.pid, "root", CONTEXT + 5 * MIB)
    ]
    assert all(level["available"] for level in info(lab)["levels"])
    assert [device["device"] for device in info(lab, "--device", "1")["devices"]] == ["gpu:1"]
    text = lab.memprof("info", "--detailed").stdout
    assert f"{job.pid} root - - 305.0 MiB" in " ".join(text.split()) and second["uuid"] in text


def test_monitor_records_counters_and_leaves_the_rest_unknown(lab):
    job = lab.start_paused(*lab.python(HOLD_MEMORY))
    lab.memprof("monitor", "--duration", "0.3", "--output", lab.recording)

    gpu, host = lab.analyze().devices(job.pid).values()
    assert (gpu["used_bytes"], gpu["allocated_bytes"], gpu["allocations"]) == (
        CONTEXT + 5 * MIB,
        None,
        None,
    )
    assert "counters" in gpu["unknown"]["allocated"]
    with open(f"/proc/{job.pid}/statm") as statm:
        assert host["used_bytes"] == pytest.approx(int(statm.read().split()[1]) * 4096, abs=MIB)
    assert 100 * MIB < host["private_bytes"] < host["used_bytes"]


def test_a_process_that_exits_keeps_its_last_counters(lab):
    job = lab.start_paused(*lab.python(HOLD_MEMORY))
    tracker = lab.track("--pid", job.pid, "--interval", "10ms", verb="monitor")
    lab.wait_for_sample(CONTEXT + 5 * MIB)
    job.finish(signal.SIGKILL)

    assert tracker.finish() == 0
    assert lab.analyze().device()["used_bytes"] == CONTEXT + 5 * MIB


def test_a_spike_of_host_memory_between_samples_shows(lab):
    trace = lab.run(*lab.python('bytearray(b"x") * (200 * MIB)'), flags=["--interval", "1h"])

    assert (
        trace.device("cpu")["used_bytes"]
        < 50 * MIB
        < 200 * MIB
        < trace.device("cpu")["peak_used_bytes"]
    )


@pytest.mark.parametrize(
    ("env", "process_used", "node_used"),
    [
        ({"LD_LIBRARY_PATH": f"{SIMULATOR}/old-nvml:{SIMULATOR}"}, CONTEXT + MIB, True),
        ({"GPUSIM_NVML_LOST_FILE": "/"}, None, False),
        ({"GPUSIM_NVML_UNSUPPORTED": "processes"}, None, True),
        ({"GPUSIM_NVML_UNSUPPORTED": "process_memory"}, None, True),
        ({"LD_LIBRARY_PATH": None}, None, False),
    ],
)
def test_a_missing_counter_is_null(lab, env, process_used, node_used):
    trace = lab.run(*lab.python(f"Cuda('{SIMULATOR}/libcuda.so.1').allocate(MIB)"), env=env)

    device = trace.device()
    assert (device["allocated_bytes"], device["used_bytes"]) == (MIB, process_used)
    assert ("used" in device["unknown"]) == (process_used is None)
    totals = [
        d["used_bytes"] for d in trace.summary["recordings"][0]["devices"] if d["device"] == "gpu:0"
    ]
    assert any(total is not None for total in totals) == node_used


@pytest.mark.parametrize("visible", ["2,1", "GPU-00000003,GPU-00000002-0000"])
def test_ordinals_are_mapped_to_the_nodes_devices(lab, visible):
    source = "cuda = Cuda()\ncuda.allocate(1000)\ncuda.use(1)\ncuda.allocate(2000)"
    trace = lab.run(*lab.python(source), env={"GPUSIM_DEVICES": 3, "CUDA_VISIBLE_DEVICES": visible})

    for name, ordinal, size in [("gpu:2", 0, 1000), ("gpu:1", 1, 2000)]:
        expected = {"ordinal": ordinal, "allocated_bytes": size, "used_bytes": CONTEXT + size}
        assert pick(trace.device(name), expected) == expected


def test_after_a_late_attach_the_device_comes_from_nvml(lab):
    lab.env["GPUSIM_DEVICES"] = 3
    job = lab.start_paused(*lab.python("cuda = Cuda(device=2)\npause()\ncuda.allocate(MIB)"))
    tracker = lab.track("--pid", job.pid)
    job.resume()
    tracker.finish()

    assert lab.analyze().device("gpu:2")["allocated_bytes"] == MIB


def test_amd_devices_come_from_sysfs_and_follow_hips_variables(lab):
    classes = lab.dir / "class"
    for gpu in range(3):
        node, device = (
            classes / f"kfd/kfd/topology/nodes/{gpu + 1}",
            classes / f"drm/renderD{128 + gpu}/device",
        )
        for path, text in {
            node / "gpu_id": 500 + gpu,
            node / "properties": f"drm_render_minor {128 + gpu}",
            device / "unique_id": f"a{gpu}",
            device / "mem_info_vram_total": 1000 * MIB,
            device / "mem_info_vram_used": gpu * MIB,
        }.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
    source = f"""
        Api("{SIMULATOR}/libamdhip64.so.6").get("hipMalloc", 1000)
        os.makedirs(f"class/kfd/kfd/proc/{{os.getpid()}}")
        with open(f"class/kfd/kfd/proc/{{os.getpid()}}/vram_501", "w") as counter:
            counter.write("4096")
        """
    env = {
        "LD_LIBRARY_PATH": None,
        "GPUSIM_DEVICES": 3,
        "ROCR_VISIBLE_DEVICES": "2,1",
        "HIP_VISIBLE_DEVICES": "1",
    }
    with_sysfs = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount --bind class /sys/class && exec "$@"',
        "sh",
    ]
    lab.call(*with_sysfs, MEMPROF, "run", "-o", lab.recording, "--", *lab.python(source), env=env)

    trace = lab.analyze()
    expected = {"uuid": "GPU-a1", "allocated_bytes": 1000, "used_bytes": 4096}
    assert pick(trace.device("gpu:1"), expected) == expected
    assert trace.summary["recordings"][0]["devices"][2]["used_bytes"] == 2 * MIB
