"""A profiler's results and snapshots, as the data of an export and as a recording."""

from __future__ import annotations

import contextlib
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import _program
from ._program import MemprofError
from .records import MIB, MemorySnapshot, ProfileResult

_CALL_SNAPSHOTS = ["memory_before", "memory_peak", "memory_after"]


def contents(
    results: Sequence[ProfileResult], snapshots: Sequence[MemorySnapshot]
) -> dict[str, Any]:
    return {
        "metadata": {
            "export_time": time.strftime("%Y%m%d_%H%M%S"),
            "num_results": len(results),
            "num_snapshots": len(snapshots),
        },
        "results": [result.to_dict() for result in results],
        "snapshots": [snapshot.to_dict() for snapshot in snapshots],
    }


@contextlib.contextmanager
def recording(profile: dict[str, Any]) -> Iterator[Path]:
    """Has the engine write a temporary recording, for `memprof plot` and `memprof analyze`."""
    results, snapshots = profile.get("results") or [], profile.get("snapshots") or []
    if not results and not snapshots:
        raise ValueError("there is no data. Profile a function, or start monitoring, first")
    of_calls = [result[key] for result in results for key in _CALL_SNAPSHOTS if key in result]
    try:
        samples, calls = list(map(_sample, [*snapshots, *of_calls])), list(map(_call, results))
    except (ArithmeticError, TypeError, ValueError) as error:
        raise MemprofError(f"a size or a time is not a number: {error}") from None
    with tempfile.TemporaryDirectory(prefix="memprof-") as directory:
        path = Path(directory, "profile.memprof")
        known = [sample for sample in samples if sample["allocated"] is not None]
        request = json.dumps({"samples": known, "calls": calls})
        _program.run("package", "record", path, input=request)
        yield path


def _sample(snapshot: dict[str, Any]) -> dict[str, int | None]:
    # tfmemprof's snapshots have MiB, and no device.
    is_tensorflows = "gpu_memory_mb" in snapshot
    allocated = snapshot["gpu_memory_mb"] * MIB if is_tensorflows else snapshot["allocated_memory"]
    reserved, device = snapshot.get("reserved_memory"), int(snapshot.get("device_id") or 0)
    return {
        "time": round(snapshot["timestamp"] * 1e6) * 1000,
        "gpu": None if device < 0 else device,
        "allocated": None if allocated is None else round(allocated),
        "reserved": None if reserved is None else round(reserved),
    }


def _call(result: dict[str, Any]) -> dict[str, object]:
    def size(key: str) -> int:
        return int(result.get(key) or 0)

    return {
        "name": str(result["function_name"]),
        "nanos": int(result["execution_time"] * 1e9),
        "allocated": size("memory_allocated"),
        "freed": size("memory_freed"),
        "peak": max(size("peak_memory"), size("peak_memory_usage")),
    }
