from memprof import CPUMemoryProfiler, CPUMemoryTracker

__all__ = ["CPUMemoryProfiler", "CPUMemoryTracker"]
