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


class Rig:
    def __init__(self, folder):
        self.folder, self.started = folder, []
        self.program, self.recording = str(folder / "memprof"), str(folder / "x.memprof")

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
        # Under sudo, memprof would run the job as its caller, who cannot read this folder.
        env = {name: value for name, value in env.items() if not name.startswith("SUDO_")}
        with open(self.folder / "log", "w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log} | streams
            self.started.append(subprocess.Popen(command, env=env, text=True, **streams))
        return self.started[-1]

    def job(self, name, settings="", is_traced=False):
        prefix = [self.program, "run", "--level", "tensor", "-qfo", self.recording, "--"]
        command = [*prefix * is_traced, sys.executable, str(self.folder / "jobs.py"), name]
        return self.start(*command, settings=settings)

    def hear(self, job, resume=False):
        if resume:
            print(file=job.stdin, flush=True)
        line = next((line for line in job.stdout if line.startswith("RESULT ")), None)
        require(line, "the job ended: " + (self.folder / "log").read_text()[-400:])
        said = json.loads(line[7:])
        if "not_run" in said:
            raise NotRun(said["not_run"])
        return said

    def trace(self, name, settings=""):
        """What the job said, and the summary of its process, as it was when it said it."""
        self.need_probes()
        job = self.job(name, settings, is_traced=True)
        said = self.hear(job)
        # Killed, it frees nothing more.
        os.kill(said["pid"], signal.SIGKILL)
        job.wait()
        summary = self.json("analyze", self.recording)
        require(summary["lost_events"] == 0, "events were lost")
        return said, process_in(summary, said["pid"]) | {"findings": summary["findings"]}

    def end_all(self):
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


def compare(said, process, keys=None):
    device = gpu_of(process)
    keys = keys or [key for key in said if key != "pid"]
    wrong = [f"{key} is {device[key]}, not {said[key]}" for key in keys if device[key] != said[key]]
    require(not wrong, "; ".join(wrong))
    return f"{len(keys)} figures equal, with a peak of {said['peak_allocated_bytes']} bytes"


def exact(rig, name, settings="", keys=None):
    return compare(*rig.trace(name, settings), keys)


def dumped(rig, name, settings=""):
    said = rig.hear(rig.job(name, settings))
    process = process_in(rig.json("dump", "--pid", said["pid"], "--blocks"), said["pid"])
    detail, blocks = compare(said, process), gpu_of(process)["blocks"]
    require(blocks and sum(it["size"] for it in blocks) == said["reserved_bytes"], "no whole table")
    return f"{detail}; {len(blocks)} blocks"


def counted_once(rig):
    said, process = rig.trace("one_malloc")
    sites = [it for it in process["sites"] if it["live_bytes"] >= said["size"]]
    held = [(it["allocations"], it["live_bytes"]) for it in sites]
    calls = {call["function"]: call["count"] for call in process["calls"]}
    is_right = held == [(1, said["size"])] and calls.get("cudaMalloc")
    return require(is_right, f"its line's allocations and bytes are {held}")


def ledger(rig):
    """NVML's figure for the process is the pool and a rest, which must not move with the pool."""
    job, rests = rig.job("growing"), []
    for resume in [False, True]:
        said = rig.hear(job, resume)
        time.sleep(1)
        device = gpu_of(process_in(rig.json("dump", "--pid", said["pid"]), said["pid"]))
        if device["used_bytes"] is None:
            raise NotRun(device["unknown"]["used"])
        require(device["reserved_bytes"] == said["reserved_bytes"], "reserved differs")
        rests.append((device["used_bytes"] - device["reserved_bytes"]) / MIB)
    is_steady = rests[0] >= 0 and abs(rests[1] - rests[0]) <= 8
    return require(
        is_steady, "the context is {:.0f} MiB, and {:.0f} MiB after 1 GiB more".format(*rests)
    )


def out_of_memory(rig):
    said, process = rig.trace("out_of_memory")
    failures = [it for it in process["findings"] if it["kind"] == "out_of_memory"]
    found = [(it["cause"], it["site"] and it["site"]["function"]) for it in failures]
    require(found == [("live_tensors", "out_of_memory")], f"the findings are {found}")
    return "live_tensors, at its line; " + compare(said, process)


def overhead(rig, most=1.05):
    rig.need_probes()
    job, ratios = rig.job("timed"), []
    pid = str(rig.hear(job)["pid"])
    for _ in range(5):
        plain = rig.hear(job, resume=True)["seconds"]
        tracker = rig.start(
            rig.program, "track", "-p", pid, "-fo", rig.recording, stderr=subprocess.PIPE
        )
        require(any(line.startswith("Tracking") for line in tracker.stderr), "it did not attach")
        ratios.append(rig.hear(job, resume=True)["seconds"] / plain)
        tracker.terminate()
        tracker.communicate()
    ratio = statistics.median(ratios)
    return require(
        ratio <= most, f"{ratio:.3f} times a step of {plain * 1e3:.1f} ms; the limit is {most}"
    )


EXPANDABLE, TOTALS = "expandable_segments:True", ["allocated_bytes", "peak_allocated_bytes"]
ALL = {
    "malloc": counted_once,
    "native": partial(exact, name="training"),
    "expandable": partial(exact, name="training", settings=EXPANDABLE),
    # The driver's pool does not tell its size.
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
    "overhead": overhead,
}
