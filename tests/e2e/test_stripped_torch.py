"""A PyTorch whose libraries have only their exported symbols."""

import subprocess

import pytest

from support import MIB, TORCH_DIR
from support.lab import new_lab, pick

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def stripped():
    """A directory of packages, in which all but the stripped files are links."""
    with new_lab() as lab:
        package = lab.dir / "site-packages/torch"
        (package / "lib").mkdir(parents=True)
        (package.parent / "nvidia").symlink_to(TORCH_DIR.parent / "nvidia")
        for path in [*TORCH_DIR.iterdir(), *(TORCH_DIR / "lib").iterdir()]:
            copy = package / path.relative_to(TORCH_DIR)
            if path.name.startswith(("libtorch_cpu", "libc10")):
                subprocess.run(["strip", "-o", copy, path], check=True)
            elif not copy.exists():
                copy.symlink_to(path)
        yield package.parent


def test_ranges_close_and_steps_are_found(lab, capture, stripped):
    source = f"""
        sys.path.insert(0, {str(stripped)!r})
        import models, torch
        from torch.profiler import record_function
        step, kept = models.mlp(), []
        for _ in range(3):
            with record_function("outer"):
                with record_function("inner"):
                    kept.append(torch_bytes(MIB))
                    # The autograd engine has RecordFunctions of its own.
                    torch.ones(1, requires_grad=True).exp().backward()
                    kept.append(torch_bytes(MIB))
                kept.append(torch_bytes(MIB))
            kept.append(torch_bytes(MIB))
            step()
        with open("/proc/self/maps") as maps:
            report(counters=torch_counters(), files=[it for it in maps if "libtorch_cpu" in it])
        """
    trace = lab.run(*lab.torch(source))

    assert all(str(stripped) in line for line in trace.result["files"])
    assert pick(trace.device(), trace.result["counters"]) == trace.result["counters"]
    ranges = {it["name"]: it for it in trace.process()["ranges"]}
    for name, each in [("inner", 2 * MIB), ("outer", 3 * MIB)]:
        (on_gpu,) = [it for it in ranges[name]["devices"] if it["device"] == "gpu:0"]
        assert (ranges[name]["calls"], on_gpu["allocated_bytes"]) == (3, 3 * each), name
    assert ranges["Optimizer.step#Adam.step"]["calls"] == 3
    (training,) = [it for it in trace.process()["training"] if it["device"] == "gpu:0"]
    assert len(training["steps"]) >= 3
