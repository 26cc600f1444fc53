"""Whatever happens to memprof, the job survives and the recording reports what was lost."""

import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from support import MEMPROF, MIB
from support.lab import children, status_field, stop_process, wait_until

ALLOCATE_IN_BURSTS = """
    cuda = Cuda()
    report()
    while True:
        pause()
        for _ in range(20_000):
            cuda.free(cuda.allocate(4096))
        cuda.allocate(MIB)
    """


def is_held(pid):
    futex = "202"
    return Path(f"/proc/{pid}/syscall").read_text().split()[0] == futex


def burst(job):
    job.resume()
    job.wait_for_pause()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_closes_the_recording_with_every_event(lab, number):
    job = lab.start_paused(*lab.python(ALLOCATE_IN_BURSTS))
    tracker = lab.track("--pid", job.pid, "--full")
    burst(job)

    assert tracker.finish(number) == 0
    trace = lab.analyze()
    assert trace.summary["recordings"][0]["closed"] and trace.device()["allocations"] == 20_001
    assert "20,001" in tracker.output
    burst(job)


def test_after_kill_9_the_file_alone_holds_all_but_two_seconds(lab):
    job = lab.start_paused(*lab.python(ALLOCATE_IN_BURSTS))
    tracker = lab.track("--pid", job.pid)
    burst(job)
    # This is the bound under test: an event that is two seconds old must be in the file.
    time.sleep(2)
    job.resume()
    tracker.finish(signal.SIGKILL)

    trace = lab.analyze(shutil.copy(lab.recording, lab.dir / "copy"))
    assert trace.device()["allocations"] >= 20_001 and not trace.summary["recordings"][0]["closed"]
    assert [path.name for path in lab.dir.glob("trace*")] == ["trace.memprof"]
    job.wait_for_pause()


@pytest.mark.parametrize("victims", ["memprof", "collector", "both"])
def test_a_held_job_goes_on_after_kill_9(lab, victims):
    memprof = lab.start_run(
        *lab.python("report()\npause()\nCuda().allocate(MIB)\nreport(done=True)")
    )
    pid, collector = memprof.result()["pid"], lab.collector_of(memprof)
    # With the collector stopped, the hold at the job's dlopen cannot end.
    stop_process(collector)
    memprof.resume()
    wait_until(lambda: is_held(pid), "the hold")

    if victims != "collector":
        memprof.kill()
    os.kill(collector, signal.SIGCONT if victims == "memprof" else signal.SIGKILL)
    assert memprof.result()["done"]
    if victims == "collector":
        assert memprof.finish() == 0 and "collector died" in memprof.errors


def test_a_job_outlives_kill_9_at_any_moment_of_its_start(lab):
    rng, churn = random.Random(1), lab.compile("churn.c")
    for _ in range(15):
        memprof = lab.start_run("sh", "-c", f"{churn} 5 && {churn} 5 && echo done")
        wait_until(lambda memprof=memprof: children(memprof.pid), "the fork")
        time.sleep(rng.uniform(0, 0.15))
        memprof.finish(signal.SIGKILL)
        assert memprof.output.startswith("done\n")


@pytest.mark.parametrize("capture", ["auto", "ebpf"])
def test_a_hold_ends_even_if_memprof_and_its_collector_are_both_stopped(lab, capture):
    job = lab.python("pause()\nCuda().allocate(MIB)\nApi('libamdhip64.so.6')\nreport()")
    memprof = lab.start_run(*job, flags=["--capture", capture])
    memprof.wait_for_pause()
    stopped = [memprof.pid, lab.collector_of(memprof)]
    for pid in stopped:
        os.kill(pid, signal.SIGSTOP)
    memprof.resume()
    memprof.result()
    for pid in stopped:
        os.kill(pid, signal.SIGCONT)

    assert memprof.finish() == 0 and "cannot tell" in memprof.output


