"""gpu-memory-profiler's Python API on real PyTorch: `DEVICE`. It checks itself as it goes."""

import csv
import json
import os
import sys
import time
from pathlib import Path

from kit import MIB, report

import gpumemprof
import memprof
import tfmemprof
from gpumemprof.context_profiler import get_global_profiler, profile_function
from gpumemprof.tracker import MemoryTracker
from gpumemprof.visualizer import MemoryVisualizer

assert not {"torch", "tensorflow", "numpy"} & set(sys.modules)
assert memprof.__version__ == gpumemprof.__version__ == tfmemprof.__version__

import torch  # noqa: E402

device, kept = sys.argv[1], []
is_gpu = device != "cpu"


def take(mebibytes):
    return torch.ones(mebibytes * MIB, dtype=torch.uint8, device=device)


take(400)
profiler = gpumemprof.GPUMemoryProfiler(track_tensors=True)
with profiler.profile_context("outer"):
    take(200)
    with profiler.profile_context("inner"):
        take(100)
    kept.append(take(40))
inner, outer = profiler.results
floor = outer.memory_before.allocated_memory
assert inner.peak_memory_usage() - floor == 100 * MIB, inner
assert (outer.peak_memory_usage() - floor, outer.memory_diff()) == (200 * MIB, 40 * MIB), outer
assert inner.peak_is_exact
assert not is_gpu or torch.cuda.max_memory_allocated() == 400 * MIB, "PyTorch's peak is its own"

result = profiler.profile_function(take, 50)
assert result.function_name == "take" and result.memory_allocated == 50 * MIB, result
profiler.start_monitoring(0.02)
for _ in range(12):
    with profiler.profile_context("=leak"):
        kept.append(take(64))
    time.sleep(0.25)
profiler.stop_monitoring()
summary = profiler.get_summary()
assert summary["peaks"] == "exact"
assert summary["function_summaries"]["=leak"]["call_count"] == 12 == len(summary["results"]) - 3
assert summary["average_memory_mb"] < summary["peak_memory_mb"]
assert summary["peak_memory_usage"] - floor == (40 + 12 * 64) * MIB, summary["peak_memory_usage"]

analyzer = gpumemprof.MemoryAnalyzer(profiler)
(pattern,) = [it for it in analyzer.analyze_memory_patterns() if it.pattern_type == "memory_leak"]
assert "=leak" in pattern.affected_functions and "inner" not in pattern.affected_functions
assert any("=leak" in it.description for it in analyzer.generate_performance_insights())
advice = analyzer.generate_optimization_report()
assert advice["optimization_score"]["score"] <= 40 and advice["recommendations"], advice

visualizer = MemoryVisualizer(profiler)
visualizer.style_config.update(figure_size=(6, 4), dpi=50, color_palette="muted", font_size=8)
visualizer.plot_memory_timeline(interactive=False, save_path="timeline.png")
assert "<iframe" in visualizer.plot_memory_timeline(save_path="timeline.html")._repr_html_()
visualizer.plot_function_comparison(metric="peak_memory").savefig("comparison.svg")
assert visualizer.plot_memory_heatmap()._repr_png_().startswith(b"\x89PNG")
visualizer.show(visualizer.create_dashboard(save_path="dashboard.html"))
with open(visualizer.export_data(format="csv", save_path="data")) as table:
    assert [row["function_name"] for row in csv.DictReader(table)][2:4] == ["take", "'=leak"]
exported = visualizer.export_data(format="json", save_path="data")


@profile_function
def decorated():
    return take(40)


assert len(decorated()) == 40 * MIB
assert get_global_profiler().get_summary()["total_function_calls"] == 1
if (child := os.fork()) == 0:
    os._exit(int(profiler.profile_function(bytes, 8).function_name != "bytes"))
assert os.waitpid(child, 0)[1] == 0

kept.clear()
alerts = []
with MemoryTracker(sampling_interval=0.02, enable_oom_flight_recorder=True) as tracker:
    tracker.add_alert_callback(alerts.append)
    before = tracker.get_statistics()["current_memory_allocated"]
    kept.append(take(7000 if is_gpu else 300))
    assert tracker.get_statistics()["peak_memory"] - before > 290 * MIB
    try:
        with tracker.capture_oom("step", {"batch": 3}):
            take(2000) if is_gpu else bytearray(1 << 60)
    except (MemoryError, torch.OutOfMemoryError):
        bundle = json.loads(Path(tracker.last_oom_dump_path, "metadata.json").read_text())
assert bundle["custom_metadata"] == {"batch": 3} and len(os.listdir("oom_dumps")) == 1
assert not is_gpu or {"warning", "error"} <= {alert.event_type for alert in alerts}, alerts
assert [event.event_type for event in tracker.get_events()][:: len(tracker.events) - 1] == [
    "start",
    "stop",
]
tracker.export_events("events.csv")
assert Path("events.csv").read_text().startswith("schema_version,timestamp_ns,event_type,")
report(summary=summary, exported=exported, tracked=tracker.get_statistics()["peak_memory"])
