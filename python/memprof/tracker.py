"""Tracks this process in the background: changes, peaks, alerts and out-of-memory bundles."""

from __future__ import annotations

import contextlib
import csv
import json
import logging
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from . import _devices, _watchdog
from ._engine import Engine
from ._meter import Reading
from ._program import MemprofError
from ._ticker import Ticker, checked
from .records import TrackingEvent

_Self = TypeVar("_Self", bound="MemoryTracker")
_ALERT_TYPES = ("warning", "critical", "error")
_MIN_INTERVAL_SECONDS = 0.01
_COLUMNS = """schema_version timestamp_ns event_type collector sampling_interval_ms pid host
    device_id allocator_allocated_bytes allocator_reserved_bytes allocator_active_bytes
    allocator_inactive_bytes allocator_change_bytes device_used_bytes device_free_bytes
    device_total_bytes context metadata"""
_log = logging.getLogger("memprof")


class MemoryTracker:
    def __init__(
        self,
        device: object = None,
        sampling_interval: float = 0.1,
        max_events: int = 10_000,
        enable_alerts: bool = True,
        enable_oom_flight_recorder: bool = False,
        oom_dump_dir: str | os.PathLike[str] = "oom_dumps",
        oom_buffer_size: int | None = None,
        oom_max_dumps: int = 5,
        oom_max_total_mb: int = 256,
    ) -> None:
        self._requested_device = _devices.parse(device)
        #: The device is None until tracking starts, unless one was given.
        self.device = self._requested_device
        self.sampling_interval = max(checked(sampling_interval), _MIN_INTERVAL_SECONDS)
        self.enable_alerts = enable_alerts
        self.oom_buffer_size = oom_buffer_size or max_events
        self.thresholds = {"memory_warning_percent": 80.0, "memory_critical_percent": 95.0}
        self.alert_callbacks: list[Callable[[TrackingEvent], object]] = []
        self.last_oom_dump_path: str | None = None
        self._dump_dir = Path(oom_dump_dir).absolute() if enable_oom_flight_recorder else None
        self._dump_limits = [
            "--oom-max-dumps",
            oom_max_dumps,
            "--oom-max-total-mb",
            oom_max_total_mb,
        ]
        self._records: deque[dict[str, Any]] = deque(maxlen=max_events)
        self._counts: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self._peak = 0
        self._start_time = self._last_tick_time = 0.0
        self._lock = threading.RLock()
        self._engine: Engine | None = None
        self._ticker: Ticker | None = None

    @property
    def is_tracking(self) -> bool:
        return self._engine is not None

    @property
    def events(self) -> list[TrackingEvent]:
        return [_event(record) for record in self._records.copy()]

    @property
    def stats(self) -> dict[str, Any]:
        return self.get_statistics()

    def start_tracking(self) -> None:
        if self._engine:
            return
        critical = self.thresholds["memory_critical_percent"]
        warning = min(self.thresholds["memory_warning_percent"], critical)
        flags: list[object] = ["--interval", self.sampling_interval]
        flags += ["--warning-threshold", warning, "--critical-threshold", critical]
        # Only probes can see the size of a failed allocation.
        flags += ["--level", "driver" if self._dump_dir else "counters"]
        if self._dump_dir:
            flags += ["--oom-flight-recorder", "--oom-dump-dir", self._dump_dir, *self._dump_limits]
            flags += ["--oom-buffer-size", self.oom_buffer_size]
        engine = Engine(*flags)
        self._start_time = self._start_time or time.time()
        self._last_tick_time = time.time()
        self._tick(engine)
        self._engine = engine
        self._ticker = Ticker(self.sampling_interval, lambda: self._tick(engine))

    def stop_tracking(self) -> None:
        engine, self._engine = self._engine, None
        if engine and self._ticker:
            self._ticker.stop()
            with contextlib.suppress(MemprofError):
                self._tick(engine, is_last=True)
            engine.close()

    def set_threshold(self, threshold_name: str, value: float) -> None:
        """The leak and fragmentation thresholds are accepted, and have no effect."""
        names = [*self.thresholds, "memory_leak_threshold", "fragmentation_threshold"]
        if threshold_name not in names:
            raise ValueError(f"{threshold_name!r} is none of {', '.join(names)}")
        self.thresholds[threshold_name] = value
        if self.is_tracking:
            self.stop_tracking()
            self.start_tracking()

    def add_alert_callback(self, callback: Callable[[TrackingEvent], object]) -> None:
        self.alert_callbacks.append(callback)

    def remove_alert_callback(self, callback: Callable[[TrackingEvent], object]) -> None:
        with contextlib.suppress(ValueError):
            self.alert_callbacks.remove(callback)

    def handle_exception(
        self, exc: BaseException, context: str | None = None, metadata: dict[str, Any] | None = None
    ) -> str | None:
        """If `exc` is an OOM, writes a bundle and returns its directory."""
        text = f"{type(exc).__name__} {exc}".lower().replace(" ", "")
        is_oom = (
            isinstance(exc, MemoryError) or "outofmemory" in text or "resourceexhausted" in text
        )
        if not (is_oom and self._dump_dir):
            return None
        was_tracking = self.is_tracking
        try:
            self.start_tracking()
            assert self._engine
            bundle = self._engine.request("failure", **self._device(self._engine))
        except MemprofError as error:
            _log.warning("no bundle was written: %s", error)
            return None
        finally:
            if not was_tracking:
                self.stop_tracking()
        if bundle:
            self.last_oom_dump_path = bundle
            _annotate(Path(bundle, "metadata.json"), exc, context, metadata)
        return str(bundle) if bundle else None

    @contextlib.contextmanager
    def capture_oom(
        self, context: str = "runtime", metadata: dict[str, Any] | None = None
    ) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.handle_exception(error, context, metadata)
            raise

    def get_events(
        self, event_type: str | None = None, last_n: int | None = None, since: float | None = None
    ) -> list[TrackingEvent]:
        events = [it for it in self.events if event_type in (None, it.event_type)]
        return [it for it in events if it.timestamp >= (since or 0)][-(last_n or 0) :]

    def get_alerts(self, last_n: int | None = None) -> list[TrackingEvent]:
        return [it for it in self.events if it.event_type in _ALERT_TYPES][-(last_n or 0) :]

    def get_memory_timeline(self, interval: float = 1.0) -> dict[str, list[float]]:
        """Returns the last event of each interval that has one."""
        checked(interval)
        events = {event.timestamp // interval: event for event in self.events}.values()
        return {
            "timestamps": [event.timestamp for event in events],
            "allocated": [event.memory_allocated for event in events],
            "reserved": [event.memory_reserved for event in events],
        }

    def get_statistics(self) -> dict[str, Any]:
        if self._engine:
            self._tick(self._engine)
        events, counts, sizes = self.events, self._counts, self._bytes
        last = events[-1] if events else TrackingEvent(0, "", 0, 0, 0, 0)
        seconds = self._last_tick_time - self._start_time

        def ratio(part: float, whole: float | None) -> float:
            return part / whole if whole else 0.0

        return {
            "peak_memory": self._peak,
            "total_allocations": counts["allocation"],
            "total_deallocations": counts["deallocation"],
            "total_allocation_bytes": sizes["allocation"],
            "total_deallocation_bytes": sizes["deallocation"],
            "alert_count": sum(counts[kind] for kind in _ALERT_TYPES),
            "tracking_start_time": self._start_time or None,
            "last_memory_check": self._last_tick_time,
            "total_events": len(events),
            "events_last_hour": sum(it.timestamp > time.time() - 3600 for it in events),
            "backend": last.backend,
            "oom_flight_recorder_enabled": self._dump_dir is not None,
            "last_oom_dump_path": self.last_oom_dump_path,
            "current_memory_allocated": last.memory_allocated,
            "current_memory_reserved": last.memory_reserved,
            "memory_utilization_percent": 100 * ratio(last.memory_allocated, last.device_total),
            "average_allocation_size": ratio(sizes["allocation"], counts["allocation"]),
            "average_deallocation_size": ratio(sizes["deallocation"], counts["deallocation"]),
            "tracking_duration_seconds": seconds,
            "allocations_per_second": ratio(counts["allocation"], seconds),
            "bytes_allocated_per_second": ratio(sizes["allocation"], seconds),
        }

    def export_events(self, filename: str | os.PathLike[str], format: str = "csv") -> None:
        if format not in ("csv", "json"):
            raise ValueError(f"{format!r} is not a format. Give 'csv' or 'json'")
        records = list(self._records.copy())
        with open(filename, "w", newline="", encoding="utf-8") as file:
            if format == "json":
                json.dump(records, file, indent=2)
            else:
                writer = csv.DictWriter(file, _COLUMNS.split())
                writer.writeheader()
                writer.writerows(records)

    def clear_events(self) -> None:
        with self._lock:
            for collection in (self._records, self._counts, self._bytes):
                collection.clear()
            self._peak = 0

    def __enter__(self: _Self) -> _Self:
        self.start_tracking()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_tracking()

    def _device(self, engine: Engine) -> dict[str, int | None]:
        reading = Reading(0, engine.request("read"))
        self.device = reading.device(self._requested_device)
        self._requested_device = reading.select_device(self._requested_device)
        number = _devices.number(self.device)
        return {"gpu": None if number < 0 else number}

    def _tick(self, engine: Engine, is_last: bool = False) -> None:
        with self._lock:
            records = engine.request("tick", is_last=is_last, **self._device(engine))
            records = [
                it for it in records if self.enable_alerts or it["event_type"] not in _ALERT_TYPES
            ]
            self._last_tick_time = time.time()
            self._records += records
            events = list(map(_event, records))
            for event in events:
                self._counts[event.event_type] += 1
                self._bytes[event.event_type] += abs(event.memory_change)
                self._peak = max(self._peak, event.memory_allocated)
        for event in events:
            for callback in list(self.alert_callbacks) if event.event_type in _ALERT_TYPES else []:
                try:
                    callback(event)
                except Exception:
                    _log.exception("an alert callback failed")


class CPUMemoryTracker(MemoryTracker):
    def __init__(
        self, sampling_interval: float = 0.5, max_events: int = 10_000, enable_alerts: bool = True
    ) -> None:
        super().__init__(_devices.HOST, sampling_interval, max_events, enable_alerts)


class MemoryWatchdog:
    """Collects garbage and empties PyTorch's cache at each of the tracker's alerts."""

    def __init__(
        self,
        tracker: MemoryTracker,
        auto_cleanup: bool = True,
        cleanup_threshold: float = 0.9,
        aggressive_cleanup_threshold: float = 0.95,
    ) -> None:
        self.auto_cleanup = auto_cleanup
        self.cleanup_threshold = cleanup_threshold
        self.aggressive_cleanup_threshold = aggressive_cleanup_threshold
        self.cleanup_count = 0
        self.last_cleanup_time = 0.0
        tracker.add_alert_callback(self._on_alert)

    def force_cleanup(self, aggressive: bool = False) -> None:
        _watchdog.clean()
        self.cleanup_count += 1
        self.last_cleanup_time = time.time()

    def get_cleanup_stats(self) -> dict[str, Any]:
        return {
            "cleanup_count": self.cleanup_count,
            "last_cleanup_time": self.last_cleanup_time,
            "auto_cleanup_enabled": self.auto_cleanup,
            "cleanup_threshold": self.cleanup_threshold,
            "aggressive_cleanup_threshold": self.aggressive_cleanup_threshold,
        }

    def _on_alert(self, event: TrackingEvent) -> None:
        is_full = (event.device_used or 0) >= self.cleanup_threshold * (event.device_total or 0)
        if self.auto_cleanup and (is_full or event.event_type != "warning"):
            self.force_cleanup()


def _event(record: dict[str, Any]) -> TrackingEvent:
    return TrackingEvent(
        timestamp=record["timestamp_ns"] / 1e9,
        event_type=record["event_type"],
        memory_allocated=record["allocator_allocated_bytes"],
        memory_reserved=record["allocator_reserved_bytes"],
        memory_change=record["allocator_change_bytes"],
        device_id=record["device_id"],
        context=record["context"],
        metadata=record["metadata"],
        active_memory=record["allocator_active_bytes"],
        inactive_memory=record["allocator_inactive_bytes"],
        device_used=record["device_used_bytes"],
        device_free=record["device_free_bytes"],
        device_total=record["device_total_bytes"],
        backend="cpu" if record["device_id"] < 0 else "cuda",
    )


def _annotate(path: Path, error: BaseException, context: str | None, custom: object) -> None:
    """Adds the exception and the caller's context to a bundle's metadata."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        details = {
            "exception_type": type(error).__name__,
            "exception_module": type(error).__module__,
            "exception_message": str(error),
            "context": context,
            "custom_metadata": custom or {},
        }
        path.write_text(json.dumps(json.loads(path.read_text()) | details, indent=2, default=str))
