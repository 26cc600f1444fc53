"""Writes results and snapshots to a file, for `memprof plot` and `memprof analyze` to read."""

from __future__ import annotations

import contextlib
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .records import MemorySnapshot, ProfileResult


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
def temporary(profile: dict[str, Any]) -> Iterator[Path]:
    if not profile.get("results") and not profile.get("snapshots"):
        raise ValueError("there is no data. Profile a function, or start monitoring, first")
    with tempfile.TemporaryDirectory(prefix="memprof-") as directory:
        path = Path(directory, "profile.json")
        path.write_text(json.dumps(profile))
        yield path
