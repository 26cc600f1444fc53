"""memprof's Python API. A `memprof` child process does the measuring, from outside the job.

PYTEST_DONT_REWRITE, or pytest would warn whenever this is imported before its plugin.
"""

from typing import Any

from . import _watchdog
from ._holders import Holder, holders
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
    "Holder",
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
    "holders",
    "profile_context",
    "profile_function",
    "region",
    "set_global_profiler",
]


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this at `%load_ext memprof`."""
    from ._magics import register

    register(shell)


_watchdog.listen()
