"""The cost of reading a recording with ten times the sites, stacks or live blocks."""

import os
import subprocess

from support import EXAMPLES, MEMPROF

from .table import heading, row

MAX_RATIO = 13
ROUNDS = 3
MB = 1e6
LARGE_SIZES = {"sites": 100_000, "stacks": 100_000, "blocks": 1_000_000}
COMMANDS = {
    "analyze": "analyze {0}",
    "analyze, JSON": "analyze {0} --format json",
    "analyze --optimize": "analyze {0} --optimize",
    "whatif --capacity": "whatif {0} --capacity 80GiB",
    "compare": "compare {0} {0}",
    "plot, HTML": "plot {0} -o x.html",
    "plot, PNG": "plot {0} -o x.png",
    "plot, SVG": "plot {0} -o x.svg",
    "export csv": "export {0} -o x.csv",
    "export csv --table sites": "export {0} -o x.csv --table sites",
    "export json": "export {0} -o x.json",
    "export parquet": "export {0} -o x.parquet",
    "export perfetto": "export {0} -o x.pftrace",
    "export pprof": "export {0} -o x.pb.gz",
    "export torch-snapshot": "export {0} -o x.pickle",
}


def cost(lab, command):
    """Returns memprof's CPU time in seconds, and its peak RSS."""
    # A child of this process would count Python's RSS as its own first peak.
    measured = ["/usr/bin/time", "--format", "%M", "--output", "rss", MEMPROF, *command.split()]
    process = lab.start(*measured, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, process.stderr.read()
    return usage.ru_utime + usage.ru_stime, int((lab.dir / "rss").read_text()) * 1024


def compare_sizes(lab, name, command, recordings):
    """The sizes take turns, and each keeps its lowest cost, since noise only adds to it."""
    rounds = [[cost(lab, command.format(it)) for it in recordings] for _ in range(ROUNDS)]
    small, large = ([min(measure) for measure in zip(*runs)] for runs in zip(*rounds))
    time, memory = (after / before for before, after in zip(small, large))
    value = f"{time:4.1f} {memory:4.1f} {large[0]:6.2f} s {large[1] / MB:4.0f} MB"
    row(name, value, str(MAX_RATIO), max(time, memory) <= MAX_RATIO)


def tenfold(lab):
    for many, large in LARGE_SIZES.items():
        recordings = {f"{many}-{count}.memprof": count for count in [large // 10, large]}
        for name, count in recordings.items():
            lab.call(EXAMPLES / "synthetic", many, count, name)
        heading(
            f"From {large // 10:,} to {large:,} {many}: "
            "the ratios of CPU time and of peak memory, then both at the larger size"
        )
        for name, command in COMMANDS.items():
            compare_sizes(lab, name, command, recordings)
