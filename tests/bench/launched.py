"""The overhead of `memprof run`, with memprof reading and recording all the while.

A command cannot be traced and untraced by turns, so each condition is a process of its own. They
take turns, and each time is divided by those of a plain process just before and after it. Two
processes differ a little by their place in memory, so all are started afresh for each generation,
and the interval is over the generations.
"""

import statistics

from support import JOBS, PYTHON, TORCH

from .step_time import WORKLOADS
from .table import heading, interval, row, spread

GENERATIONS = 31
# The collector reads every 0.1 s. A warm-up that long puts it at work, and outlasts another's.
WARM_UP, WINDOW = 0.1, 0.12
NOISE, RECORDER = "plain again", 'PyTorch\'s recorder, stacks="python"'
RUN, PRELOAD, EBPF = "run", "run --capture preload", "run --capture ebpf"
CAPTURES = {RUN: "auto", PRELOAD: "preload", EBPF: "ebpf"}
MAX_NOISE = 0.02


def measure(lab, command, workloads, conditions):
    """Returns each workload's plain time, and each condition's ratio in each generation."""
    ratios = {workload: {name: [] for name in conditions} for workload in workloads}
    plains = {workload: [] for workload in workloads}
    for _ in range(GENERATIONS):
        jobs = {name: start(lab, command, name) for name in ["plain", *conditions]}
        for job in jobs.values():
            job.wait_for_pause()
            job.resume()

        def seconds(name, workload, jobs=jobs):
            for window in [WARM_UP, WINDOW]:
                jobs[name].send_line(
                    f"{workload} {'python' if name == RECORDER else 'off'} {window}"
                )
                taken = jobs[name].result()["seconds"]
            return taken

        for workload, plain in plains.items():
            plain.append(seconds("plain", workload))
            for name in conditions:
                taken = seconds(name, workload)
                plain.append(seconds("plain", workload))
                ratios[workload][name].append(taken / statistics.fmean(plain[-2:]))
        for name, job in jobs.items():
            assert job.finish() == 0, job.errors
            if name in CAPTURES:
                check(lab.analyze(lab.dir / CAPTURES[name]), TORCH[0] in command)
    return {it: (statistics.median(plains[it]), ratios[it]) for it in workloads}


def start(lab, command, name):
    env = {"PYTHONHASHSEED": 0}
    if name not in CAPTURES:
        return lab.start(*command, env=env)
    lab.recording = lab.dir / CAPTURES[name]
    return lab.start_run(
        *command, flags=["--quiet", "--no-heap", "--capture", CAPTURES[name]], env=env
    )


def check(trace, has_torch):
    assert trace.summary["lost_events"] == trace.process()["missing_stacks"] == 0
    assert any(site["line"] for site in trace.process()["sites"]) == has_torch


def show(title, plain, ratios, limit, bound=tuple(CAPTURES)):
    heading(f"{title}: times the plain {plain * 1e3:.2f} ms")
    for name, values in ratios.items():
        target = ()
        if name == NOISE:
            target = "within 2%", all(abs(it - 1) <= MAX_NOISE for it in interval(values))
        elif name in bound:
            target = str(limit), statistics.median(values) <= limit
        row(name, spread(values, 3), *target)


def steps(lab):
    limits = {"transformer": 1.05, "deep": 1.05, "loop": 1.15}
    command, conditions = [*TORCH, JOBS / "timed_steps.py"], [NOISE, *CAPTURES, RECORDER]
    for workload, (plain, ratios) in measure(lab, command, limits, conditions).items():
        show(WORKLOADS[workload], plain, ratios, limits[workload], [RUN, PRELOAD])
        relative = [ours / theirs for ours, theirs in zip(ratios[RUN], ratios[RECORDER])]
        row("run / PyTorch's recorder", spread(relative), "1", statistics.median(relative) < 1)


def spawns(lab):
    script = JOBS / "timed_spawns.py"
    for parent, command in [("Python", [PYTHON, script]), ("PyTorch", [*TORCH, script, "torch"])]:
        results = measure(lab, command, ["fork", "subprocess"], [NOISE, *CAPTURES])
        for workload, (plain, ratios) in results.items():
            show(f"A {workload} of {parent}", plain, ratios, 1.25)