def test_a_stopped_memprof_does_not_hold_the_job_for_ever(lab):
    source = """
        Cuda().allocate(MIB)
        pause()
        os.execv("/bin/echo", ["echo", "PAUSED"])
        """
    memprof = lab.start_run(*lab.python(source))
    memprof.wait_for_pause()
    memprof.send_signal(signal.SIGSTOP)
    burst(memprof)
    wait_until(
        lambda: "Z" in [status_field(pid, "State") for pid in children(memprof.pid)],
        "the job's exit",
    )

    assert memprof.finish(signal.SIGCONT) == 0
    assert "stalled" in memprof.output


@pytest.mark.full
def test_the_job_stays_held_while_other_collectors_slow_the_attach(lab):
    # Without uprobe_multi, each attach waits for a detach of every other collector.
    env = {"MEMPROF_DISABLE": "uprobe_multi"}
    earlier = lab.start_paused(*lab.python("Cuda().allocate(MIB); pause()"))
    trackers = [lab.track("--pid", earlier.pid, env=env) for _ in range(4)]
    with lab.waiting_for_detach(trackers):
        for tracker in trackers:
            tracker.kill()
        trace = lab.run(*lab.python("Cuda().allocate(3 * MIB)"), env=env)

    assert "stalled" not in trace.finished.stdout
    assert trace.device()["allocated_bytes"] == 3 * MIB


def test_a_full_ring_is_counted_and_never_blocks_the_job(lab):
    job = lab.start_paused(*lab.python(ALLOCATE_IN_BURSTS))
    tracker = lab.track("--pid", job.pid, "--ring-size", "64KiB")
    collector = lab.collector_of(tracker)
    os.kill(collector, signal.SIGSTOP)
    burst(job)
    os.kill(collector, signal.SIGCONT)

    assert tracker.finish(signal.SIGINT) == 0
    trace = lab.analyze()
    seen = sum(call["count"] for call in trace.calls().values())
    # Each call makes two records, and the one at the ring's edge may have made only its first.
    assert trace.summary["lost_events"] + 2 * seen == pytest.approx(2 * 40_001, abs=1)
    assert "events were lost" in tracker.output and "--ring-size" in tracker.output


def test_a_full_disk_is_reported_and_the_recording_resumes(lab):
    disk = lab.dir / "disk"
    disk.mkdir()
    job = lab.start_paused(*lab.python(ALLOCATE_IN_BURSTS))
    lab.recording = disk / "trace.memprof"
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", disk], check=True)
    try:
        tracker = lab.track("--pid", job.pid, "--full")
        subprocess.run(["sh", "-c", f"cat /dev/zero > {disk}/ballast 2> /dev/null"])
        burst(job)
        assert "full" in tracker.read_until("memprof: warning: cannot write", tracker.stderr)
        (disk / "ballast").unlink()
        burst(job)

        assert tracker.finish(signal.SIGINT) == 1
        assert "40,002" in tracker.output, "the live summary is whole"
        trace = lab.analyze()
        assert trace.summary["recordings"][0]["lost_events"]["not_written"] > 0
        assert 20_001 <= trace.device()["allocations"] < 40_002
    finally:
        lab.close()
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_an_old_kernel_is_named_with_the_one_needed(lab):
    finished = lab.call("setarch", "--uname-2.6", MEMPROF, "track", "--level", "driver", code=1)

    assert "too old" in finished.stderr and "5.15" in finished.stderr


def test_a_name_with_escapes_or_bad_bytes_stays_text(lab):
    source = r"""
        Api("libc.so.6").call("prctl", 15, b"a) \xff\x1b")
        Cuda().allocate(MIB)
        """
    trace = lab.run(*lab.python(source), "\x1b[2J")

    assert "\x1b" not in trace.finished.stdout and r"\u{1b}[2J" in trace.finished.stdout
    assert trace.device("cpu")["used_bytes"] > MIB
