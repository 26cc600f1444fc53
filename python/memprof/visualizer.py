"""Plots and exports of a profiler's results."""

from __future__ import annotations

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Optional

from . import _profile
from .figure import Figure, PathLike, default_style
from .profiler import GPUMemoryProfiler
from .records import MemorySnapshot, ProfileResult

_Results = Optional[Sequence[ProfileResult]]
_Snapshots = Optional[Sequence[MemorySnapshot]]
_COLUMNS = {
    "results": [
        *("function_name", "execution_time", "memory_allocated", "memory_freed", "peak_memory"),
        *("memory_diff", "tensors_created", "tensors_deleted"),
    ],
    "snapshots": [
        *("timestamp", "operation", "allocated_memory", "reserved_memory", "active_memory"),
        *("inactive_memory", "device_id"),
    ],
}


class MemoryVisualizer:
    def __init__(self, profiler: GPUMemoryProfiler | None = None) -> None:
        self.profiler = profiler
        self.style_config = default_style()

    def plot_memory_timeline(
        self,
        results: _Results = None,
        snapshots: _Snapshots = None,
        save_path: PathLike | None = None,
        interactive: bool = True,
    ) -> Figure:
        profile = self._profile(results, snapshots)
        return Figure(profile, "timeline", self.style_config, interactive, save_path)

    def plot_function_comparison(
        self,
        results: _Results = None,
        metric: str = "memory_allocated",
        save_path: PathLike | None = None,
        interactive: bool = True,
    ) -> Figure:
        profile = self._profile(results, [])
        return Figure(profile, "comparison", self.style_config, interactive, save_path, metric)

    def plot_memory_heatmap(
        self, results: _Results = None, save_path: PathLike | None = None
    ) -> Figure:
        return Figure(self._profile(results, []), "heatmap", self.style_config, False, save_path)

    def create_dashboard(
        self,
        results: _Results = None,
        snapshots: _Snapshots = None,
        save_path: PathLike | None = None,
    ) -> Figure:
        profile = self._profile(results, snapshots)
        return Figure(profile, "dashboard", self.style_config, True, save_path)

    def export_data(
        self,
        results: _Results = None,
        snapshots: _Snapshots = None,
        format: str = "csv",
        save_path: PathLike = "memory_profile_data",
    ) -> str:
        """Appends a timestamp to `save_path`, and returns the first file that it wrote."""
        if format not in ("csv", "json"):
            raise ValueError(f"{format!r} is not a format. Give 'csv' or 'json'")
        profile = self._profile(results, snapshots)
        stamp = profile["metadata"]["export_time"]
        Path(save_path).parent.mkdir(parents=True, exist_ok=True)
        if format == "json":
            Path(f"{save_path}_{stamp}.json").write_text(json.dumps(profile, indent=2))
            return f"{save_path}_{stamp}.json"
        parts = [part for part in _COLUMNS if profile[part]] or ["results"]
        for part in parts:
            write_csv(f"{save_path}_{part}_{stamp}.csv", _COLUMNS[part], profile[part])
        return f"{save_path}_{parts[0]}_{stamp}.csv"

    def show(self, fig: Figure) -> None:
        fig.show()

    def _profile(self, results: _Results, snapshots: _Snapshots) -> dict[str, Any]:
        if self.profiler:
            results = self.profiler.results if results is None else results
            snapshots = self.profiler.snapshots if snapshots is None else snapshots
        return _profile.contents(list(results or []), list(snapshots or []))


def write_csv(path: PathLike, columns: list[str], rows: list[dict[str, Any]]) -> None:
    def cell(row: dict[str, Any], column: str) -> object:
        value = row["peak_memory_usage" if column == "peak_memory" else column]
        # A spreadsheet would run such a cell as a formula.
        is_formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r"))
        return f"'{value}" if is_formula else value

    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *([cell(row, it) for it in columns] for row in rows)])
