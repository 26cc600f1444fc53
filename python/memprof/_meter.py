"""Readings of this process, and the peaks between them."""

from __future__ import annotations

import os
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any

from . import _devices
from ._engine import Engine

_SAMPLING_SECONDS = 0.02
_shared: weakref.WeakValueDictionary[tuple[int, bool], Meter] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Reading:
    time: float
    answer: dict[str, Any]

    def device(self, wanted: str | None) -> str:
        name = _devices.choose(wanted, self.answer["devices"], self.answer["has_gpus"])
        known = [*self.answer.get("node_names", [name]), _devices.HOST]
        if name not in known and name not in self.answer["devices"]:
            raise ValueError(f"there is no {name} here. The devices are {', '.join(known)}")
        return name

    def settle(self, wanted: str | None) -> str | None:
        """A choice that was left open ends with the first GPU that the process uses."""
        name = self.device(wanted)
        return name if name != _devices.HOST and name in self.answer["devices"] else wanted

    def figure(self, device: str) -> str:
        """Where the allocated bytes are unknown, the used ones stand in."""
        row = self.answer["devices"].get(device)
        is_seen = device == _devices.HOST and self.answer["sees_host_tensors"]
        return "allocated" if is_seen or not row or row["allocated"] is not None else "used"

    def get(self, device: str, key: str) -> int:
        return int(self.answer["devices"].get(device, {}).get(key) or 0)


class Window:
    """From one reading to a later one."""

    def __init__(self, first: Reading) -> None:
        self.first = self.last = first
        self._highest: dict[tuple[str, str], int] = {}

    def extend(self, reading: Reading) -> None:
        self.last = reading
        for device in reading.answer["devices"]:
            for figure in ["allocated", "reserved", "used"]:
                now = max(reading.get(device, figure), reading.get(device, f"peak_{figure}"))
                self._highest[device, figure] = max(now, self.peak(device, figure))

    def peak(self, device: str, figure: str) -> int:
        return max(self._highest.get((device, figure), 0), self.first.get(device, figure))

    def change(self, device: str, key: str) -> int:
        return self.last.get(device, key) - self.first.get(device, key)


class Meter:
    """All profilers of a process share one, so that nesting them costs nothing more."""

    def __init__(self, with_probes: bool) -> None:
        level = "tensor" if with_probes else "counters"
        self.engine = Engine("--level", level, "--interval", _SAMPLING_SECONDS)
        self._windows: weakref.WeakSet[Window] = weakref.WeakSet()
        self._lock = threading.RLock()

    @staticmethod
    def shared(with_probes: bool) -> Meter:
        key = (os.getpid(), with_probes)
        meter = _shared.get(key) or _shared.setdefault(key, Meter(with_probes))
        return meter

    def read(self) -> Reading:
        with self._lock:
            answer = self.engine.ask("read")
            reading = Reading(time.time(), answer)
            for window in self._windows:
                window.extend(reading)
            return reading

    def open(self) -> Window:
        with self._lock:
            window = Window(self.read())
            self._windows.add(window)
            return window

    def close(self, window: Window) -> None:
        with self._lock:
            self.read()
            self._windows.discard(window)
