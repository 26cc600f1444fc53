from memprof.utils import *  # noqa: F403
