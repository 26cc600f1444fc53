"""A `memprof serve` process that traces this one. Requests and responses are lines of JSON."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import subprocess
import tempfile
import threading
import weakref
from typing import IO, Any

from . import _program, _watchdog
from ._program import MemprofError

_PR_SET_PTRACER = 0x59616D61
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Engine:
    """The child process lives as long as this object does."""

    def __init__(self, *flags: object) -> None:
        _watchdog.listen()
        self.pid = os.getpid()
        self._lock = threading.RLock()
        self._pending_responses = 0
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [_program.path(), "serve", "--pid", str(self.pid), *map(str, flags)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            start_new_session=True,
        )
        assert self._child.stdin and self._child.stdout
        self._requests = self._child.stdin
        self._responses = open(self._child.stdout.fileno(), "rb", closefd=False)  # noqa: SIM115
        self.close = weakref.finalize(self, _shut_down, self._child, self._log, self.pid)
        _engines.add(self)
        _allow_ptrace_by_children()
        self._send("")

    def request(self, op: str, **fields: object) -> Any:
        with self._lock:
            self._send(json.dumps({"op": op, **fields}))
            # An interrupted request leaves its response in the pipe.
            self._pending_responses += 1
            while self._pending_responses:
                line = self._responses.readline()
                self._pending_responses -= 1
            if not line.endswith(b"\n"):
                raise self._stopped_error()
            return json.loads(line)

    def _send(self, line: str) -> None:
        if not self.close.alive or self._child.poll() is not None:
            raise self._stopped_error()
        try:
            self._requests.write(line.encode() + b"\n")
        except OSError:
            raise self._stopped_error() from None

    def _stopped_error(self) -> MemprofError:
        log = b"" if self._log.closed else os.pread(self._log.fileno(), 4096, 0)
        return MemprofError(f"memprof has stopped: {log.decode(errors='replace') or 'it ended'}")


def load_hooks(path: str, config: str) -> None:
    """Hooks PyTorch's allocator in this process, now or once it is imported."""
    # Only a global library is told of later ones. Keeping the GIL keeps imports out meanwhile.
    with contextlib.suppress(OSError):
        ctypes.PyDLL(path, ctypes.RTLD_GLOBAL).memprof_attach(config.encode())


def _allow_ptrace_by_children() -> None:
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
