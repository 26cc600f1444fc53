"""What the trainers' callbacks share: one run's figures, its leak warnings and its post-mortem."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from . import _figures
from ._figures import Devices
from ._meter import Meter, Window
from ._ranks import Exchange

TRAIN, EVALUATE = "train", "evaluate"
_MIN_CHECK_INTERVAL_SECONDS = 1.0
# Checks for leaks take at most this small a share of the time, up to the longest interval.
_CHECK_BACKOFF = 200
_MAX_CHECK_INTERVAL_SECONDS = 60.0
_BUNDLES_PER_RANK = 5
# `warnings.warn` would end a job that runs with `-W error`.
_log = logging.getLogger("memprof")


class Monitor:
    """Measures one run of a trainer. No method raises: a failure is logged once.

    The engine keeps the peaks, so it is asked only when a phase changes or a log is due.
    """

    _newest: ClassVar[Monitor | None] = None

    def __init__(self, directory: str, is_on_gpu: bool, phase: str = TRAIN) -> None:
        self._pid = os.getpid()
        self._phase = phase
        self._unlogged: dict[str, Devices] = {}
        self._next_check = 0.0
        self._exchange: Exchange | None = None
        self._meter: Meter | None = None
        self._window: Window | None = None
        if not is_on_gpu:
            _log.warning("memprof: the trainer is not on a GPU, so no memory is logged")
            return
        with self._guarding_exchange():
            self._exchange = Exchange.of_this_job()
        with self._guarding_engine():
            self._meter = Meter.shared(with_probes=True)
            self._window = self._meter.open()
            max_bundles = _BUNDLES_PER_RANK * self._world_size
            path = os.path.abspath(directory)
            if error := self._meter.engine.request(
                "watch", directory=path, max_bundles=max_bundles
            ):
                _log.warning("memprof: an OOM will leave no post-mortem: %s", error)
            # Not every trainer has a hook for an exception. This runs before the engine is closed.
            atexit.register(self.close)
            # Otherwise a run that was interrupted would keep the engine until the process ends.
            if Monitor._newest:
                atexit.unregister(Monitor._newest.close)
            Monitor._newest = self

    def enter(self, phase: str) -> None:
        """Counts what follows under `phase`."""
        if phase != self._phase:
            self._read()
            self._phase = phase

    def take(self, phase: str, step: int) -> dict[str, float]:
        """Returns the metrics of `phase` since they were last taken. Every rank should call it."""
        if phase == self._phase:
            self._read()
        devices = self._unlogged.pop(phase, {})
        ranks = {0: devices}
        with self._guarding_exchange():
            if self._exchange:
                ranks = self._exchange.gather(phase, step, devices)
        return _figures.metrics(ranks, self._world_size)

    def discard(self, phase: str) -> None:
        if phase == self._phase:
            self._read()
        self._unlogged.pop(phase, None)

    def end_step(self) -> None:
        """Counts a step, and warns of a new leak or OOM while the step's own tensors are gone."""
        with self._guarding_engine():
            if self._meter:
                self._meter.end_step()
        start = time.monotonic()
        if start >= self._next_check:
            self._check(is_last=False)
            backoff = min((time.monotonic() - start) * _CHECK_BACKOFF, _MAX_CHECK_INTERVAL_SECONDS)
            self._next_check = time.monotonic() + max(backoff, _MIN_CHECK_INTERVAL_SECONDS)

    def close(self, has_failed: bool = True) -> None:
        """Shows the whole post-mortem only if the job may have died of its OOM."""
        atexit.unregister(self.close)
        self._check(is_last=True, shows_post_mortem=has_failed)
        self._meter = self._window = None

    @property
    def _world_size(self) -> int:
        return self._exchange.world_size if self._exchange else 1

    def _read(self) -> None:
        with self._guarding_engine():
            if self._meter and self._window and self._pid == os.getpid():
                ended, self._window = self._window, self._meter.open()
                earlier = self._unlogged.get(self._phase, {})
                self._unlogged[self._phase] = _figures.merge(earlier, _figures.of_window(ended))

    def _check(self, is_last: bool, shows_post_mortem: bool = False) -> None:
        with self._guarding_engine():
            if not self._meter or self._pid != os.getpid():
                return
            news = self._meter.engine.request("check", is_last=is_last)
            where = f" on rank {self._exchange.rank}" if self._exchange else ""
            if news["leaks"]:
                _log.warning("memprof: memory is leaking%s.\n%s", where, news["leaks"])
            if news["bundle"]:
                text = _post_mortem(Path(news["bundle"])) if shows_post_mortem else ""
                message = "memprof: an allocation failed%s. The post-mortem is in %s%s"
                _log.warning(message, where, news["bundle"], text)

    @contextlib.contextmanager
    def _guarding_engine(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._meter = self._window = None
            self._unlogged.clear()
            _log.warning("memprof: the job goes on, but its memory is not measured: %s", error)

    @contextlib.contextmanager
    def _guarding_exchange(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._exchange = None
            _log.warning("memprof: only rank 0's own memory is logged from now on: %s", error)


class MonitorOwner:
    """The base of a callback. A copy, as for a spawned rank, starts without a monitor."""

    _monitor: Monitor | None = None

    def _start(self, directory: object, is_on_gpu: bool, phase: str = TRAIN) -> None:
        self._stop()
        # The engine writes only local files.
        is_local = directory is not None and "://" not in str(directory)
        self._monitor = Monitor(str(directory) if is_local else ".", is_on_gpu, phase)

    def _stop(self, has_failed: bool = False) -> None:
        monitor, self._monitor = self._monitor, None
        if monitor:
            monitor.close(has_failed)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_monitor"}


def guarded(hook: Callable[..., None]) -> Callable[..., None]:
    """For a hook that relies on a trainer's internals, which another version may not have."""

    @functools.wraps(hook)
    def call(self: MonitorOwner, *args: Any, **kwargs: Any) -> None:
        try:
            hook(self, *args, **kwargs)
        except Exception as error:
            self._stop()
            _log.warning("memprof: the job goes on, but its memory is not measured: %r", error)

    return call


def _post_mortem(bundle: Path) -> str:
    try:
        text = (bundle / "postmortem.txt").read_text(encoding="utf-8")
    except OSError:
        # Another rank's retention may have deleted it.
        return ""
    return "\n" + text.removeprefix("Findings").strip("\n")
