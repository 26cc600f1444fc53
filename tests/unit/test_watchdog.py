"""Garbage collection and cache release, on an alert or at the request of `memprof --watchdog`."""

import json
import os
import socket

import pytest

from fakes import NEVER, FakeCuda, FakeMemprof, telemetry
from memprof import MemoryTracker, MemoryWatchdog, _watchdog


def send(message: bytes) -> bytes:
    """Sends a request to this process's own listener."""
    _watchdog.listen()
    address = f"\0memprof-watchdog-{os.getpid()}".encode()
    assert _watchdog._listener and _watchdog._listener.getsockname() == address
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        connection.sendall(message)
        return connection.recv(4096)


def test_garbage_is_collected_before_the_cache_is_emptied(cuda: FakeCuda) -> None:
    class Cycle:
        def __init__(self) -> None:
            self.itself = self

        def __del__(self) -> None:
            cuda.allocated[1] = 0

    Cycle()

    assert _watchdog.clean()["freed_bytes"] == 100 + 300 - 10


def test_cuda_is_left_alone_until_the_job_initializes_it(cuda: FakeCuda) -> None:
    cuda.initialized = False

    assert (_watchdog.clean()["freed_bytes"], cuda.reserved) == (0, [100, 300])


def test_the_listener_cleans_on_request_and_ignores_anything_else(cuda: FakeCuda) -> None:
    assert (send(b"hello\n"), cuda.reserved) == (b"", [100, 300])

    first, second = (json.loads(send(b"clean\n")) for _ in range(2))

    assert (first["freed_bytes"], second["freed_bytes"]) == (370, 0)
    assert second["cleanups"] == first["cleanups"] + 1


def test_an_environment_variable_disables_the_listener(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_watchdog, "_listener", None)
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("a socket was opened"))
    monkeypatch.setenv("MEMPROF_WATCHDOG", "0")

    _watchdog.listen()


@pytest.mark.parametrize(
    ("alert", "used", "auto_cleanup", "cleanups"),
    [
        ("warning", 899, True, 0),
        ("warning", 900, True, 1),
        ("critical", 100, True, 1),
        ("critical", 999, False, 0),
    ],
)
def test_a_warning_causes_a_cleanup_only_from_the_threshold_up(
    fake: FakeMemprof, cuda: FakeCuda, alert: str, used: int, auto_cleanup: bool, cleanups: int
) -> None:
    with MemoryTracker(sampling_interval=NEVER) as tracker:
        watchdog = MemoryWatchdog(tracker, auto_cleanup, cleanup_threshold=0.9)
        fake.emit(telemetry(alert, device_used_bytes=used))

    assert watchdog.get_cleanup_stats()["cleanup_count"] == cleanups
    assert cuda.reserved == ([10, 20] if cleanups else [100, 300])
