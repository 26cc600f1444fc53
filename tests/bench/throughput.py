"""A minute of events, as fast as one core makes them: traced, stored, analyzed and drawn."""

import json
import os
import threading
import time
from contextlib import suppress

from support import JOBS, MEMPROF, MIB, TORCH
from support.browser import Browser
from support.lab import Trace, children, status_field

from .table import heading, row

MB, RING = 1e6, 32 * MIB


def timed(lab, *arguments):
    """Returns memprof's output, its run time in seconds, and its peak RSS."""
    start = time.perf_counter()
    process = lab.start(MEMPROF, *arguments)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, process.stderr.read()
    return output, time.perf_counter() - start, usage.ru_maxrss * 1024


class PeakRss:
    """Sums memprof, its collector and the symbolizer, which is polled as it exits when idle."""

    def __init__(self, lab, memprof):
        self.lab, self.memprof, self.symbolizer_kib = lab, memprof, 0
        self.done = threading.Event()
        threading.Thread(target=self.poll_symbolizer, daemon=True).start()

    def poll_symbolizer(self):
        while not self.done.wait(0.5):
            with suppress(OSError, StopIteration):
                symbolizers = children(self.lab.collector_of(self.memprof))
                self.symbolizer_kib = max(self.symbolizer_kib, peak_kib(symbolizers))

    def finish(self):
        """The ring buffer is mapped twice, and counted once."""
        self.done.set()
        pids = [self.memprof.pid, self.lab.collector_of(self.memprof)]
        return (peak_kib(pids) + self.symbolizer_kib) * 1024 - RING


def peak_kib(pids):
    return sum(int(status_field(pid, "VmHWM")) for pid in pids)


def trace_loops(lab, copies, seconds):
    """Returns the peak RSS."""
    loop = f"{lab.compile_tensor_loop()} {10**12} {seconds} & "
    memprof = lab.start_run(
        "sh", "-c", loop * copies + "wait; echo PAUSED; read line", flags=["-q"]
    )
    peak = PeakRss(lab, memprof)
    memprof.wait_for_pause()
    memory = peak.finish()
    memprof.resume()
    assert memprof.finish() == 0
    return memory


def analyze(lab):
    output, seconds, memory = timed(lab, "analyze", lab.recording, "--format", "json")
    summary = Trace(json.loads(output)).summary
    events = summary["recordings"][0]["events"]
    size, speed = lab.recording.stat().st_size / events, events / seconds / 1e6
    row("events lost", f"{summary['lost_events']} of {events:,}", "0", summary["lost_events"] == 0)
    row("recording", f"{size:.1f} bytes an event", "12", size <= 12)
    row("analyze", f"{speed:.1f} million a second", "10", speed >= 10)
    row("analyze's memory", f"{memory / MB:.0f} MB", "500", memory <= 500 * MB)
    return seconds


def draw(lab, analyze_seconds):
    page = lab.dir / "x.html"
    _, seconds, memory = timed(lab, "plot", lab.recording, "--output", page)
    row(
        "plot", f"{seconds / analyze_seconds:.1f} times as long as analyze, in {memory / MB:.0f} MB"
    )
    with Browser(lab.dir / "chromium") as browser:
        # A user's browser has no debugger that wants a stack for each Error: to make one, it would
        # parse Plotly twice more.
        browser.execute_cdp_cmd("Runtime.setMaxCallStackSizeToCapture", {"size": 0})
        # A user's browser is also warm, so load another page first.
        browser.get(lab.script("<p>Ready</p>", "first.html").as_uri())
        time.sleep(3)
        seconds = browser.open(page)
    row("dashboard", f"{page.stat().st_size / MB:.1f} MB", "15", page.stat().st_size <= 15 * MB)
    row("dashboard, opened and drawn", f"{seconds:.1f} s", "2", seconds <= 2)


def one_core(lab):
    early, late = trace_loops(lab, 1, 6), trace_loops(lab, 1, 60)
    heading("One core allocating flat out, for 60 s")
    value = f"{early / MB:.0f} MB, then {late / MB:.0f} MB"
    row(
        "memory after 6 s and 60 s",
        value,
        "150, flat",
        late <= min(150 * MB, 1.2 * early),
    )
    draw(lab, analyze(lab))

    # Real stacks and sizes are less alike than the loop's.
    memprof = lab.start_run(*TORCH, JOBS / "timed_steps.py", flags=["-q"])
    peak = PeakRss(lab, memprof)
    memprof.wait_for_pause()
    memprof.stdin.write("\n" + "transformer off 0.3\n" * 200)
    memprof.stdin.flush()
    for _ in range(200):
        memprof.result()
    memory = peak.finish()
    assert memprof.finish() == 0
    heading("A minute of the transformer step")
    row("memory", f"{memory / MB:.0f} MB", "150", memory <= 150 * MB)
    draw(lab, analyze(lab))


def eight_processes(lab):
    trace_loops(lab, 8, 60)
    heading(f"Eight processes allocating flat out on {os.cpu_count()} cores, for 60 s")
    analyze(lab)
