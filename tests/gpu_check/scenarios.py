"""Each scenario runs jobs and memprof, and leaves files in a directory that has its name."""

import re
import time
import urllib.request
from functools import partial

from harness import finish

EXPANDABLE = "expandable_segments:True"


def settings(conf):
    return {"PYTORCH_CUDA_ALLOC_CONF": conf}


def traced(harness, _, function, capture="auto", env=None):
    job = harness.job(function, capture, env)
    job.next()
    job.finish()


def dump(harness, result, name="dump.json"):
    pid = result["pid"]
    harness.memprof(name, "dump", "-v", "--pid", pid, "--blocks", "--tensors", "--format", "json")


def dumped(harness, _, function, env=None):
    result = harness.job(function, env=env).next()
    dump(harness, result)
    harness.memprof("dump.txt", "dump", "--pid", result["pid"])


def attached_late(harness, _):
    job = harness.job("leaking_untraced")
    flags = ["--full", "--pid", job.next()["pid"], "-o", "trace.memprof"]
    tracker, _ = harness.start_memprof("track", *flags)
    job.next()
    job.finish()
    finish(tracker)


def context(harness, _):
    job = harness.job("context")
    for name in ["small.json", "large.json"]:
        dump(harness, job.next(), name)
    harness.job("nvml_times", name="nvml").next()


def agent(harness, _):
    flags = ["--listen", "127.0.0.1:0", "--dir", "recordings", "--interval", "0.5"]
    _, line = harness.start_memprof("agent", *flags)
    address = re.search(r"127\.0\.0\.1:\d+", line)[0]
    result = harness.job("leaking_untraced").next()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(route):
        with direct.open(f"http://{address}/{route}") as response:
            text = response.read().decode()
        (harness.dir / f"{route}.txt").write_text(text)
        return text

    # The agent polls, so its figures lag.
    allocated, end = result["counters"]["allocated_bytes"], time.monotonic() + 15
    pattern = rf'allocated_bytes{{.*\bpid="{result["pid"]}".*}} {allocated}\b'
    while not re.search(pattern, fetch("metrics")) and time.monotonic() < end:
        time.sleep(0.5)
    time.sleep(2)
    for route in ["metrics", "findings", "healthz"]:
        fetch(route)


def timed(harness, _):
    """The two jobs take turns, so that a change in the machine's speed affects both."""
    jobs = [harness.job("timed", name="plain"), harness.job("timed", "auto")]
    for _ in range(11):
        for job in jobs:
            job.next()
    for job in jobs:
        job.finish()


SCENARIOS = {
    "training": partial(traced, function="leaking"),
    "preload": partial(traced, function="leaking", capture="preload"),
    "ebpf": partial(traced, function="leaking", capture="ebpf"),
    "expandable": partial(traced, function="leaking", env=settings(EXPANDABLE)),
    "async": partial(traced, function="leaking", env=settings("backend:cudaMallocAsync")),
    "runtimes": partial(traced, function="runtimes"),
    "nccl": partial(traced, function="nccl"),
    "cudnn": partial(traced, function="cudnn"),
    "graphs": partial(traced, function="graphs"),
    "compile": partial(traced, function="compiled"),
    "transformers": partial(traced, function="language_model"),
    "loader": partial(traced, function="loader"),
    "oom": partial(traced, function="out_of_memory"),
    "jax": partial(traced, function="with_jax"),
    "jax-async": partial(
        traced, function="with_jax", env={"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}
    ),
    "dump": partial(dumped, function="leaking_untraced"),
    "dump-expandable": partial(dumped, function="leaking_untraced", env=settings(EXPANDABLE)),
    "dump-graphs": partial(dumped, function="graphs_untraced"),
    "late": attached_late,
    "context": context,
    "agent": agent,
    "timed": timed,
}
