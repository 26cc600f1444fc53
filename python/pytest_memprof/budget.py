"""What a test's markers allow, and the message for a test that takes more."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import pytest

from . import NO_LEAKS, PEAK, sizes

#: The engine's account of the blocks that a test allocated on one GPU.
Usage = dict[str, Any]
_T = TypeVar("_T")
_MAX_HOLDERS = 8


@dataclass(frozen=True)
class Budget:
    peak: int | None = None
    leftovers: int | None = None
    ignored: tuple[str, ...] = ()

    @classmethod
    def of(cls, item: pytest.Item) -> Budget:
        """Raises `ValueError` if a marker has wrong arguments."""

        def peak(limit: object) -> int:
            return sizes.parse(limit)

        def no_leaks(allow: object = 0, ignore: Iterable[str] = ()) -> tuple[int, tuple[str, ...]]:
            paths = [ignore] if isinstance(ignore, str) else ignore
            return sizes.parse(allow), tuple(map(str, paths))

        leftovers, ignored = _read_marker(item, NO_LEAKS, no_leaks) or (None, ())
        return cls(_read_marker(item, PEAK, peak), leftovers, ignored)

    def breaches(self, devices: list[Usage]) -> list[str]:
        found = [self._peak_breach(device) for device in devices] + [self._leak_breach(devices)]
        return list(filter(None, found))

    def _peak_breach(self, device: Usage) -> str | None:
        peak = device["peak_bytes"]
        if self.peak is None or peak <= self.peak:
            return None
        heading = (
            f"The test's tensors peaked at {sizes.text(peak)} on {device['device']}, which is"
            f" {sizes.text(peak - self.peak)} over its limit of {sizes.text(self.peak)}."
        )
        rows = [_row(it["bytes"], it["line"] or "(no stack)") for it in device["lines_at_peak"]]
        return "\n".join([heading, "Largest at the peak, by the line that allocated it:", *rows])

    def _leak_breach(self, devices: list[Usage]) -> str | None:
        left = [
            (device["device"], it)
            for device in devices
            for it in device["left"]
            if not (it["path"] and it["path"].startswith(self.ignored))
        ]
        total = sum(it["bytes"] for _, it in left)
        if self.leftovers is None or total <= self.leftovers:
            return None
        allowed = f", and may leave {sizes.text(self.leftovers)}" if self.leftovers else ""
        lines = [f"The test left {sizes.text(total)} of GPU memory behind{allowed}. It is held by:"]
        left.sort(key=lambda it: -it[1]["bytes"])
        for device, it in left[:_MAX_HOLDERS]:
            blocks = "1 block" if it["blocks"] == 1 else f"{it['blocks']} blocks"
            lines.append(
                _row(it["bytes"], f"{it['path'] or '(not named)'}  ({blocks} on {device})")
            )
            lines += [f"{'':14}allocated at {it['line']}"] if it["line"] else []
        if rest := left[_MAX_HOLDERS:]:
            lines.append(_row(sum(it["bytes"] for _, it in rest), "smaller holders"))
        return "\n".join(lines)


def _read_marker(item: pytest.Item, name: str, read: Callable[..., _T]) -> _T | None:
    marker = item.get_closest_marker(name)
    if marker is None:
        return None
    try:
        inspect.signature(read).bind(*marker.args, **marker.kwargs)
        return read(*marker.args, **marker.kwargs)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from None


def _row(size: int, text: str) -> str:
    return f"{sizes.text(size):>12}  {text}"
