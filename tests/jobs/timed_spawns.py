"""Like `timed_steps.py`, for starting processes. With an argument, the job has used PyTorch."""

import os
import subprocess
import sys

from kit import median_time, pause, report, torch_bytes


def fork():
    if os.fork() == 0:
        os._exit(0)
    os.wait()


kept = torch_bytes(1) if sys.argv[1:] else None
# Otherwise every child would load the simulated CUDA, which the launcher preloads.
libraries = os.environ.get("LD_PRELOAD", "").split(":")
os.environ["LD_PRELOAD"] = ":".join(it for it in libraries if "gpusim" not in it)
workloads = {"fork": fork, "subprocess": lambda: subprocess.run(["true"], check=True)}
pause()
for line in sys.stdin:
    workload, _, window = line.split()
    report(seconds=median_time(workloads[workload], float(window)))
