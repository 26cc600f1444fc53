from memprof.visualizer import *  # noqa: F403
