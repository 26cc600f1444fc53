"""Every released name can still be imported from its module."""

import importlib

import pytest

MODULES = {
    "analyzer": "MemoryAnalyzer MemoryPattern PerformanceInsight",
    "context_profiler": """clear_results get_global_profiler get_profile_results get_summary
        profile_context profile_function set_global_profiler start_monitoring stop_monitoring""",
    "profiler": "CPUMemoryProfiler GPUMemoryProfiler MemorySnapshot ProfileResult",
    "tracker": "CPUMemoryTracker MemoryTracker MemoryWatchdog TrackingEvent",
    "utils": "convert_bytes format_bytes get_gpu_info get_system_info",
    "visualizer": "Figure MemoryVisualizer",
}
TOP_LEVEL = """CPUMemoryProfiler CPUMemoryTracker Figure GPUMemoryProfiler MemoryAnalyzer
    MemoryPattern MemorySnapshot MemoryTracker MemoryVisualizer MemoryWatchdog MemprofError
    PerformanceInsight ProfileResult TrackingEvent __version__ convert_bytes format_bytes
    get_global_profiler get_gpu_info get_system_info profile_context profile_function region
    set_global_profiler"""
RELEASED = {
    "memprof": TOP_LEVEL,
    "gpumemprof": TOP_LEVEL,
    "gpumemprof.cpu_profiler": "CPUMemoryProfiler CPUMemoryTracker",
    "tfmemprof": """MemorySnapshot MemoryVisualizer ProfileResult TFMemoryProfiler
        TensorFlowVisualizer __version__ get_global_profiler get_system_info profile_context
        profile_function""",
    **{f"memprof.{module}": names for module, names in MODULES.items()},
    **{f"gpumemprof.{module}": names for module, names in MODULES.items()},
}


@pytest.mark.parametrize("module", RELEASED)
def test_a_module_has_its_released_names(module: str) -> None:
    assert set(RELEASED[module].split()) - set(vars(importlib.import_module(module))) == set()
