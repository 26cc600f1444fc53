from memprof.context_profiler import *  # noqa: F403
