"""memprof's Python API. A `memprof` child process does the measuring, from outside the job."""

from . import _watchdog
from ._program import MemprofError
from ._regions import region
from .analyzer import MemoryAnalyzer, MemoryPattern, PerformanceInsight
from .context_profiler import (
    get_global_profiler,
    profile_context,
    profile_function,
    set_global_profiler,
)
from .figure import Figure
from .profiler import CPUMemoryProfiler, GPUMemoryProfiler
from .records import MemorySnapshot, ProfileResult, TrackingEvent
from .tracker import CPUMemoryTracker, MemoryTracker, MemoryWatchdog
from .utils import convert_bytes, format_bytes, get_gpu_info, get_system_info
from .visualizer import MemoryVisualizer

__version__ = "0.1.0"
__all__ = [
    "CPUMemoryProfiler",
    "CPUMemoryTracker",
    "Figure",
    "GPUMemoryProfiler",
    "MemoryAnalyzer",
    "MemoryPattern",
    "MemorySnapshot",
    "MemoryTracker",
    "MemoryVisualizer",
    "MemoryWatchdog",
    "MemprofError",
    "PerformanceInsight",
    "ProfileResult",
    "TrackingEvent",
    "__version__",
    "convert_bytes",
    "format_bytes",
    "get_global_profiler",
    "get_gpu_info",
    "get_system_info",
    "profile_context",
    "profile_function",
    "region",
    "set_global_profiler",
]

_watchdog.listen()
