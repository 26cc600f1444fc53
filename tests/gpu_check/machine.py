"""Records the facts of the machine, which a fault has to be explained by afterwards."""

import hashlib
import json
import os
import platform
import shutil
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from evidence import Failed, NotRun
from harness import time_limit

FILES = [
    "/etc/os-release",
    "/proc/version",
    "/proc/meminfo",
    "/proc/self/status",
    "/proc/self/cgroup",
    "/proc/self/uid_map",
    "/proc/driver/nvidia/version",
    "/proc/sys/kernel/yama/ptrace_scope",
    "/proc/sys/kernel/perf_event_paranoid",
]
VARIABLES = ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_MODULE_LOADING"]
VARIABLES += ["NVIDIA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "LD_PRELOAD", "MEMPROF_DISABLE"]
PACKAGES = ("torch", "triton", "transformers", "jax", "nvidia", "cuda", "numpy")


def describe_machine(harness):
    """Writes machine/, and returns a few lines for the terminal."""
    harness.enter("machine")
    for path in FILES:
        with suppress(OSError):
            (harness.dir / path[1:].replace("/", "-")).write_bytes(Path(path).read_bytes())
    versions = {it.metadata["Name"] or "": it.version for it in metadata.distributions()}
    facts = {
        "kernel": " ".join(platform.uname()),
        "libc": " ".join(platform.libc_ver()),
        "python": sys.version,
        "uid": os.geteuid(),
        "cpus": os.cpu_count(),
        "device_files": sorted(it.name for it in Path("/dev").glob("nvidia*")),
        "variables": {name: os.environ.get(name) for name in VARIABLES},
        "packages": {k: v for k, v in sorted(versions.items()) if k.lower().startswith(PACKAGES)},
        "memprof_sha256": hashlib.sha256(Path(harness.program).read_bytes()).hexdigest(),
    }

    def attempt(seconds, action):
        """Returns why `action` failed, or None."""
        try:
            with time_limit(seconds, harness.deadline):
                action()
        except (Failed, NotRun) as error:
            return str(error)
        finally:
            harness.stop_all()

    def ask_memprof():
        info = json.loads(harness.memprof("info.json", "info", "--format", "json"))
        (level,) = [it for it in info["levels"] if it["level"] == "driver"]
        harness.memprof("info.txt", "info", "--detailed")
        if not level["available"]:
            raise NotRun(level["reason"])

    def ask_pytorch():
        facts["pytorch"] = harness.job("describe").next()

    facts["no_ebpf"] = attempt(40, ask_memprof)
    # The first import of PyTorch may come from a cold disk.
    reason = attempt(120, ask_pytorch)
    facts["no_gpu"] = reason and f"no job can use a GPU: {reason}"
    if shutil.which("nvidia-smi"):
        attempt(15, lambda: harness.call("nvidia-smi.txt", "nvidia-smi", "--query"))
    (harness.dir / "facts.json").write_text(json.dumps(facts, indent=2))

    gpu = facts["no_gpu"] or "{gpu}, PyTorch {version}".format(**facts["pytorch"])
    ebpf = f"No eBPF: {facts['no_ebpf']}" if facts["no_ebpf"] else "eBPF works"
    return f"Linux {platform.release()}, {gpu}\n{ebpf}\n"
