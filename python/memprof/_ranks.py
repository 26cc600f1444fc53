"""Brings each rank's figures to rank 0, which alone writes a trainer's log.

They go through the key-value store of `torch.distributed`. A collective would hang the job as soon
as one rank left it out, whereas here only rank 0 waits, and only briefly.
"""

from __future__ import annotations

import json
import logging
import sys
import time
import uuid
from collections import deque
from typing import Any

from ._figures import Devices, merge

_WAIT_SECONDS = 2.0
_POLL_SECONDS = 0.001
# A rank's key keeps this many of its last entries, for when rank 0 has not waited for them.
_MAX_ENTRIES = 8
_log = logging.getLogger("memprof")


class Exchange:
    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self._store, self.rank, self.world_size = store, rank, world_size
        self._run = uuid.uuid4().hex
        self._entries: deque[dict[str, Any]] = deque(maxlen=_MAX_ENTRIES)
        self._count = 0
        # Rank 0 knows whose keys exist, who missed the last wait, and what it has logged.
        self._present: set[int] = set()
        self._late: set[int] = set()
        self._has_warned = False
        self._logged: dict[tuple[str, str], int] = {}
        if rank:
            self._publish()

    @classmethod
    def of_this_job(cls) -> Exchange | None:
        distributed: Any = sys.modules.get("torch.distributed")
        if not (distributed and distributed.is_available() and distributed.is_initialized()):
            return None
        store = distributed.distributed_c10d._get_default_store()
        exchange = cls(store, distributed.get_rank(), distributed.get_world_size())
        return exchange if exchange.world_size > 1 else None

    def gather(self, phase: str, step: int, devices: Devices) -> dict[int, Devices]:
        """Rank 0 gets every rank's figures, and the others get their own."""
        figures = {self.rank: devices}
        if self.rank:
            self._count += 1
            self._entries.append(
                {"number": self._count, "phase": phase, "step": step, "devices": devices}
            )
            self._publish()
            return figures

        missing, deadline = set(range(1, self.world_size)), time.monotonic() + _WAIT_SECONDS
        while True:
            for rank, message in self._fetch(missing).items():
                for entry in self._take_new(message, phase, step):
                    figures[rank] = merge(figures.get(rank, {}), entry["devices"])
                    self._late.discard(rank)
                    if entry["step"] == step:
                        missing.discard(rank)
            if missing <= self._late or time.monotonic() >= deadline:
                break
            time.sleep(_POLL_SECONDS)
        self._late = missing
        if missing and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "memprof: rank %d has sent no figures for step %d. Late ones go into the next log."
                " If none come, add the callback on every rank",
                min(missing),
                step,
            )
        return figures

    def _publish(self) -> None:
        message = {"run": self._run, "entries": list(self._entries)}
        self._store.set(_key(self.rank), json.dumps(message))

    def _fetch(self, ranks: set[int]) -> dict[int, dict[str, Any]]:
        # Getting a key that is not there would wait for the store's own timeout.
        self._present |= {it for it in ranks - self._present if self._store.check([_key(it)])}
        present = sorted(ranks & self._present)
        keys = list(map(_key, present))
        can_batch = keys and hasattr(self._store, "multi_get")
        values = self._store.multi_get(keys) if can_batch else map(self._store.get, keys)
        return dict(zip(present, map(json.loads, values)))

    def _take_new(self, message: dict[str, Any], phase: str, step: int) -> list[dict[str, Any]]:
        key = message["run"], phase
        new = [
            it
            for it in message["entries"]
            if it["phase"] == phase and it["step"] <= step
            if it["number"] > self._logged.get(key, 0)
        ]
        if new:
            self._logged[key] = new[-1]["number"]
        return new


def _key(rank: int) -> str:
    return f"memprof/rank{rank}"
