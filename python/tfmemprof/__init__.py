"""memprof under the names of gpu-memory-profiler's TensorFlow package.

PYTEST_DONT_REWRITE, as in `memprof`.
"""

from memprof import __version__, get_system_info

from .context_profiler import get_global_profiler, profile_context, profile_function
from .profiler import MemorySnapshot, ProfileResult, TFMemoryProfiler
from .visualizer import MemoryVisualizer

TensorFlowVisualizer = MemoryVisualizer

__all__ = [
    "MemorySnapshot",
    "MemoryVisualizer",
    "ProfileResult",
    "TFMemoryProfiler",
    "TensorFlowVisualizer",
    "__version__",
    "get_global_profiler",
    "get_system_info",
    "profile_context",
    "profile_function",
]
