"""How a job ended is recorded and shown."""

import os
import platform
import signal

import pytest

from support import MIB
from support.lab import pick

ENDINGS = {
    "pass": (0, None),
    "sys.exit(3)": (3, None),
    "ctypes.string_at(0)": (None, signal.SIGSEGV),
}


def status_of(process):
    return process["exit_code"], process["exit_signal"]


@pytest.mark.parametrize("level", ["counters", "tensor"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_run_records_the_code_or_the_signal(lab, level, ending):
    code, number = ENDINGS[ending]
    job = lab.python(f"Cuda().allocate(MIB)\n{ending}")
    trace = lab.run(*job, flags=["--level", level], code=128 + number if number else code)

    assert status_of(trace.process()) == (code, number)
    for report in [trace.finished.stdout, lab.memprof("analyze", lab.recording).stdout]:
        assert ("killed by SIGSEGV" in report, "exited with code" in report) == (
            bool(number),
            bool(code),
        )


def test_run_records_the_signal_of_a_worker_that_its_parent_reaps(lab):
    worker = [str(word) for word in lab.python("Cuda().allocate(MIB)\nreport()\nos.abort()")]
    trace = lab.run(*lab.python(f"import subprocess\nsubprocess.run({worker!r})"))

    assert status_of(trace.process()) == (0, None)
    assert status_of(trace.process(trace.result["pid"])) == (None, signal.SIGABRT)


@pytest.mark.parametrize("is_reaped", [False, True])
def test_track_records_the_signal_of_a_process_that_it_did_not_start(lab, is_reaped):
    job = lab.start_paused(*lab.python("Cuda().allocate(MIB)\npause()"))
    tracker = lab.track("--pid", job.pid, verb="monitor")
    assert status_of(lab.analyze().process()) == (None, None)
    tracker.send_signal(signal.SIGSTOP)
    os.kill(job.pid, signal.SIGKILL)
    os.waitid(os.P_PID, job.pid, os.WEXITED | (0 if is_reaped else os.WNOWAIT))

    assert tracker.finish(signal.SIGCONT) == 0
    kernel = tuple(map(int, platform.release().split(".")[:2]))
    is_known = kernel >= (6, 15) or not is_reaped
    assert status_of(lab.analyze().process()) == (None, signal.SIGKILL if is_known else None)


def test_level_counters_reports_an_oom_that_kills_the_job(lab):
    source = """
        import time
        kept = [torch_bytes(128 * MIB)]
        time.sleep(1)
        kept += [torch_bytes(1024 * MIB) for _ in range(9)]
        """
    trace = lab.run(*lab.torch(source), flags=["--level", "counters"], code=1)

    assert trace.summary["findings"][0]["kind"] == "out_of_memory"
    assert trace.summary["recordings"][0]["peak_share_in_use"] <= 1
    expected = {"peak_allocated_bytes": (128 + 7 * 1024) * MIB, "out_of_memory": 1}
    assert pick(trace.device(), expected) == expected
    lab.memprof("analyze", lab.recording, "--fail-on", "out_of_memory", code=2)
