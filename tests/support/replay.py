"""Records a job of `jobs/reruns.py`, asks `memprof whatif`, and reruns the job for real."""

import json
from concurrent.futures import ThreadPoolExecutor

from . import JOBS, MEMPROF, MIB, TORCH
from .lab import results_in

FIGURES = ["fits", "peak_allocated_bytes", "peak_reserved_bytes", "retries"]


def in_parallel(function, items):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(function, items))


def record(lab, job, options, name="trace", **env):
    """Returns the recording's path, and what the job reported."""
    path = lab.dir / f"{name}.memprof"
    command = [*TORCH, JOBS / job, json.dumps(options)]
    env = {"GPUSIM_LEDGER": lab.dir / f"{name}.gpus", **env}
    finished = lab.call(
        MEMPROF, "run", "-qfo", path, "--capture", "preload", "--", *command, env=env
    )
    return path, results_in(finished.stdout)[-1]


def whatif(lab, *arguments, conf=None, capacity_mib=None):
    flags = [] if conf is None else ["--alloc-conf", conf]
    flags += [] if capacity_mib is None else ["--capacity", f"{capacity_mib}MiB"]
    return json.loads(lab.memprof("whatif", *arguments, *flags, "--format", "json").stdout)


def rerun(lab, job, runs):
    """Each run is its options, with any `conf` and `capacity_mib`."""
    half = (len(runs) + 1) // 2
    parts = [part for part in (runs[:half], runs[half:]) if part]
    outputs = in_parallel(lambda part: lab.call(*TORCH, JOBS / job, json.dumps(part)).stdout, parts)
    results = results_in("".join(outputs))
    assert len(results) == len(runs)
    return results


def predicted(answer):
    """The figures that a rerun must match. The last is the number of the request that fails."""
    failure = answer["failure"]
    return [*(answer[it] for it in FIGURES), failure and failure["allocation"]]


def measured(result):
    return [*(result[it] for it in FIGURES), None if result["fits"] else result["granted"] + 1]


def mebibytes(size):
    assert size % MIB == 0
    return size // MIB
