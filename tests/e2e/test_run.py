"""`memprof run` is invisible to its command."""

import os
import signal

import pytest

from support import MEMPROF, MIB
from support.lab import status_field, wait_until


@pytest.mark.parametrize(
    ("script", "code"), [("exit 0", 0), ("exit 2", 2), ("kill -TERM $$", 143), ("kill -40 $$", 168)]
)
def test_the_exit_code_is_the_commands(lab, script, code):
    assert lab.run("sh", "-c", script, code=code).summary["recordings"][0]["closed"]


def test_standard_streams_pass_through(lab):
    trace = lab.run("sh", "-c", "cat; echo oops >&2", input="hello\n", flags=["--quiet"])

    assert (trace.finished.stdout, trace.finished.stderr) == ("hello\n", "oops\n")


def test_the_command_inherits_nothing_of_memprofs_but_its_library(lab):
    command = [
        "sh",
        "-c",
        "grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; env; ulimit -a",
    ]

    def traced(*flags):
        return set(lab.run(*command, flags=["--quiet", *flags]).finished.stdout.splitlines())

    plain = set(lab.call(*command).stdout.splitlines())

    assert traced("--capture", "ebpf", "--no-hold") == plain
    assert {it.split("=")[0] for it in traced() ^ plain} == {"LD_PRELOAD", "MEMPROF_PRELOAD"}


@pytest.mark.parametrize(
    ("command", "code", "fix"), [("no-such-program", 127, "PATH"), ("/etc/passwd", 126, "execute")]
)
def test_a_command_that_cannot_start_leaves_no_recording(lab, command, code, fix):
    assert fix in lab.memprof("run", "--", command, code=code).stderr
    assert not list(lab.dir.glob("*.memprof"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_command_and_tracing_goes_on(lab, number):
    source = f"""
        import signal, time
        cuda = Cuda()
        signal.signal({int(number)}, lambda *_: (cuda.allocate(MIB), sys.exit(7)))
        os.write(1, b"PAUSED\\n")
        # Python would not notice a signal that came just before a blocking read.
        while True:
            time.sleep(0.01)
        """
    memprof = lab.start_run(*lab.python(source))
    memprof.wait_for_pause()
    memprof.send_signal(number)

    assert memprof.wait() == 7
    assert lab.analyze().device()["allocated_bytes"] == MIB


def test_the_command_can_be_stopped_and_continued(lab):
    memprof = lab.start_run(*lab.python("report()\npause()\nreport()"))
    pid = memprof.result()["pid"]
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: status_field(pid, "State") in "tT", "the stop")
    memprof.resume()
    lab.memprof("info")
    assert status_field(pid, "State") in "tT"

    os.kill(pid, signal.SIGCONT)
    assert memprof.finish() == 0


def test_the_holds_are_invisible_to_a_sigchld_handler(lab):
    source = """
        import signal
        caught = []
        signal.signal(signal.SIGCHLD, lambda *_: caught.append("SIGCHLD"))
        Cuda().allocate(MIB)
        report(caught=caught)
        """
    trace = lab.run(*lab.python(source))

    assert trace.device()["allocations"] == 1, "the job was held at its dlopen"
    assert trace.result["caught"] == []


@pytest.mark.parametrize("capture", ["auto", "ebpf"])
def test_a_debugger_can_attach_and_the_trace_goes_on(lab, capture):
    job = lab.python("cuda = Cuda()\nreport()\nsys.stdin.readline()\ncuda.allocate(MIB)")
    memprof = lab.start_run(*job, flags=["--capture", capture])
    debugger = ["gdb", "-batch", "-nx", "-iex", "set debuginfod enabled off", "-ex", "backtrace"]

    assert "Py_RunMain" in lab.call(*debugger, "-p", memprof.result()["pid"]).stdout
    assert memprof.finish() == 0 and lab.analyze().device()["allocated_bytes"] == MIB


def test_with_no_hold_the_library_still_sees_every_tensor(lab):
    job = lab.torch("import torch\nkept = torch.empty(MIB // 4, device=0)  # here")
    (site,) = lab.run(*job, flags=["--capture", "preload", "--no-hold"]).process()["sites"]

    assert site["live_bytes"] == MIB and site["source"].endswith("# here")


def test_the_default_name_says_what_and_when_and_is_never_reused(lab):
    script = lab.script("", "train.py")
    lab.call(
        "sh", "-c", f"for _ in 1 2 3; do {MEMPROF} run --level counters python3 {script}; done"
    )

    recordings = list(lab.dir.glob("memprof-train-2*T*Z*.memprof"))
    assert len(recordings) == 3
    assert {path.stat().st_mode & 0o777 for path in recordings} == {0o600}


def test_the_live_summary_is_the_recordings(lab):
    trace = lab.run(*lab.python("Cuda().allocate(MIB)"))

    assert trace.finished.stdout == "\n" + lab.memprof("analyze", lab.recording).stdout
    assert "301.0 MiB" in trace.finished.stdout


def test_full_keeps_the_verdict_first_and_adds_the_tables(lab):
    full = lab.run(*lab.python("Cuda().allocate(MIB)"), flags=["--full"]).finished.stdout
    short = lab.memprof("analyze", lab.recording, "--report", "report.txt").stdout

    assert full == "\n" + lab.memprof("analyze", lab.recording, "--full").stdout
    assert full.startswith("\nVerdict: ") and short.splitlines()[0] == full.splitlines()[1]
    assert "Whole node" in full and "Whole node" in (lab.dir / "report.txt").read_text()
    assert "Whole node" not in short and short.endswith(f"analyze --full {lab.recording}\n")
