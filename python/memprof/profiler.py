"""Profiles functions and blocks of code in this process."""

from __future__ import annotations

import contextlib
import os
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any, TypeVar

from . import _devices
from ._meter import Meter, Reading, Window
from ._program import MemprofError
from ._regions import region
from ._ticker import Ticker, checked
from .records import MIB, MemorySnapshot, ProfileResult

_Self = TypeVar("_Self", bound="GPUMemoryProfiler")


class GPUMemoryProfiler:
    """With `track_tensors`, every allocation of PyTorch is seen and peaks are exact. TensorFlow's
    need root. The hooks stay on for as long as a profiler exists.
    """

    def __init__(
        self,
        device: object = None,
        track_tensors: bool = True,
        track_cpu_memory: bool = True,
        collect_stack_traces: bool = False,
    ) -> None:
        self._requested_device = _devices.parse(device)
        self.track_tensors = track_tensors
        self.track_cpu_memory = track_cpu_memory
        self.collect_stack_traces = collect_stack_traces
        self.results: list[ProfileResult] = []
        self.snapshots: list[MemorySnapshot] = []
        self._ticker: Ticker | None = None
        self._attach()

    @property
    def device(self) -> str:
        self._requested_device = self._since_baseline.last.select_device(self._requested_device)
        return self._since_baseline.last.device(self._requested_device)

    def profile_function(
        self, func: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> ProfileResult:
        """Calls `func`, and drops its value once the memory has been read."""
        measured: list[ProfileResult] = []
        with self._measure(getattr(func, "__name__", repr(func)), measured):
            _value = func(*args, **kwargs)
        if not measured:
            raise MemprofError("the function ran, but memprof had stopped")
        return measured[0]

    def profile_context(self, name: str = "context") -> contextlib.AbstractContextManager[None]:
        return self._measure(name, [])

    def take_snapshot(self, operation: str = "snapshot") -> MemorySnapshot:
        reading = self._meter_of_this_process().read()
        snapshot = self._snapshot(reading, reading, operation)
        self.snapshots.append(snapshot)
        return snapshot

    def start_monitoring(self, interval: float = 0.1) -> None:
        if self._ticker is None:
            checked(interval)
            self.take_snapshot("monitor")
            self._ticker = Ticker(interval, lambda: self.take_snapshot("monitor"))

    def stop_monitoring(self) -> None:
        ticker, self._ticker = self._ticker, None
        if ticker:
            ticker.stop()
            with _warn_if_engine_stopped():
                self.take_snapshot("monitor")

    def clear_results(self) -> None:
        self.results.clear()
        self.snapshots.clear()
        self._since_baseline = self._meter_of_this_process().open()

    def get_summary(self) -> dict[str, Any]:
        with _warn_if_engine_stopped():
            self._meter_of_this_process().read()
        overall, device, results = self._since_baseline, self.device, list(self.results)
        metric = overall.last.metric(device)
        edges = [it for result in results for it in (result.memory_before, result.memory_after)]
        current = overall.last.get(device, metric)
        levels = [snapshot.allocated_memory for snapshot in self.snapshots + edges] or [current]
        peaks = [result.peak_memory_usage() for result in results]
        peak = max(
            peaks + levels if results and not self.snapshots else [overall.peak(device, metric)]
        )
        functions = _by_function(results)
        return {
            "device": device,
            "total_functions_profiled": len(functions),
            "total_function_calls": len(results),
            "total_execution_time": sum(result.execution_time for result in results),
            "total_memory_allocated": sum(result.memory_allocated for result in results),
            "total_memory_freed": sum(result.memory_freed for result in results),
            "net_memory_change": sum(result.memory_diff() for result in results),
            "peak_memory_usage": peak,
            "current_memory_usage": current,
            "baseline_memory_usage": overall.first.get(device, metric),
            "memory_change_from_baseline": overall.change(device, metric),
            "function_summaries": functions,
            "monitoring_active": self._ticker is not None,
            "snapshots_collected": len(self.snapshots),
            "results": [result.to_dict() for result in results],
            "peak_memory_mb": peak / MIB,
            "average_memory_mb": fmean(levels) / MIB,
            "measure": metric,
            "peaks": "exact" if self._is_exact(overall) else "sampled",
        } | ({} if results else {"message": "No function or context has been profiled"})

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_monitoring()

    def _attach(self) -> None:
        self._meter = Meter.shared(self.track_tensors)
        self._since_baseline = self._meter.open()
        self._requested_device = self._since_baseline.last.select_device(self._requested_device)

    def _meter_of_this_process(self) -> Meter:
        if self._meter.engine.pid != os.getpid():
            self._ticker = None
            self._attach()
        return self._meter

    @contextlib.contextmanager
    def _measure(self, name: str, measured: list[ProfileResult]) -> Iterator[None]:
        window = None
        with _warn_if_engine_stopped():
            window = self._meter_of_this_process().open()
        start = time.perf_counter()
        try:
            with region(name):
                yield
        finally:
            seconds = time.perf_counter() - start
            with _warn_if_engine_stopped():
                if window and self._meter.engine.pid == os.getpid():
                    self._meter.close(window)
                    measured.append(self._result(str(name), seconds, window))
                    self.results += measured

    def _result(self, name: str, seconds: float, window: Window) -> ProfileResult:
        device = self.device
        metric = window.last.metric(device)
        change = window.change(device, metric)
        peak = self._snapshot(window.last, window.last, f"peak_{name}")
        peak.timestamp = (window.first.time + window.last.time) / 2
        peak.allocated_memory = peak.active_memory = window.peak(device, metric)
        peak.reserved_memory = max(window.peak(device, "reserved"), peak.allocated_memory)
        peak.inactive_memory = peak.reserved_memory - peak.allocated_memory
        return ProfileResult(
            function_name=name,
            execution_time=seconds,
            memory_before=self._snapshot(window.first, window.last, f"before_{name}"),
            memory_after=self._snapshot(window.last, window.last, f"after_{name}"),
            memory_peak=peak,
            memory_allocated=max(change, 0),
            memory_freed=max(-change, 0),
            tensors_created=window.change(device, "allocations") if self.track_tensors else 0,
            tensors_deleted=window.change(device, "frees") if self.track_tensors else 0,
            peak_is_exact=self._is_exact(window),
        )

    def _is_exact(self, window: Window) -> bool:
        is_allocated = window.last.metric(self.device) == "allocated"
        return is_allocated and bool(window.last.get(self.device, "is_exact"))

    def _snapshot(self, reading: Reading, latest: Reading, operation: str) -> MemorySnapshot:
        device = self.device
        metric = latest.metric(device)
        allocated = reading.get(device, metric)
        reserved = max(reading.get(device, "reserved"), allocated)
        return MemorySnapshot(
            timestamp=reading.time,
            allocated_memory=allocated,
            reserved_memory=reserved,
            max_memory_allocated=self._since_baseline.peak(device, metric),
            max_memory_reserved=max(self._since_baseline.peak(device, "reserved"), reserved),
            active_memory=allocated,
            inactive_memory=reserved - allocated,
            cpu_memory=reading.get(_devices.HOST, "used") if self.track_cpu_memory else 0,
            device_id=_devices.number(device),
            operation=operation,
            stack_trace="".join(traceback.format_stack()) if self.collect_stack_traces else None,
        )


class CPUMemoryProfiler(GPUMemoryProfiler):
    """Profiles the process's resident memory (RSS)."""

    def __init__(self) -> None:
        super().__init__(_devices.HOST, track_tensors=False)

    def get_summary(self) -> dict[str, Any]:
        summary = super().get_summary()
        return summary | {"mode": "cpu", "baseline_rss": summary["baseline_memory_usage"]}


def _by_function(results: list[ProfileResult]) -> dict[str, dict[str, float]]:
    groups: dict[str, list[ProfileResult]] = {}
    for result in results:
        groups.setdefault(result.function_name, []).append(result)
    return {
        name: {
            "call_count": len(calls),
            "total_time": sum(call.execution_time for call in calls),
            "avg_time": fmean(call.execution_time for call in calls),
            "total_memory_allocated": sum(call.memory_allocated for call in calls),
            "avg_memory_allocated": fmean(call.memory_allocated for call in calls),
            "peak_memory": max(call.peak_memory_usage() for call in calls),
        }
        for name, calls in groups.items()
    }


@contextlib.contextmanager
def _warn_if_engine_stopped() -> Iterator[None]:
    """Turns an engine error into a warning, so that the job goes on if memprof dies."""
    try:
        yield
    except MemprofError as error:
        warnings.warn(f"{error}. Nothing more is measured", RuntimeWarning, stacklevel=1)
