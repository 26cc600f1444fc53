"""Fakes of the `memprof` binary and of PyTorch, and builders of the package's records."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from memprof import MemorySnapshot, ProfileResult

MIB = 1 << 20
# With this interval a background thread never ticks, so only the test causes requests.
NEVER = 86_400.0


class FakeMemprof:
    """Controls the fake binary. The responses have the shape of the real `memprof serve`'s."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "memprof"
        source = Path(__file__).with_name("fake_program.py").read_text()
        directory.mkdir(parents=True)
        self.path.write_text(f"#!{sys.executable} -IS\n{source}")
        self.path.chmod(0o755)
        self._devices: dict[str, dict[str, Any]] = {}
        self.set_node(gpus=2)
        self.set_memory("cpu", used=70 * MIB)
        self.respond("tick", [])
        self.respond("check", {"leaks": None, "bundle": None})
        for name in ["plot", "watch", "follow", "pause", "unfollow"]:
            self.respond(name, None)

    def respond(self, name: str, value: object, once: bool = False) -> None:
        """Sets the response to a `serve` request, or the output of a command."""
        self.path.with_name(f"{name}.once" if once else name).write_text(json.dumps(value))

    def fail(self, message: str) -> None:
        """Makes the binary exit with this error instead of responding."""
        self.path.with_name("error").write_text(message)

    def hang(self) -> None:
        """Makes the binary take requests, and answer none."""
        self.path.with_name("hangs").touch()

    def set_node(self, gpus: int, first_gpu: int = 0, sees_host_tensors: bool = False) -> None:
        self._node = {
            "has_gpus": gpus > 0,
            "node_names": {f"cuda:{it}": f"gpu:{first_gpu + it}" for it in range(gpus)},
            "sees_host_tensors": sees_host_tensors,
        }
        self.respond("read", self._node | {"devices": self._devices})

    def set_memory(self, device: str = "cuda:0", peak: int | None = None, **values: int) -> None:
        """Updates a device. `peak` is the most allocated since the last read, so it shows once."""
        unknown = dict.fromkeys(["allocated", "reserved", "used", "allocations", "frees"])
        self._devices[device] = self._devices.get(device, unknown) | values
        self.respond("read", self._node | {"devices": self._devices})
        if peak is not None:
            devices = self._devices | {device: self._devices[device] | {"peak_allocated": peak}}
            self.respond("read", self._node | {"devices": devices}, once=True)

    def emit(self, *records: dict[str, Any]) -> None:
        """Sets the telemetry records of the next tick."""
        self.respond("tick", records, once=True)

    def commands(self) -> list[list[str]]:
        return self._log("commands")

    def requests(self, op: str) -> list[dict[str, Any]]:
        return [request for request in self._log("requests") if request["op"] == op]

    def inputs(self) -> list[dict[str, Any]]:
        """Returns the samples and calls of the recordings that `analyze` and `plot` were given."""
        return self._log("inputs")

    def flags(self) -> dict[str, str]:
        """Returns the last command's flags. A flag that takes no value maps to ""."""
        flags, name = {}, ""
        for argument in self.commands()[-1]:
            if argument.startswith("--"):
                name, _, value = argument[2:].partition("=")
                flags[name] = value
            elif name:
                flags[name] = argument
        return flags

    def _log(self, name: str) -> list[Any]:
        path = self.path.with_name(f"{name}.jsonl")
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


@dataclass
class FakeCuda:
    """The part of `torch.cuda` that the package calls. The lists have one entry for each GPU."""

    allocated: list[int] = field(default_factory=lambda: [10, 20])
    reserved: list[int] = field(default_factory=lambda: [100, 300])
    initialized: bool = True
    current: int = 0

    def is_initialized(self) -> bool:
        return self.initialized

    def current_device(self) -> int:
        return self.current

    def device_count(self) -> int:
        return len(self.reserved)

    def memory_reserved(self, device: int) -> int:
        return self.reserved[device]

    def empty_cache(self) -> None:
        self.reserved = list(self.allocated)


def telemetry(
    event_type: str, seconds: float = 1, allocated: int = 0, change: int = 0, **fields: object
) -> dict[str, Any]:
    """Returns a telemetry record of a GPU that has 1,000 bytes."""
    return {
        "schema_version": 2,
        "timestamp_ns": int(seconds * 1e9),
        "event_type": event_type,
        "collector": "memprof",
        "sampling_interval_ms": 100,
        "pid": 7,
        "host": "node",
        "device_id": 0,
        "allocator_allocated_bytes": allocated,
        "allocator_reserved_bytes": 600,
        "allocator_active_bytes": allocated,
        "allocator_inactive_bytes": 600 - allocated,
        "allocator_change_bytes": change,
        "device_used_bytes": 700,
        "device_free_bytes": 300,
        "device_total_bytes": 1000,
        "context": None,
        "metadata": {},
        **fields,
    }


def snapshot(allocated: int, timestamp: float = 0) -> MemorySnapshot:
    return MemorySnapshot(timestamp, allocated, 900, 0, 0, allocated, 900 - allocated, 0)


def result(name: str, before: int, peak: int, after: int, seconds: float = 0.5) -> ProfileResult:
    snapshots = snapshot(before), snapshot(after), snapshot(peak)
    change = max(after - before, 0), max(before - after, 0)
    return ProfileResult(name, seconds, *snapshots, *change, tensors_created=3, tensors_deleted=2)
