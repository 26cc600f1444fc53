"""`memprof top` in tmux, at 80 by 24."""

import json
import os
import select
import signal

import pytest

from support import MEMPROF
from support.lab import children, wait_until
from support.tmux import Tmux

HOLD = """
    cuda = Cuda()
    cuda.allocate(int(sys.argv[1]) * MIB)
    pause()
    cuda.allocate(7 * MIB)
    pause()
    """


@pytest.fixture
def tmux(lab):
    tmux = Tmux(lab)
    yield tmux
    tmux.close()


def test_enter_shows_the_variables_that_hold_a_processs_memory(lab, tmux):
    job = lab.start_paused(*lab.torch("cache = {'keys': torch_bytes(64 * MIB)}; pause()"))
    tmux.run(MEMPROF, "top", "--pid", job.pid)
    tmux.wait_for("64.0 MiB")
    tmux.press("Enter")
    tmux.wait_for("64.0 MiB  cache['keys']  uint8 [67108864]")


def test_top_sorts_filters_and_shows_help(lab, tmux):
    small, large = (lab.start_paused(*lab.python(HOLD), size).pid for size in [100, 600])
    tmux.run(MEMPROF, "top")

    screen = tmux.wait_for("400.0 MiB", "900.0 MiB", "1.3 GiB of 8.0 GiB")
    assert screen.index(f"{large} gpu") < screen.index(f"{small} gpu")
    tmux.press("o", "o", "o")
    screen = tmux.wait_for("by pid")
    assert screen.index(f"{min(small, large)} gpu") < screen.index(f"{max(small, large)} gpu")
    tmux.press("/", "job0", "Enter")
    tmux.wait_for(f"{small} gpu", without=f"{large} gpu")
    tmux.press("?")
    tmux.wait_for("Sort by the next column")
    tmux.press("q")
    tmux.wait_for("exit 0")
    assert tmux.is_restored()


def test_top_traces_saves_plots_and_diagnoses(lab, tmux):
    job = lab.start_paused(*lab.python(HOLD), 100)
    tmux.run(MEMPROF, "top")
    tmux.wait_for("400.0 MiB")

    tmux.press("t")
    tmux.wait_for(f"tracing {job.pid}")
    job.resume()
    tmux.press("Enter")
    tmux.wait_for("7.0 MiB", "kit.py")
    for key, text in [("t", "Stopped"), ("s", ".memprof"), ("p", ".html"), ("d", "Status: ")]:
        tmux.press(key)
        tmux.wait_for(text)
    (saved,) = lab.dir.glob("memprof-top-*.memprof")
    assert lab.analyze(saved).device()["allocations"] == 1
    assert list(lab.dir.glob("memprof-top-*.html"))
    # The status is the whole node's, so any other job can make it a risk.
    (bundle,) = lab.dir.glob("*-diagnose-*")
    assert "FAILED" not in tmux.screen()
    summary = json.loads((bundle / "summary.json").read_text())
    assert job.pid in [process["pid"] for process in summary["processes"]]
    assert not [finding for finding in summary["findings"] if finding["pid"] == job.pid]


def test_top_shows_a_recording(tmux, leak):
    tmux.run(MEMPROF, "top", leak.path)

    tmux.wait_for("leak_suspected", "leaky_training.py")
    tmux.press("Enter")
    tmux.wait_for("predictions.append")
    tmux.press("t")
    tmux.wait_for("needs a live node")


def test_escapes_in_names_stay_text(tmux, hostile_names):
    tmux.run(MEMPROF, "top", hostile_names)
    tmux.wait_for("gpu:0")
    tmux.press("Enter")

    tmux.wait_for(r"\u{1b}[2J")
    assert "title" not in tmux.call("display", "-p", "#{pane_title}")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_top_needs_no_root_or_gpu_and_a_signal_restores_the_terminal(lab, tmux, number):
    lab.call("cp", MEMPROF, MEMPROF.with_name("gpu-profiler"), ".")
    nobody = ["setpriv", "--reuid", 65534, "--regid", 65534, "--clear-groups"]
    tmux.run("env", "-u", "LD_LIBRARY_PATH", *nobody, "./gpu-profiler")
    tmux.wait_for(" on cpu", without="gpu:0")
    assert not tmux.is_restored()
    # The first row can be a process that is about to exit.
    tmux.press("/", f"{os.getpid()} cpu", "Enter")
    tmux.wait_for(f"{os.getpid()} on cpu")
    tmux.press("t")
    tmux.wait_for("root")

    (top,) = children(int(tmux.call("display", "-p", "#{pane_pid}")))
    os.kill(top, number)
    wait_until(tmux.is_restored, "the terminal")


@pytest.mark.parametrize("shell", ["exec", "trap '' HUP; exec"])
def test_top_exits_when_its_terminal_closes(lab, shell):
    tmux = Tmux(lab)
    tmux.press(f"{shell} {MEMPROF} top", "Enter")
    tmux.wait_for("Processes")
    top = os.pidfd_open(int(tmux.call("display", "-p", "#{pane_pid}")))
    tmux.close()

    assert select.select([top], [], [], 20)[0]


def test_without_a_terminal_top_suggests_dump(lab):
    assert "memprof dump" in lab.memprof("top", code=1).stderr
