"""Collects garbage and empties PyTorch's cache at the request of `memprof --watchdog`."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import socket
import struct
import sys
import threading

_listener: socket.socket | None = None
_cleanups = 0


def clean() -> dict[str, int]:
    global _cleanups
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    # Initializing CUDA here would create a context, which takes GPU memory.
    if cuda is not None and not cuda.is_initialized():
        cuda = None

    def reserved() -> int:
        return sum(map(cuda.memory_reserved, range(cuda.device_count()))) if cuda else 0

    before = reserved()
    gc.collect()
    if cuda:
        cuda.empty_cache()
    _cleanups += 1
    return {"cleanups": _cleanups, "freed_bytes": max(0, before - reserved())}


def listen() -> None:
    global _listener
    if _listener or os.environ.get("MEMPROF_WATCHDOG") == "0":
        return
    with contextlib.suppress(OSError, RuntimeError):
        listener = socket.socket(socket.AF_UNIX)
        listener.settimeout(None)
        listener.bind(f"\0memprof-watchdog-{os.getpid()}")
        listener.listen()
        threading.Thread(target=_serve, args=[listener], name="memprof", daemon=True).start()
        _listener = listener


def _serve(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while True:
            connection, _ = listener.accept()
            with connection, contextlib.suppress(Exception):
                peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                connection.settimeout(1)
                is_allowed = struct.unpack("iII", peer)[1] in (0, os.geteuid())
                if is_allowed and connection.recv(16) == b"clean\n":
                    connection.sendall(json.dumps(clean()).encode())


def _reset_after_fork() -> None:
    global _listener, _cleanups
    if _listener:
        _listener.close()
    _listener, _cleanups = None, 0


os.register_at_fork(after_in_child=_reset_after_fork)
