"""The figures that the callbacks log, and their names. One that is unknown is left out."""

from __future__ import annotations

from . import _devices
from ._meter import Window
from .records import MIB

#: The bytes of each figure, by device.
Devices = dict[str, dict[str, int]]

_PEAKS = ("peak_allocated", "sampled_peak_allocated")
# Past this many GPUs, a series for each would flood the log.
_MAX_SERIES = 16


def of_window(window: Window) -> Devices:
    devices = {}
    for name, row in window.last.response["devices"].items():
        peak = window.peak(name, "allocated")
        # A bare context, as on a GPU that a rank has only touched, has no place in the log.
        is_idle = row["allocated"] is not None and not peak and not row["reserved"]
        if name != _devices.HOST and not is_idle:
            figures = {
                _PEAKS[not row["is_exact"]]: None if row["allocated"] is None else peak,
                "reserved": row["reserved"],
                "used": row["used"],
            }
            devices[name] = {key: value for key, value in figures.items() if value is not None}
    return devices


def merge(earlier: Devices, later: Devices) -> Devices:
    """The figures of two intervals together: the higher peak, and the later levels."""

    def merge_device(old: dict[str, int], new: dict[str, int]) -> dict[str, int]:
        peaks = [it[key] for it in (old, new) for key in _PEAKS if key in it]
        is_sampled = _PEAKS[True] in old or _PEAKS[True] in new
        levels = {key: value for key, value in (new or old).items() if key not in _PEAKS}
        return ({_PEAKS[is_sampled]: max(peaks)} if peaks else {}) | levels

    return {it: merge_device(earlier.get(it, {}), later.get(it, {})) for it in earlier | later}


def metrics(ranks: dict[int, Devices], world_size: int) -> dict[str, float]:
    """Each figure's highest value on any GPU and, where there are a few, each GPU's own."""
    series = {}
    for rank, devices in sorted(ranks.items()):
        for name, figures in sorted(devices.items()):
            parts = [f"rank{rank}"] * (world_size > 1) + [name.replace(":", "")] * (
                len(devices) > 1
            )
            series["_".join(parts)] = figures
    result: dict[str, float] = {}
    for figures in series.values():
        for key, size in figures.items():
            result[f"memprof/{key}_mib"] = max(size / MIB, result.get(f"memprof/{key}_mib", 0.0))
    if max(len(series), world_size) <= _MAX_SERIES:
        for label, figures in series.items():
            if label:
                result |= {f"memprof/{label}/{key}_mib": it / MIB for key, it in figures.items()}
    elif world_size > 1:
        peaks = {
            rank: max(it.get(key, 0) for it in devices.values() for key in _PEAKS)
            for rank, devices in ranks.items()
            if devices
        }
        if any(peaks.values()):
            result["memprof/peak_rank"] = max(peaks, key=peaks.__getitem__)
    return result


def with_partial_peaks(metrics: dict[str, float], keeps_peaks: bool) -> dict[str, float]:
    """The metrics of an interval whose start was missed, so that no peak is exact."""
    exact, sampled = (f"/{it}" for it in _PEAKS)
    kept = (it for it in metrics if keeps_peaks or "peak" not in it)
    return {name.replace(exact, sampled): metrics[name] for name in kept}
