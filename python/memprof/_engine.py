"""A `memprof serve` process that traces this one. Requests and responses are lines of JSON."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import subprocess
import tempfile
import threading
import weakref
from typing import IO, Any

from . import _program, _watchdog
from ._program import MemprofError

_PR_SET_PTRACER = 0x59616D61
# The slowest reply is one that waits for a heap walk, which the engine gives up after 12 s.
_TIMEOUT_SECONDS = 30
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Engine:
    """The child process lives as long as this object does."""

    def __init__(self, *flags: object) -> None:
        _watchdog.listen()
        program = _program.path()
        self.pid = os.getpid()
        self._lock = threading.RLock()
        self._pending_responses = 0
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [program, "serve", "--pid", str(self.pid), *map(str, flags)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            start_new_session=True,
        )
        assert self._child.stdin and self._child.stdout
        self._requests = self._child.stdin
        self._responses = self._child.stdout
        self._unread = b""
        self._has_timed_out = False
        self.close = weakref.finalize(self, _shut_down, self._child, self._log, self.pid)
        _engines.add(self)
        allow_ptrace_by_children()
        self._send("")

    @property
    def is_running(self) -> bool:
        return self.close.alive and self._child.poll() is None

    def request(self, op: str, **fields: object) -> Any:
        with self._lock:
            self._send(json.dumps({"op": op, **fields}))
            # An interrupted request leaves its response in the pipe.
            self._pending_responses += 1
            while self._pending_responses:
                while b"\n" not in self._unread:
                    self._unread += self._receive()
                line, _, self._unread = self._unread.partition(b"\n")
                self._pending_responses -= 1
            return json.loads(line)

    def _receive(self) -> bytes:
        poll = select.poll()
        poll.register(self._responses, select.POLLIN)
        # Waiting a second at a time leaves out the time for which the job itself is suspended.
        if not any(poll.poll(1000) for _ in range(_TIMEOUT_SECONDS)):
            self._has_timed_out = True
            self._child.kill()
        elif data := self._responses.read(1 << 16):
            return data
        raise self._stopped_error()

    def _send(self, line: str) -> None:
        if self._has_timed_out or not self.is_running:
            raise self._stopped_error()
        try:
            self._requests.write(line.encode() + b"\n")
        except OSError:
            raise self._stopped_error() from None

    def _stopped_error(self) -> MemprofError:
        if self._has_timed_out:
            return MemprofError(f"memprof has stopped: it gave no answer in {_TIMEOUT_SECONDS} s")
        log = b"" if self._log.closed else os.pread(self._log.fileno(), 4096, 0).rstrip()
        return MemprofError(f"memprof has stopped: {log.decode(errors='replace') or 'it ended'}")


def load_hooks(path: str, config: str) -> ctypes.PyDLL | None:
    """Hooks PyTorch's allocator in this process, now or once it is imported."""
    # Only a global library is told of later ones. Keeping the GIL keeps imports out meanwhile.
    with contextlib.suppress(OSError):
        library = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)
        library.memprof_attach(config.encode())
        return library
    return None


def allow_ptrace_by_children() -> None:
    """Yama lets only ancestors read a process. Naming it as its own ptracer adds its children."""
    with contextlib.suppress(OSError, AttributeError):
        arguments = map(ctypes.c_ulong, [_launcher() or os.getpid(), 0, 0, 0])
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *arguments)


def _launcher() -> int | None:
    """The `memprof run` above this process. It has to stay the ptracer, which also covers us."""
    with contextlib.suppress(OSError, ValueError, LookupError):
        launcher, pid = int(os.environ["MEMPROF_PRELOAD"].split(",")[2]), os.getpid()
        while pid not in (0, launcher):
            with open(f"/proc/{pid}/stat", "rb") as stat:
                pid = int(stat.read().rpartition(b")")[2].split()[1])
        return pid
    return None


def _shut_down(child: subprocess.Popen[bytes], log: IO[bytes], owner_pid: int) -> None:
    for stream in [child.stdin, child.stdout, log]:
        if stream:
            stream.close()
    if os.getpid() != owner_pid:
        child.returncode = 0
        return
    # The child may still be writing an OOM bundle.
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(10)


def _close_after_fork() -> None:
    for engine in list(_engines):
        engine._lock = threading.RLock()
        engine.close()


os.register_at_fork(after_in_child=_close_after_fork)
