"""A real snapshot of a gigabyte: `memprof analyze` beside Python's `pickle.load`."""

import json
import os
import time

from support import TORCH_PYTHON

from .table import heading, row
from .throughput import MB, timed

JOB = """
    import models, torch
    torch.cuda.memory._record_memory_history(stacks=sys.argv[1])
    step, kept = models.transformer(), []
    def run(steps):
        for _ in range(steps):
            step()
            kept.append(torch.empty(65536, device=0))
        torch.cuda.memory._dump_snapshot("snapshot.pickle")
        return os.path.getsize("snapshot.pickle")
    run(int(100 * (1.03e9 / run(100) - 1)))
    report(**torch_counters())
    os._exit(0)
"""
LOAD = "import os, pickle; s = pickle.load(open('snapshot.pickle', 'rb')); os._exit(0)"


def gigabyte(lab):
    for stacks in ["all", "python"]:
        counters = lab.start(*lab.torch(JOB), stacks).result()
        size = (lab.dir / "snapshot.pickle").stat().st_size
        allocations = counters["allocations"] / 1e6
        heading(
            f'{size / MB:,.0f} MB with stacks="{stacks}": {allocations:.1f} million allocations'
        )

        start = time.perf_counter()
        _, status, usage = os.wait4(lab.start(TORCH_PYTHON, "-c", LOAD).pid, 0)
        load_seconds, load_rss = time.perf_counter() - start, usage.ru_maxrss * 1024
        output, seconds, rss = timed(lab, "analyze", "snapshot.pickle", "--format", "json")
        summary = json.loads(output)
        peak = summary["processes"][0]["devices"][0]["peak_allocated_bytes"]
        assert (status, peak) == (0, counters["peak_allocated_bytes"])
        assert [it["kind"] for it in summary["findings"]] == ["leak_suspected"]

        row("pickle.load", f"{load_seconds:.1f} s, {load_rss / MB:,.0f} MB")
        row("analyze", f"{seconds:.1f} s, {seconds / load_seconds:.2f} x", "20 s", seconds < 20)
        row("  its memory", f"{rss / MB:,.0f} MB, {rss / load_rss:.2f} x", "1 GB", rss < 1e9)
        seconds = timed(lab, "whatif", "snapshot.pickle", "--capacity", "4GiB")[1]
        row("whatif --capacity", f"{seconds:.1f} s")
