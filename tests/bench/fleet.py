"""The agent's overhead, and the speed of `analyze` on a cluster's recordings."""

import json
import os
import shutil
import time
from pathlib import Path

from support import JOBS, TORCH
from support.agent import Agent
from support.lab import status_field, wait_until

from .table import heading, row
from .throughput import MB, timed

STEADY_JOBS = """
    import time, torch, models
    for _ in range(15):
        if os.fork() == 0:
            Api("libc.so.6").call("prctl", 1, 9)
            break
    step = models.mlp()
    step()
    report()
    while True:
        step()
        time.sleep(0.5)
    """

LEAKING_JOB = """
    import time, language_model
    model, optimizer = language_model.build("plain")
    language_model.step(model, optimizer)
    report()
    input()
    kept = []
    while True:
        kept.append(torch_bytes(10 * MIB))
        time.sleep(0.1)
    """


def resource_usage(lab, agent):
    """Returns the agent's memory, open descriptors, and entries in BPF maps."""
    collector, entries = lab.collector_of(agent.process), 0
    descriptors = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in [agent.process.pid, collector])
    for descriptor in os.listdir(f"/proc/{collector}/fdinfo"):
        with open(f"/proc/{collector}/fdinfo/{descriptor}") as listing:
            fields = dict(
                line.split(":\t", 1) for line in listing.read().splitlines() if ":\t" in line
            )
        # Plain hash maps. The others have a fixed size, and drop what is oldest.
        if fields.get("map_type") == "1":
            entries += len(
                json.loads(lab.call("bpftool", "-j", "map", "dump", "id", fields["map_id"]).stdout)
            )
    return agent.value("agent_resident_memory_bytes"), descriptors, entries


def memory_of_walks(lab, agent):
    """How far the collector's memory rises until the agent has named the leak's holder."""
    job = lab.start(*lab.torch(LEAKING_JOB))
    job.result()
    collector = lab.collector_of(agent.process)
    Path(f"/proc/{collector}/clear_refs").write_text("5")
    before = int(status_field(collector, "VmRSS"))
    job.resume()
    line = agent.process.read_until(f"Process {job.pid} is growing", agent.process.stderr)
    assert "held by kept[*]" in line, line
    job.kill()
    return (int(status_field(collector, "VmHWM")) - before) * 1024


def agent(lab):
    lab.env["GPUSIM_CAPACITY_MIB"] = 80 << 10
    agent = Agent(lab)
    jobs = lab.start(*lab.torch(STEADY_JOBS))
    pids = [jobs.result()["pid"] for _ in range(16)]
    # This job keeps the driver probed, so that even the first brief process is traced.
    lab.start_paused(*lab.python("Cuda()\npause()"))
    wait_until(lambda: all(agent.value("process_allocated_bytes", pid=it) for it in pids), "series")
    time.sleep(15)
    start, before = time.monotonic(), agent.value("agent_cpu_seconds_total")
    for _ in range(4):
        time.sleep(15)
        used = agent.value("agent_cpu_seconds_total") - before
    share, began = used / (time.monotonic() - start), resource_usage(lab, agent)
    heading("The agent, on 16 steady PyTorch jobs")
    row("share of a core", f"{share:.2%}", "1%", share < 0.01)
    row("memory", f"{began[0] / MB:.0f} MB", "100", began[0] < 100 * MB)

    heading("While it walks the heap of a leaking transformers job")
    peak = began[0] + memory_of_walks(lab, agent)
    row("peak memory", f"{peak / MB:.0f} MB", "100", peak < 100 * MB)

    brief = f"for i in $(seq 10000); do {lab.compile('churn.c')} 2; done"
    lab.call("sh", "-c", brief)
    time.sleep(15)
    calls = agent.value("driver_call_duration_seconds_count", function="cuMemAlloc_v2")
    assert calls >= 20_000, calls
    ended = resource_usage(lab, agent)
    heading("Before and after 10,000 brief GPU processes")
    row(
        "memory",
        f"{began[0] / MB:.0f} MB, {ended[0] / MB:.0f} MB",
        "within 10%",
        ended[0] <= 1.1 * began[0],
    )
    for name, first, last in zip(["descriptors", "entries in kernel maps"], began[1:], ended[1:]):
        row(name, f"{first}, {last}", "no more", last <= first)


def many_recordings(lab):
    lab.run(*TORCH, JOBS / "leaky_training.py", 20, env={"RANK": 0, "SLURM_JOB_ID": 1})
    (lab.dir / "runs").mkdir()
    heading("Many recordings of a leaking job")
    for first, last in [(0, 100), (100, 1000)]:
        for number in range(first, last):
            shutil.copy(lab.recording, lab.dir / f"runs/{number}.memprof")
        _, seconds, memory = timed(lab, "analyze", "runs")
        row(f"analyze {last}", f"{seconds:.1f} s, {memory / MB:.0f} MB")
