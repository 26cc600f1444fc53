"""Each check returns what it found, or raises."""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from functools import partial

MIB = 1 << 20


class NotRun(Exception):
    pass


def require(condition, detail):
    if not condition:
        raise AssertionError(detail)
    return detail


class Harness:
    def __init__(self, directory):
        self.dir, self.started = directory, []
        self.program, self.recording = str(directory / "memprof"), str(directory / "x.memprof")

    def memprof(self, *arguments):
        done = subprocess.run([self.program, *map(str, arguments)], capture_output=True, text=True)
        require(done.returncode == 0, done.stderr.strip())
        return done.stdout

    def json(self, *arguments):
        return json.loads(self.memprof(*arguments, "--format", "json"))

    def need_probes(self):
        level = self.json("info")["levels"][-1]
        if not level["available"]:
            raise NotRun(level["reason"])

    def start(self, *command, settings="", **streams):
        env = os.environ | {
            "PYTORCH_CUDA_ALLOC_CONF": settings,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        # Under sudo, memprof would run the job as its caller, who cannot read this directory.
        env = {name: value for name, value in env.items() if not name.startswith("SUDO_")}
        with open(self.dir / "log", "w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log} | streams
            self.started.append(subprocess.Popen(command, env=env, text=True, **streams))
        return self.started[-1]

    def job(self, name, settings="", is_traced=False):
        prefix = [self.program, "run", "--level", "tensor", "-qfo", self.recording, "--"]
        command = [*prefix * is_traced, sys.executable, str(self.dir / "jobs.py"), name]
        return self.start(*command, settings=settings)

    def read_report(self, job, resume=False):
        if resume:
            print(file=job.stdin, flush=True)
        line = next((line for line in job.stdout if line.startswith("RESULT ")), None)
        require(line, "the job ended: " + (self.dir / "log").read_text()[-400:])
        report = json.loads(line[7:])
        if "not_run" in report:
            raise NotRun(report["not_run"])
        return report

    def trace(self, name, settings=""):
        """Returns the job's report, and the summary of its process at that moment."""
        self.need_probes()
        job = self.job(name, settings, is_traced=True)
        report = self.read_report(job)
        # SIGKILL keeps the job from freeing anything more.
        os.kill(report["pid"], signal.SIGKILL)
        job.wait()
        summary = self.json("analyze", self.recording)
        require(summary["lost_events"] == 0, "events were lost")
        return report, process_in(summary, report["pid"]) | {"findings": summary["findings"]}

    def stop_all(self):
        while self.started:
            process = self.started.pop()
            process.terminate()
            process.wait()


def process_in(summary, pid):
    return next(process for process in summary["processes"] if process["pid"] == pid)


def gpu_of(process):
    gpus = [device for device in process["devices"] if device["device"] != "cpu"]
    require(gpus, "memprof sees no GPU memory in the process")
    return gpus[0]


def compare(report, process, keys=None):
    device = gpu_of(process)
    keys = keys or [key for key in report if key != "pid"]
    wrong = [
        f"{key} is {device[key]}, not {report[key]}" for key in keys if device[key] != report[key]
    ]
    require(not wrong, "; ".join(wrong))
    return f"{len(keys)} counters equal, with a peak of {report['peak_allocated_bytes']} bytes"


def exact(harness, name, settings="", keys=None):
    return compare(*harness.trace(name, settings), keys)


def dumped(harness, name, settings=""):
    report = harness.read_report(harness.job(name, settings))
    process = process_in(harness.json("dump", "--pid", report["pid"], "--blocks"), report["pid"])
    detail, blocks = compare(report, process), gpu_of(process)["blocks"]
    require(
        blocks and sum(it["size"] for it in blocks) == report["reserved_bytes"], "no whole table"
    )
    held = sum(it["bytes"] for it in gpu_of(process)["held_by"] or [])
    require(held > 0, f"no holders: {process['heap_error']}")
    return f"{detail}; {len(blocks)} blocks; {held / report['allocated_bytes']:.1%} has a holder"


def counted_once(harness):
    report, process = harness.trace("one_malloc")
    sites = [it for it in process["sites"] if it["live_bytes"] >= report["size"]]
    held = [(it["allocations"], it["live_bytes"]) for it in sites]
    calls = {call["function"]: call["count"] for call in process["calls"]}
    is_right = held == [(1, report["size"])] and calls.get("cudaMalloc")
    return require(is_right, f"its line's allocations and bytes are {held}")


def ledger(harness):
    """NVML's used bytes are the pool plus the context, which must not grow with the pool."""
    job, context_mib = harness.job("growing"), []
    for resume in [False, True]:
        report = harness.read_report(job, resume)
        time.sleep(1)
        device = gpu_of(process_in(harness.json("dump", "--pid", report["pid"]), report["pid"]))
        if device["used_bytes"] is None:
            raise NotRun(device["unknown"]["used"])
        require(device["reserved_bytes"] == report["reserved_bytes"], "reserved differs")
        context_mib.append((device["used_bytes"] - device["reserved_bytes"]) / MIB)
    is_steady = context_mib[0] >= 0 and abs(context_mib[1] - context_mib[0]) <= 8
    return require(
        is_steady, "the context is {:.0f} MiB, and {:.0f} MiB after 1 GiB more".format(*context_mib)
    )


def out_of_memory(harness):
    report, process = harness.trace("out_of_memory")
    ooms = [it for it in process["findings"] if it["kind"] == "out_of_memory"]
    found = [(it["cause"], it["site"] and it["site"]["function"]) for it in ooms]
    require(found == [("live_tensors", "out_of_memory")], f"the findings are {found}")
    return "live_tensors, at its line; " + compare(report, process)


def replayed(harness):
    """Replays a trace under expandable segments, and compares that with a run under them."""
    harness.trace("training")
    answer = harness.json("whatif", harness.recording, "--alloc-conf", EXPANDABLE)
    require(answer["exact"], answer["inexact_because"])
    report = harness.read_report(harness.job("training", EXPANDABLE))
    peaks = ["peak_allocated_bytes", "peak_reserved_bytes"]
    predicted, real = ([figures[it] for it in peaks] for figures in (answer, report))
    return require(predicted == real, f"the predicted peaks are {predicted}, and the real {real}")


def overhead(harness, max_ratio=1.05):
    harness.need_probes()
    job, ratios = harness.job("timed"), []
    pid = str(harness.read_report(job)["pid"])
    for _ in range(5):
        plain = harness.read_report(job, resume=True)["seconds"]
        tracker = harness.start(
            harness.program, "track", "-p", pid, "-fo", harness.recording, stderr=subprocess.PIPE
        )
        require(any(line.startswith("Tracking") for line in tracker.stderr), "it did not attach")
        ratios.append(harness.read_report(job, resume=True)["seconds"] / plain)
        tracker.terminate()
        tracker.communicate()
    ratio = statistics.median(ratios)
    return require(
        ratio <= max_ratio,
        f"{ratio:.3f} times a step of {plain * 1e3:.1f} ms; the limit is {max_ratio}",
    )


EXPANDABLE, TOTALS = "expandable_segments:True", ["allocated_bytes", "peak_allocated_bytes"]
ALL = {
    "malloc": counted_once,
    "native": partial(exact, name="training"),
    "expandable": partial(exact, name="training", settings=EXPANDABLE),
    # The driver's pool does not report its size.
    "async": partial(exact, name="training", settings="backend:cudaMallocAsync", keys=TOTALS),
    "cudnn": partial(exact, name="cudnn"),
    "graphs": partial(exact, name="graphs"),
    "compile": partial(exact, name="compiled"),
    "nccl": partial(exact, name="nccl"),
    "jax": partial(exact, name="with_jax"),
    "dump": partial(dumped, name="training"),
    "dump-expandable": partial(dumped, name="training", settings=EXPANDABLE),
    "dump-graphs": partial(dumped, name="graphs"),
    "ledger": ledger,
    "oom": out_of_memory,
    "whatif": replayed,
    "overhead": overhead,
}
