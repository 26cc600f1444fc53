"""Seeded faults around a PyTorch job at full speed: the job survives, and the totals stay right."""

import json
import os
import random
import shutil
import signal
import subprocess
import time

import pytest

from support import MEMPROF, MIB, SIMULATOR
from support.churn import CHURN
from support.lab import pick, stop_process, wait_until

TOTALS = ["allocated_bytes", "reserved_bytes"]


@pytest.fixture
def job(lab):
    job = lab.start(*lab.torch(CHURN))
    stop_churn(job)
    job.send_line("churn")
    return job


def stop_churn(job, then_allocate=0):
    """Returns PyTorch's counters once the job is idle."""
    job.send_line(then_allocate)
    return job.result()


@pytest.mark.parametrize("turns", [30, pytest.param(200, marks=pytest.mark.full)])
def test_many_attaches_and_detaches(lab, job, turns):
    rng = random.Random(2)
    for turn in range(turns):
        # A heap walk takes longer than all the rest.
        walks = [] if turn % 20 == 0 else ["--no-heap"]
        tracker = lab.track("--pid", job.pid, "--quiet", "--ring-size", "4MiB", *walks)
        time.sleep(rng.uniform(0, 0.02))
        assert tracker.finish(rng.choice([signal.SIGINT, signal.SIGTERM])) == 0, tracker.errors
        device = lab.analyze().device()
        assert 0 < device["allocated_bytes"] <= device["reserved_bytes"]

    expected = pick(stop_churn(job), TOTALS)
    assert pick(lab.dump("--pid", job.pid).device(), expected) == expected


def test_after_kill_9_at_any_moment_the_recording_opens(lab, job):
    rng, allocations = random.Random(3), 0
    for _ in range(12):
        tracker = lab.track("--pid", job.pid)
        time.sleep(rng.uniform(0, 1.5))
        tracker.finish(signal.SIGKILL)
        trace = lab.analyze()
        assert not trace.summary["recordings"][0]["closed"]
        allocations += trace.devices().get("gpu:0", {}).get("allocations") or 0

    assert 0 < allocations < stop_churn(job)["allocations"]


def test_after_the_ring_overflows_the_totals_recover(lab, job):
    tracker = lab.track("--pid", job.pid, "--ring-size", "1MiB")
    collector = lab.collector_of(tracker)
    stop_process(collector)
    # An allocation and a free each write a record of over 64 bytes, so these fill the ring twice.
    expected = pick(stop_churn(job, then_allocate=MIB // 64), TOTALS)
    os.kill(collector, signal.SIGCONT)

    assert tracker.finish(signal.SIGINT) == 0
    trace = lab.analyze()
    assert trace.summary["lost_events"] > 0 and pick(trace.device(), expected) == expected


def test_two_memprofs_on_one_job_each_see_everything(lab, job):
    before, trackers = stop_churn(job), {}
    for name in "ab":
        lab.recording = lab.dir / name
        trackers[name] = lab.track("--pid", job.pid)
    for name, tracker in trackers.items():
        after = stop_churn(job, then_allocate=10_000)
        assert tracker.finish(signal.SIGINT) == 0
        allocations = after["allocations"] - before["allocations"]
        expected = pick(after, TOTALS) | {"allocations": allocations}
        assert allocations >= 10_000
        assert pick(lab.analyze(lab.dir / name).device(), expected) == expected


@pytest.mark.parametrize("ending", ["kill", "exec"])
def test_a_target_that_ends_during_a_dump_gives_a_whole_block_table_or_none(lab, job, ending):
    def dump():
        return lab.start(MEMPROF, "dump", "--pid", job.pid, "--blocks", "--format", "json")

    assert lab.dump("--pid", job.pid).device()["reserved_bytes"]
    tracker, dumps, rng = lab.track("--pid", job.pid), [], random.Random(4)
    for number in range(16):
        dumps.append(dump())
        time.sleep(rng.uniform(0, 0.02))
        if number == 10:
            job.kill() if ending == "kill" else job.send_line("exec")

    for reader in dumps:
        assert reader.finish() in (0, 1) and "panicked" not in reader.errors
        processes = json.loads(reader.output)["processes"] if reader.output else []
        for device in [
            it for process in processes for it in process["devices"] if it.get("blocks")
        ]:
            assert sum(block["size"] for block in device["blocks"]) == device["reserved_bytes"]
    assert tracker.finish(signal.SIGINT) == 0 and lab.analyze().device()["peak_allocated_bytes"]


def test_a_target_that_forks_during_a_dump_is_counted_once(lab):
    source = """
        import select
        kept = torch_bytes(30 * MIB)
        pause()
        while not select.select([0], [], [], 0)[0]:
            if os.fork() == 0:
                os._exit(0)
            assert os.wait()[1] == 0
        """
    job = lab.start_paused(*lab.torch(source))
    tracker = lab.track("--pid", job.pid)
    job.resume()
    for _ in range(10):
        assert lab.dump("--pid", job.pid).device(pid=job.pid)["allocated_bytes"] == 30 * MIB

    assert job.finish() == tracker.finish() == 0
    devices = [it for process in lab.analyze().summary["processes"] for it in process["devices"]]
    assert (
        sum(it["peak_allocated_bytes"] or 0 for it in devices if it["device"] != "cpu") == 30 * MIB
    )


def test_a_library_that_is_replaced_on_disk_is_still_traced(lab):
    library = shutil.copy(SIMULATOR / "libcuda.so.1", lab.dir)
    source = f"""
        cuda = Cuda({library!r})
        report()
        for _ in sys.stdin:
            cuda.get("cuMemAllocManaged", 4096, 1)
        cuda.allocate(MIB)
        """
    old = lab.start(*lab.python(source))
    old.result()
    tracker = lab.track()
    subprocess.run(["install", SIMULATOR / "libcuda.so.1", library], check=True)
    new = lab.start(*lab.python(source))
    new.result()

    def is_probed():
        """A call is recorded only once both its entry and its return are probed."""
        new.resume()
        trace = lab.analyze()
        return new.pid in trace.pids and "cuMemAllocManaged" in trace.calls(new.pid)

    wait_until(is_probed, "the new library's probes")

    assert old.finish() == new.finish() == tracker.finish(signal.SIGINT) == 0
    assert [lab.analyze().calls(it.pid)["cuMemAlloc_v2"]["count"] for it in [old, new]] == [1, 1]
