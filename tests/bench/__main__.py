"""`cargo xtask bench [NAME...]` runs these."""

import sys
import tempfile
from pathlib import Path

from support.lab import Lab

from . import fleet, growth, heap, launched, replay, snapshot, step_time, throughput

BENCHMARKS = {
    "run": launched.steps,
    "spawn": launched.spawns,
    "step": step_time.steps,
    "attach": step_time.attaching,
    "throughput": throughput.one_core,
    "eight": throughput.eight_processes,
    "agent": fleet.agent,
    "recordings": fleet.many_recordings,
    "heap": heap.walks,
    "growth": growth.tenfold,
    "replay": replay.whatif,
    "snapshot": snapshot.gigabyte,
}

if not set(sys.argv[1:]) <= set(BENCHMARKS):
    sys.exit(f"The benchmarks are {', '.join(BENCHMARKS)}.")
for name in sys.argv[1:] or BENCHMARKS:
    with tempfile.TemporaryDirectory() as directory:
        lab = Lab(Path(directory))
        try:
            BENCHMARKS[name](lab)
        finally:
            lab.close()
