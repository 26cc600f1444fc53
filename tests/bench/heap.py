"""The cost of walking a job's heap: to memprof, and to the job's step."""

import json
import os
import statistics
import threading
from contextlib import contextmanager

from support import MEMPROF

from .step_time import ROUNDS, start_job
from .table import heading, interval, row, spread
from .throughput import MB, timed

LANGUAGE_MODEL = """
    import gc, language_model, types
    model, optimizer = language_model.build("plain")
    language_model.step(model, optimizer)
    records = []
    while True:
        report(objects=len(gc.get_objects()))
        records += [types.SimpleNamespace(tags=[n]) for n in range(int(input()) // 3)]
    """
DUMPS = 7


def dump(lab, job):
    """The objects that Python's collector tracks, and the median time and memory."""
    objects = job.result()["objects"]
    runs = [timed(lab, "dump", "--pid", job.pid, "--format", "json") for _ in range(DUMPS)]
    heap = json.loads(runs[0][0])["processes"][0]["devices"][0]["heap"]
    assert not heap["is_cut"] and heap["unexplained_bytes"] < heap["explained_bytes"] / 100
    return objects, *(statistics.median(run[index] for run in runs) for index in (1, 2))


@contextmanager
def dumping(lab, job):
    """Dumps the job over and over, from the last core."""
    stop, command = threading.Event(), [MEMPROF, "dump", "--pid", job.pid]

    def repeat():
        while not stop.is_set():
            lab.call("taskset", "-c", max(os.sched_getaffinity(0)), *command)

    thread = threading.Thread(target=repeat)
    thread.start()
    yield
    stop.set()
    thread.join()


def walks(lab):
    job = lab.start(*lab.torch(LANGUAGE_MODEL))
    objects, seconds, memory = dump(lab, job)
    heading(f"`dump` of a transformers job with {objects:,} objects")
    row("seconds", f"{seconds:.2f}", "1.5, aiming for 0.3", seconds <= 1.5)
    row("memory", f"{memory / MB:.0f} MB", "300", memory <= 300 * MB)

    job.send_line(9 * objects)
    larger = dump(lab, job)
    heading(f"The same with {larger[0]:,} objects: {larger[1]:.2f} s, {larger[2] / MB:.0f} MB")
    for name, ratio in [("time", larger[1] / seconds), ("memory", larger[2] / memory)]:
        row(f"times the {name}", f"{ratio:.1f}", "13", ratio <= 13)
    job.kill()

    job = start_job(lab)
    os.sched_setaffinity(job.pid, [min(os.sched_getaffinity(0))])

    def step_seconds():
        job.send_line("transformer off 0.5")
        return job.result()["seconds"]

    ratios, plain = [], [step_seconds()]
    for _ in range(ROUNDS):
        with dumping(lab, job):
            taken = step_seconds()
        plain.append(step_seconds())
        ratios.append(taken / statistics.fmean(plain[-2:]))
    heading("The transformer's step while its heap is walked without a break")
    row(
        "times the plain step",
        spread(ratios),
        "1.01, within the noise",
        interval(ratios)[0] <= 1.01,
    )
