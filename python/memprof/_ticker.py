"""Calls a function at intervals, on a thread."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable

from ._program import MemprofError


class Ticker:
    def __init__(self, interval: float, tick: Callable[[], object]) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=[checked(interval), tick], name="memprof", daemon=True
        )
        self._thread.start()

    def _run(self, interval: float, tick: Callable[[], object]) -> None:
        try:
            while not self._stopped.wait(interval):
                tick()
        except MemprofError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)

    def stop(self) -> None:
        self._stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()


def checked(interval: float) -> float:
    if not 0 < interval < 1e9:
        raise ValueError(f"the interval is {interval}. Give a positive number of seconds")
    return interval
