"""MIG, unified memory, Slurm's numbering, and a driver that starts late or is costly to ask."""

import collections
import json
import signal

import pytest

from support import CONTEXT, MEMPROF, MIB
from support.agent import Agent
from support.lab import pick, wait_until


def findings(trace, kind):
    return [finding for finding in trace.summary["findings"] if finding["kind"] == kind]


@pytest.mark.parametrize(
    "visible, names", [("0,1", ["gpu:1", "gpu:2"]), ("1,0", ["gpu:2", "gpu:1"])]
)
def test_gpus_that_a_cgroup_renumbers_keep_their_order(lab, visible, names):
    source = "cuda = Cuda()\ncuda.allocate(1000)\ncuda.use(1)\ncuda.allocate(2000)"
    env = {"GPUSIM_DEVICES": 4, "GPUSIM_CGROUP_DEVICES": "1,2", "CUDA_VISIBLE_DEVICES": visible}
    trace = lab.run(*lab.python(source), env=env)

    for name, size in zip(names, [1000, 2000], strict=True):
        expected = {"allocated_bytes": size, "used_bytes": CONTEXT + size}
        assert pick(trace.device(name), expected) == expected


def test_a_job_that_fills_its_mig_instance_is_judged_by_that_alone(lab):
    lab.env |= {"GPUSIM_MIG": 1, "GPUSIM_DEVICES": 2, "GPUSIM_CAPACITY_MIB": 5000}
    neighbour = lab.start_paused(
        *lab.python("Cuda().allocate(3000 * MIB)\npause()"),
        env={"CUDA_VISIBLE_DEVICES": "MIG-00000001"},
    )
    job = lab.python("cuda = Cuda()\nwhile True: cuda.allocate(500 * MIB)")
    trace = lab.run(*job, env={"CUDA_VISIBLE_DEVICES": "MIG-00000002"}, code=1)

    (oom,) = findings(trace, "out_of_memory")
    assert (oom["device"], oom["cause"]) == ("gpu:2", "live_tensors")
    expected = {"total_bytes": 5000 * MIB, "free_bytes": 200 * MIB, "other_processes": []}
    assert pick(oom["post_mortem"], expected) == expected
    info = json.loads(lab.memprof("info", "--format", "json").stdout)
    parent, first, second, _ = info["devices"]
    assert (parent["uuid"][:4], parent["processes"], second["processes"]) == ("GPU-", None, [])
    assert [process["pid"] for process in first["processes"]] == [neighbour.pid]
    assert info["notes"][-1] == "gpu:0 is in MIG mode. Its instances are gpu:1, gpu:2."


@pytest.mark.full
def test_the_agent_follows_mig_instances_that_come_and_go(lab):
    switch = lab.env["GPUSIM_NVML_NO_INSTANCES_FILE"] = lab.script("", "unpartitioned")
    lab.env["GPUSIM_MIG"] = 1
    job = lab.start_paused(*lab.python("Cuda().allocate(MIB)\npause()"))
    agent = Agent(lab, "--interval", "0.1", "--level", "counters")

    def used():
        return agent.value("process_used_bytes", pid=job.pid, device="gpu:1")

    assert used() is None
    switch.unlink()
    wait_until(lambda: used() == CONTEXT + MIB, "a reading of the new instance")
    switch.touch()
    wait_until(lambda: used() is None, "the end of the readings")
    assert agent.process.finish(signal.SIGTERM) == 0
    (recorded,) = lab.analyze(agent.recordings()[-1]).summary["recordings"]
    assert [device["uuid"][:4] for device in recorded["devices"][:2]] == ["GPU-", "MIG-"]
    assert "gpu:1: this MIG instance no longer exists." in recorded["notes"]


def test_unified_memory_is_judged_against_the_hosts_and_warns_before_it_runs_out(lab):
    # The host has 16,000 MiB, of which others use 9,000. It loses what the job allocates.
    write_meminfo = """
        def use(mib):
            with open("meminfo", "r+") as meminfo:
                for name, size in [("Total", 16000), ("Free", 0), ("Available", 7000 - mib)]:
                    meminfo.write(f"Mem{name}: {size * 1024:12} kB\\n")
        """
    lab.script("", "meminfo")
    lab.call(*lab.python(write_meminfo + "use(0)"))
    source = """
        Cuda().allocate(6200 * MIB)
        use(6500)
        pause()
        """
    with_meminfo = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount --bind meminfo /proc/meminfo && exec "$@"',
    ]
    run = lab.start(
        *with_meminfo, "sh", MEMPROF, "run", "-o", lab.recording, "--",
        *lab.python(write_meminfo + source),
        env={"GPUSIM_NVML_UNSUPPORTED": "memory"},
    )  # fmt: skip
    next(line for line in run.stderr if "the host can hang" in line and "97%" in line)
    assert run.finish() == 0

    trace = lab.analyze()
    (pressure,) = findings(trace, "high_memory_pressure")
    assert (pressure["severity"], pressure["device"]) == ("critical", "gpu:0")
    expected = {"in_use_bytes": 15500 * MIB, "total_bytes": 16000 * MIB}
    assert pick(pressure["evidence"], expected) == expected
    assert "set_per_process_memory_fraction" in pressure["advice"]


@pytest.mark.parametrize(
    "fault, cause",
    [("UNLOADED", "driver"), pytest.param("HANG", "persistence mode", marks=pytest.mark.full)],
)
def test_the_agent_says_that_nvml_has_not_started_and_takes_it_up_later(lab, fault, cause):
    switch = lab.env[f"GPUSIM_NVML_{fault}_FILE"] = lab.script("", "fault")
    job = lab.start_paused(*lab.python("Cuda().allocate(MIB)\npause()"))
    agent = Agent(lab, "--interval", "0.1", "--level", "counters")

    assert cause in next(line for line in agent.process.stderr if "No GPU is visible" in line)
    assert agent.health() == "degraded"
    switch.unlink()
    wait_until(
        lambda: agent.value("process_used_bytes", pid=job.pid, device="gpu:0") == CONTEXT + MIB,
        "a reading",
    )
    assert agent.value("device_total_bytes", device="gpu:0") == 8192 * MIB
    assert agent.health() == "ok"
    assert agent.process.finish(signal.SIGTERM) == 0
    recorded = lab.analyze(agent.recordings()[-1]).summary["recordings"][0]
    assert recorded["devices"][0]["total_bytes"] == 8192 * MIB


def test_the_gpus_that_a_job_does_not_use_are_seldom_listed(lab):
    lab.env["GPUSIM_DEVICES"] = 8
    job = lab.start_paused(*lab.python("Cuda(device=3)\npause()"))
    log = lab.env["GPUSIM_NVML_LOG"] = lab.script("", "queries")
    tracker = lab.track("--pid", job.pid, "--interval", "0.05", verb="monitor")

    def queries():
        return collections.Counter(log.read_text().splitlines())

    wait_until(lambda: queries()["processes 3"] >= 60, "30 rounds")
    counts = queries()
    tracker.finish(signal.SIGINT)
    others = [gpu for gpu in range(8) if gpu != 3]
    assert all(0 < counts[f"processes {gpu}"] < counts["processes 3"] / 5 for gpu in others)
