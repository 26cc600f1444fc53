"""The profiler with tfmemprof's API. Sizes are in MiB."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import memprof
from memprof.context_profiler import wrap
from memprof.records import MIB

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass
class MemorySnapshot:
    timestamp: float
    name: str
    #: With no GPU, this is the host's memory.
    gpu_memory_mb: float
    cpu_memory_mb: float = 0.0
    gpu_memory_reserved_mb: float = 0.0
    #: memprof does not count live tensors, so this is None.
    num_tensors: int | None = None


@dataclass
class ProfileResult:
    start_time: float
    end_time: float
    peak_memory_mb: float
    average_memory_mb: float
    min_memory_mb: float
    total_allocations: int
    total_deallocations: int
    snapshots: list[MemorySnapshot] = field(default_factory=list)
    function_profiles: dict[str, dict[str, float]] = field(default_factory=dict)
    #: "exact" or "sampled".
    peaks: str = "sampled"

    @property
    def duration(self) -> float:
        return self.end_time - self.start_time

    @property
    def memory_growth_rate(self) -> float:
        """The growth rate is in MiB per second."""
        if not self.snapshots or self.duration <= 0:
            return 0.0
        return (self.snapshots[-1].gpu_memory_mb - self.snapshots[0].gpu_memory_mb) / self.duration


class TFMemoryProfiler:
    def __init__(self, device: object = None, enable_tensor_tracking: bool = True) -> None:
        self._profiler = memprof.GPUMemoryProfiler(device, track_tensors=enable_tensor_tracking)

    def profile_function(self, func: _Function) -> _Function:
        """Decorates `func` to profile each call."""
        return wrap(func, None, self.profile_context)

    def profile_context(self, name: str = "context") -> contextlib.AbstractContextManager[None]:
        return self._profiler.profile_context(name)

    def capture_snapshot(self, name: str = "snapshot") -> MemorySnapshot:
        return _in_mebibytes(self._profiler.take_snapshot(name))

    def start_continuous_profiling(self, interval: float = 1.0) -> None:
        self._profiler.start_monitoring(interval)

    def stop_continuous_profiling(self) -> None:
        self._profiler.stop_monitoring()

    def get_results(self) -> ProfileResult:
        summary, calls = self._profiler.get_summary(), self._profiler.results
        edges = [
            it for call in calls for it in (call.memory_before, call.memory_peak, call.memory_after)
        ]
        snapshots = sorted(
            map(_in_mebibytes, edges + self._profiler.snapshots), key=lambda it: it.timestamp
        )
        times = [snapshot.timestamp for snapshot in snapshots] or [time.time()]
        levels = [snapshot.gpu_memory_mb for snapshot in snapshots]
        return ProfileResult(
            start_time=times[0],
            end_time=times[-1],
            peak_memory_mb=summary["peak_memory_mb"],
            average_memory_mb=summary["average_memory_mb"],
            min_memory_mb=min(levels, default=summary["average_memory_mb"]),
            total_allocations=sum(call.tensors_created for call in calls),
            total_deallocations=sum(call.tensors_deleted for call in calls),
            snapshots=snapshots,
            function_profiles={
                name: {
                    "calls": function["call_count"],
                    "total_duration": function["total_time"],
                    "total_memory_used": function["total_memory_allocated"] / MIB,
                    "peak_memory": function["peak_memory"] / MIB,
                }
                for name, function in summary["function_summaries"].items()
            },
            peaks=summary["peaks"],
        )

    def reset(self) -> None:
        self._profiler.clear_results()

    def __enter__(self) -> TFMemoryProfiler:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_continuous_profiling()


def _in_mebibytes(snapshot: memprof.MemorySnapshot) -> MemorySnapshot:
    return MemorySnapshot(
        timestamp=snapshot.timestamp,
        name=snapshot.operation or "",
        gpu_memory_mb=snapshot.allocated_memory / MIB,
        cpu_memory_mb=snapshot.cpu_memory / MIB,
        gpu_memory_reserved_mb=snapshot.reserved_memory / MIB,
    )
