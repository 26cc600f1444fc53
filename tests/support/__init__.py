"""Paths and constants for the end-to-end tests. `cargo xtask test` sets the variables."""

import os
import sys
from pathlib import Path


def _path(variable):
    if variable not in os.environ:
        raise RuntimeError(f"{variable} is not set: run these tests with `cargo xtask test`")
    return Path(os.environ[variable])


TESTS = Path(__file__).resolve().parent.parent
JOBS = TESTS / "jobs"
MEMPROF = _path("MEMPROF_TEST_BINARY")
EXAMPLES = Path(os.environ.get("MEMPROF_TEST_EXAMPLES", MEMPROF.parent / "examples"))
CACHE = _path("MEMPROF_TEST_CACHE")
DIST = _path("MEMPROF_TEST_DIST")
GPU_CHECK = _path("MEMPROF_TEST_GPU_CHECK")
INSTALLED = _path("MEMPROF_TEST_INSTALLED")
LAPTOPS = _path("MEMPROF_TEST_LAPTOPS")
SIMULATOR = _path("MEMPROF_TEST_SIMULATOR")
TORCH_SIMULATOR = _path("MEMPROF_TEST_TORCH_SIMULATOR")

PYTHON = Path("/usr/bin/python3")
TORCH_PYTHON = CACHE / "venvs/torch/bin/python"
TORCH_DIR = next(CACHE.glob("venvs/torch/lib/*/site-packages/torch"))
TENSORFLOW_PYTHON = CACHE / "venvs/tensorflow/bin/python"
TORCH = [TORCH_SIMULATOR / "gpusim", TORCH_PYTHON]
INTERPRETERS = {"debian": PYTHON} | {
    version: CACHE / f"pythons/{version}/bin/python"
    for version in ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
}
# Each CPython with a PyTorch of its time, built for the CPU. `TORCH` has the current one on 3.11.
CPU_TORCHES = {
    version: CACHE / f"cpu-torch/{version}/bin/python"
    for version in ["3.9", "3.10", "3.12", "3.13", "3.14"]
}
# A command's prefix, to run it as an ordinary user.
_NEEDED = [CACHE, TESTS, SIMULATOR, TORCH_SIMULATOR, MEMPROF.parent, sys.base_prefix]
_SWITCH = [sys.executable, "-I", TESTS / "support/as_nobody.py"]
AS_NOBODY = ["unshare", "--mount", *_SWITCH, *_NEEDED, "--"]

MIB = 1 << 20
CONTEXT = 300 * MIB
