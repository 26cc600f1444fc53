"""What tracing costs a host-bound training step, beside PyTorch's own recorder.

One process runs the transformer step under each condition in turn, round after round, so that
all share its luck. Run it with `cargo xtask bench`.
"""

import signal
import statistics
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support import JOBS, TORCH
from support.lab import Lab

ROUNDS = 9
EXTRA_DEPTHS = [0, 60]


@contextmanager
def nothing(lab, job):
    yield


def traced_at(level):
    @contextmanager
    def traced(lab, job):
        tracker = lab.track("--pid", job.pid, "--level", level, "--quiet")
        yield
        assert tracker.finish(signal.SIGINT) == 0
        trace = lab.analyze()
        assert trace.summary["lost_events"] == trace.process()["missing_stacks"] == 0
        assert bool(trace.process()["sites"]) == (level == "tensor")

    return traced


# Each is what PyTorch's recorder keeps, and what goes on around the steps.
CONDITIONS = {
    "plain": ("off", nothing),
    'PyTorch\'s recorder, stacks="all"': ("all", nothing),
    'PyTorch\'s recorder, stacks="python"': ("python", nothing),
    "memprof at level tensor": ("off", traced_at("tensor")),
    "memprof at level driver": ("off", traced_at("driver")),
}


def measure(lab, job, depth):
    seconds = {name: [] for name in CONDITIONS}
    for _ in range(ROUNDS):
        for name, (recorder, surroundings) in CONDITIONS.items():
            with surroundings(lab, job):
                job.stdin.write(f"{recorder} {depth}\n")
                job.stdin.flush()
                seconds[name].append(job.result()["seconds"])

    print(f"\n{depth} more Python frames; a plain step takes {min(seconds['plain']) * 1e3:.2f} ms")
    for name, times in list(seconds.items())[1:]:
        ratios = [time / plain for time, plain in zip(times, seconds["plain"])]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  {name:38} {statistics.median(ratios):.2f}x  ({spread})")


with tempfile.TemporaryDirectory() as folder:
    lab = Lab(Path(folder))
    try:
        job = lab.start_paused(*TORCH, JOBS / "timed_steps.py", stderr=None)
        job.resume()
        for depth in EXTRA_DEPTHS:
            measure(lab, job, depth)
    finally:
        lab.close()
