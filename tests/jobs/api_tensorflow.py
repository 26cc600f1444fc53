"""tfmemprof's Python API on real TensorFlow. It checks itself as it goes."""

import time
from types import SimpleNamespace

import tensorflow as tf
from kit import MIB, report

from tfmemprof import TFMemoryProfiler
from tfmemprof.visualizer import MemoryVisualizer

tf.ones(8)
profiler = TFMemoryProfiler(enable_tensor_tracking=True)


@profiler.profile_function
def take(mebibytes):
    return tf.ones(mebibytes * MIB, tf.uint8)


kept = take(100)
with profiler.profile_context("spike"):
    spike = tf.ones(200 * MIB, tf.uint8)
    time.sleep(0.5)
    del spike
results = profiler.get_results()
assert kept.shape == [100 * MIB] and results.duration > 0.5
assert abs(results.function_profiles["take"]["total_memory_used"] - 100) < 10, results
assert abs(results.peak_memory_mb - results.min_memory_mb - 300) < 20, results
assert results.min_memory_mb < results.average_memory_mb < results.peak_memory_mb

visualizer = MemoryVisualizer()
visualizer.plot_memory_timeline(results, save_path="timeline.png")
visualizer.plot_function_comparison(results.function_profiles, save_path="comparison.svg")
visualizer.plot_memory_heatmap(results, save_path="heatmap.png")
visualizer.show(visualizer.create_dashboard(results, save_path="dashboard.html"))
bare = [SimpleNamespace(timestamp=time, gpu_memory_mb=time * 10) for time in range(5)]
visualizer.plot_memory_timeline(SimpleNamespace(snapshots=bare), save_path="bare.svg")
exports = [visualizer.export_data(results, save_path="data", format=it) for it in ["csv", "json"]]
report(peak=results.peak_memory_mb, exports=exports)
