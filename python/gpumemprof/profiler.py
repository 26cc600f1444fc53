from memprof.profiler import *  # noqa: F403
