"""memprof under the names of gpu-memory-profiler.

PYTEST_DONT_REWRITE, as in `memprof`.
"""

from memprof import *  # noqa: F403
from memprof import __all__ as __all__
from memprof import __version__ as __version__
