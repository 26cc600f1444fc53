"""The records that profilers and trackers return. Sizes are in bytes, and times in seconds."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

MIB = 1 << 20


@dataclass
class MemorySnapshot:
    timestamp: float
    allocated_memory: int
    reserved_memory: int
    max_memory_allocated: int
    max_memory_reserved: int
    active_memory: int
    inactive_memory: int
    #: The process's resident memory.
    cpu_memory: int
    #: -1 is the host.
    device_id: int = 0
    operation: str | None = None
    stack_trace: str | None = None

    @property
    def rss(self) -> int:
        return self.cpu_memory

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass
class ProfileResult:
    function_name: str
    execution_time: float
    memory_before: MemorySnapshot
    memory_after: MemorySnapshot
    memory_peak: MemorySnapshot
    #: This field and the next are the positive and negative parts of the net change.
    memory_allocated: int
    memory_freed: int
    tensors_created: int
    tensors_deleted: int
    call_count: int = 1
    #: False if the peak was sampled, so that a brief one may be missing.
    peak_is_exact: bool = False

    def memory_diff(self) -> int:
        return self.memory_after.allocated_memory - self.memory_before.allocated_memory

    def peak_memory_usage(self) -> int:
        return self.memory_peak.allocated_memory

    def to_dict(self) -> dict[str, Any]:
        derived = {"memory_diff": self.memory_diff(), "peak_memory_usage": self.peak_memory_usage()}
        return asdict(self) | derived


@dataclass
class TrackingEvent:
    timestamp: float
    event_type: str
    memory_allocated: int
    memory_reserved: int
    memory_change: int
    device_id: int
    context: str | None = None
    metadata: dict[str, Any] | None = None
    active_memory: int | None = None
    inactive_memory: int | None = None
    device_used: int | None = None
    device_free: int | None = None
    device_total: int | None = None
    backend: str = "cuda"
