"""Readings of this process, and the peaks between them."""

from __future__ import annotations

import ctypes
import os
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any

from . import _devices
from ._engine import Engine, load_hooks

_SAMPLING_INTERVAL_SECONDS = 0.02
_shared: weakref.WeakValueDictionary[tuple[int, bool], Meter] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Reading:
    time: float
    response: dict[str, Any]

    def device(self, requested: str | None) -> str:
        name = _devices.choose(requested, self.response["devices"], self.response["has_gpus"])
        known = [*self.response.get("node_names", [name]), _devices.HOST]
        if name not in known and name not in self.response["devices"]:
            raise ValueError(f"there is no {name} here. The devices are {', '.join(known)}")
        return name

    def select_device(self, requested: str | None) -> str | None:
        """If no device was requested, selects the first GPU that the process uses."""
        name = self.device(requested)
        return name if name != _devices.HOST and name in self.response["devices"] else requested

    def metric(self, device: str) -> str:
        """Returns the metric to report: "allocated", or "used" where that is unknown."""
        row = self.response["devices"].get(device)
        sees_tensors = device == _devices.HOST and self.response["sees_host_tensors"]
        return "allocated" if sees_tensors or not row or row["allocated"] is not None else "used"

    def get(self, device: str, key: str) -> int:
        return int(self.response["devices"].get(device, {}).get(key) or 0)


class Window:
    """The interval between two readings, and its peaks."""

    def __init__(self, first: Reading) -> None:
        self.first = self.last = first
        self._peaks: dict[tuple[str, str], int] = {}

    def extend(self, reading: Reading) -> None:
        self.last = reading
        for device in reading.response["devices"]:
            for metric in ["allocated", "reserved", "used"]:
                now = max(reading.get(device, metric), reading.get(device, f"peak_{metric}"))
                self._peaks[device, metric] = max(now, self.peak(device, metric))

    def peak(self, device: str, metric: str) -> int:
        return max(self._peaks.get((device, metric), 0), self.first.get(device, metric))

    def change(self, device: str, key: str) -> int:
        return self.last.get(device, key) - self.first.get(device, key)


class Meter:
    """All profilers of a process share one meter, so nesting them adds no overhead."""

    def __init__(self, with_probes: bool) -> None:
        level = "tensor" if with_probes else "counters"
        self.engine = Engine("--level", level, "--interval", _SAMPLING_INTERVAL_SECONDS)
        self._windows: weakref.WeakSet[Window] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._hooks: ctypes.PyDLL | None = None

    @staticmethod
    def shared(with_probes: bool) -> Meter:
        key = (os.getpid(), with_probes)
        meter = _shared.get(key)
        if meter and not meter.engine.is_running:
            _shared.pop(key, None)
        return _shared.get(key) or _shared.setdefault(key, Meter(with_probes))

    def read(self) -> Reading:
        with self._lock:
            response = self.engine.request("read")
            if library := response.get("library"):
                self._hooks = load_hooks(**library)
                response = self.engine.request("read")
            reading = Reading(time.time(), response)
            for window in self._windows:
                window.extend(reading)
            return reading

    def end_step(self) -> None:
        """Hooks that are loaded after PyTorch cannot see an optimizer's steps by themselves."""
        if self._hooks:
            self._hooks.memprof_end_step()

    def open(self) -> Window:
        with self._lock:
            window = Window(self.read())
            self._windows.add(window)
            return window

    def close(self, window: Window) -> None:
        with self._lock:
            self.read()
            self._windows.discard(window)
