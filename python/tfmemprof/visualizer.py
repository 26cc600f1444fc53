"""Plots of any result that has `snapshots`, each with `timestamp` and `gpu_memory_mb`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from memprof.figure import Figure, PathLike, default_style
from memprof.records import MIB
from memprof.visualizer import write_csv


class MemoryVisualizer:
    def __init__(self, style: str = "default", figure_size: tuple[float, float] = (12, 8)) -> None:
        self.style_config = default_style() | {"figure_size": figure_size}

    def plot_memory_timeline(
        self, results: object, interactive: bool = False, save_path: PathLike | None = None
    ) -> Figure:
        return Figure(_profile(results), "timeline", self.style_config, interactive, save_path)

    def plot_function_comparison(
        self,
        function_profiles: object,
        save_path: PathLike | None = None,
        metric: str = "peak_memory",
        interactive: bool = False,
    ) -> Figure:
        """Takes a result, or its `function_profiles`."""
        profile = _profile(function_profiles)
        return Figure(profile, "comparison", self.style_config, interactive, save_path, metric)

    def plot_memory_heatmap(self, results: object, save_path: PathLike | None = None) -> Figure:
        return Figure(_profile(results), "heatmap", self.style_config, False, save_path)

    create_memory_heatmap = plot_memory_heatmap

    def create_dashboard(self, results: object, save_path: PathLike | None = None) -> Figure:
        return Figure(_profile(results), "dashboard", self.style_config, True, save_path)

    create_interactive_dashboard = create_dashboard

    def save_plots(self, results: object, output_dir: PathLike = "plots") -> None:
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        self.plot_memory_timeline(results, save_path=Path(output_dir, "timeline.png"))
        if _profile(results)["results"]:
            self.plot_function_comparison(results, Path(output_dir, "function_comparison.png"))
            self.plot_memory_heatmap(results, Path(output_dir, "heatmap.png"))

    def export_data(
        self,
        results: object,
        output_path: PathLike | None = None,
        format: str = "csv",
        save_path: PathLike = "memory_profile_data",
    ) -> str:
        """Writes to exactly that path, with the format's extension if it has none."""
        if format not in ("csv", "json"):
            raise ValueError(f"{format!r} is not a format. Give 'csv' or 'json'")
        path, profile = Path(output_path or save_path), _profile(results)
        path = path if path.suffix else path.with_suffix(f".{format}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if format == "json":
            names = ["peak_memory_mb", "average_memory_mb", "total_allocations"]
            totals = {name: getattr(results, name, None) for name in names}
            path.write_text(json.dumps(totals | profile, indent=2))
        else:
            columns = ["timestamp", "name", "gpu_memory_mb", "cpu_memory_mb", "num_tensors"]
            write_csv(path, columns, profile["snapshots"])
        return str(path)

    def show(self, fig: Figure) -> None:
        fig.show()


def _profile(results: object) -> dict[str, Any]:
    functions = (
        results if isinstance(results, Mapping) else getattr(results, "function_profiles", {})
    )
    return {
        "snapshots": [
            {
                "timestamp": float(snapshot.timestamp),
                "name": getattr(snapshot, "name", None),
                "gpu_memory_mb": float(snapshot.gpu_memory_mb),
                "cpu_memory_mb": getattr(snapshot, "cpu_memory_mb", None),
                "num_tensors": getattr(snapshot, "num_tensors", None),
            }
            for snapshot in getattr(results, "snapshots", [])
        ],
        "results": [
            {
                "function_name": name,
                "execution_time": function.get("total_duration", 0),
                "memory_allocated": round(max(function.get("total_memory_used", 0), 0) * MIB),
                "peak_memory": round(function.get("peak_memory", 0) * MIB),
            }
            for name, function in functions.items()
        ],
    }
