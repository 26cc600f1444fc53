"""Byte formatting, and system information from `memprof info`."""

from __future__ import annotations

import json
import platform
import sys
from typing import Any

from . import _devices, _program
from ._meter import Meter

_UNITS = ["B", "KB", "MB", "GB", "TB", "PB"]


def format_bytes(bytes_value: float, precision: int = 2) -> str:
    """As in gpu-memory-profiler, a KB is 1,024 bytes."""
    power = min(max(int(abs(bytes_value)).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{bytes_value / 1024**power:.{precision}f} {_UNITS[power]}" if bytes_value else "0 B"


def convert_bytes(value: float, from_unit: str, to_unit: str) -> float:
    if not {from_unit.upper(), to_unit.upper()} <= set(_UNITS):
        raise ValueError(f"the units are {', '.join(_UNITS)}")
    return value * 1024.0 ** (_UNITS.index(from_unit.upper()) - _UNITS.index(to_unit.upper()))


def get_system_info() -> dict[str, Any]:
    """Returns the JSON of `memprof info`, with the platform and the Python version added."""
    node: dict[str, Any] = json.loads(_program.run("info", "--format=json"))
    gpus = [device for device in node["devices"] if device["device"] != _devices.HOST]
    return node | {
        "platform": platform.system(),
        "architecture": platform.machine(),
        "python_version": sys.version,
        "cuda_available": bool(gpus),
        "cuda_device_count": len(gpus),
    }


def get_gpu_info(device: object = None) -> dict[str, Any]:
    """Returns one GPU's capacity, and this process's memory on it."""
    reading = Meter.shared(with_probes=False).read()
    name = reading.device(_devices.parse(device))
    on_node = reading.response["node_names"].get(name)
    gpu = next((it for it in get_system_info()["devices"] if it["device"] == on_node), None)
    if gpu is None:
        return {"error": "there is no such GPU here"}
    return {
        "device_id": _devices.number(name),
        "device_name": gpu["name"],
        "total_memory": gpu["total_bytes"],
        "allocated_memory": reading.get(name, reading.metric(name)),
        "reserved_memory": reading.get(name, "reserved"),
    }
