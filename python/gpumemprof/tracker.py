from memprof.tracker import *  # noqa: F403
