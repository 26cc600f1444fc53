"""Checks memprof on a real GPU, against PyTorch's own counters and NVML.

It needs only Python and PyTorch. Without root, the checks that need probes are not run.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
import zipfile
from pathlib import Path

import checks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(checks.ALL))
    names = parser.parse_args().names or list(checks.ALL)
    if unknown := set(names) - set(checks.ALL):
        parser.error(f"there is no check called {', '.join(unknown)}")
    if importlib.util.find_spec("torch") is None:
        sys.exit(f"{sys.executable} has no PyTorch. Run this with a Python that has.")

    outcomes = []
    with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(sys.path[0]) as archive:
        archive.extractall(directory, ["memprof", "jobs.py"])
        os.chmod(Path(directory, "memprof"), 0o755)
        harness = checks.Harness(Path(directory))
        print(harness.memprof("info"))
        for name in names:
            try:
                outcome, detail = "passed", checks.ALL[name](harness)
            except checks.NotRun as reason:
                outcome, detail = "not run", reason
            except Exception as error:
                outcome, detail = "FAILED", f"{type(error).__name__}: {error}"
            finally:
                harness.stop_all()
            outcomes.append(outcome)
            print(f"{name:22}{outcome:9}{detail}", flush=True)
    counts = [f"{outcomes.count(it)} {it.lower()}" for it in ["passed", "FAILED", "not run"]]
    print("\n" + ", ".join(counts))
    sys.exit("FAILED" in outcomes or "passed" not in outcomes)


main()
