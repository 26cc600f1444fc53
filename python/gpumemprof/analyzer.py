from memprof.analyzer import *  # noqa: F403
