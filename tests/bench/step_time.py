"""The overhead of tracing on a training step, beside that of other profilers.

One process runs the step under each condition in turn, round after round. Each time is divided by
the untraced ones just before and after it, which cancels drift in the machine's speed.
"""

import signal
import statistics
import time
from contextlib import ExitStack, contextmanager

from support import CACHE, JOBS, TORCH, TORCH_DIR

from .empty_probe import empty_probe, first_push
from .table import heading, interval, row, spread

# The machine's speed drifts, so many short samples are better than a few long ones.
ROUNDS, WINDOW = 31, 0.1
LIBRARY = TORCH_DIR / "lib/libc10.so"
REPORT = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
ON_HOST = ["_ZN3c1025ProfiledCPUMemoryReporter" + it for it in ["3NewEPvm", "6DeleteEPv"]]
WORKLOADS = {
    "transformer": "The transformer step",
    "deep": "The same, 60 Python frames deeper",
    "loop": "A loop that only allocates and frees",
    "cpu": "A small transformer that really trains, on the CPU",
}
NOISE, ALL, BPFTRACE = "plain again", 'PyTorch\'s recorder, stacks="all"', "bpftrace, counting"
TENSOR = "memprof at level tensor"


@contextmanager
def nothing(lab, job, workload):
    yield


def traced_at(level):
    @contextmanager
    def traced(lab, job, workload):
        tracker = lab.track("--pid", job.pid, "--level", level, "--quiet", "--no-heap")
        with lab.waiting_for_detach([] if level == "counters" else [tracker]):
            yield
            assert tracker.finish(signal.SIGINT) == 0
        trace = lab.analyze()
        assert trace.summary["lost_events"] == trace.process()["missing_stacks"] == 0
        assert any(site["line"] for site in trace.process()["sites"]) == (level == "tensor")
        assert not trace.calls(), "a steady step hits no driver probe"

    return traced


def hooks(workload):
    return ON_HOST if workload == "cpu" else [REPORT]


@contextmanager
def trap_alone(lab, job, workload):
    with ExitStack() as probes:
        for hook in hooks(workload):
            probes.enter_context(empty_probe(job.pid, LIBRARY, first_push(lab, LIBRARY, hook)))
        yield


@contextmanager
def bpftrace(lab, job, workload):
    probes = ",".join(f"uprobe:{LIBRARY}:{hook}" for hook in hooks(workload))
    script = f'{probes} {{ @hits = count(); }} interval:ms:100 {{ printf("ready\\n"); }}'
    counter = lab.start("bpftrace", "-B", "line", "-p", job.pid, "-e", script)
    counter.read_until("ready")
    yield
    counter.send_signal(signal.SIGINT)
    assert int(counter.read_until("@hits").split()[1]) > 0
    counter.wait()


# Each condition is the recorder that the job turns on, and the tracer that runs outside it.
CONDITIONS = {
    NOISE: ("off", nothing),
    "memprof at level counters": ("off", traced_at("counters")),
    "memprof at level driver": ("off", traced_at("driver")),
    TENSOR: ("off", traced_at("tensor")),
    "an empty probe in the same place": ("off", trap_alone),
    ALL: ("all", nothing),
    'PyTorch\'s recorder, stacks="python"': ("python", nothing),
    BPFTRACE: ("off", bpftrace),
    "gpu-memory-profiler's tracker": ("tracker", nothing),
}


def start_job(lab):
    path = f"{lab.env['PYTHONPATH']}:{CACHE / 'libraries/gpu-memory-profiler'}"
    job = lab.start_paused(*TORCH, JOBS / "timed_steps.py", stderr=None, env={"PYTHONPATH": path})
    job.resume()
    return job


def measure(lab, job, workload):
    def seconds(inside="off"):
        job.stdin.write(f"{workload} {inside} {WINDOW}\n")
        job.stdin.flush()
        return job.result()["seconds"]

    # Neither PyTorch's recorder nor the tracker sees host tensors.
    conditions = {k: v for k, v in CONDITIONS.items() if workload != "cpu" or v[0] == "off"}
    ratios, plain = {name: [] for name in conditions}, [seconds()]
    for _ in range(ROUNDS):
        for name, (inside, around) in conditions.items():
            with around(lab, job, workload):
                taken = seconds(inside)
            plain.append(seconds())
            ratios[name].append(taken / statistics.fmean(plain[-2:]))
    return ratios, statistics.median(plain)


def steps(lab):
    job = start_job(lab)
    for workload, title in WORKLOADS.items():
        ratios, plain = measure(lab, job, workload)
        heading(f"{title}: times the plain {plain * 1e3:.2f} ms")
        for name, values in ratios.items():
            is_light = name.endswith(("counters", "driver"))
            target = ("1.01, within the noise", interval(values)[0] <= 1.01) if is_light else ()
            row(name, spread(values), *target)
        for peer in filter(ratios.get, [ALL, BPFTRACE]):
            relative = [ours / theirs for ours, theirs in zip(ratios[TENSOR], ratios[peer])]
            row(f"tensor / {peer}", spread(relative), "1", statistics.median(relative) <= 1)


def attaching(lab):
    job, seconds = start_job(lab), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        tracker = lab.track("--pid", job.pid, "--level", "tensor")
        seconds.append(time.perf_counter() - start)
        tracker.finish(signal.SIGINT)
    heading("From `track --pid` to attached, on PyTorch")
    row("seconds", spread(seconds), "1", statistics.median(seconds) <= 1)
