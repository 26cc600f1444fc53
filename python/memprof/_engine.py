"""A `memprof serve` process that traces this one, and answers a line of JSON with another."""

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
    """It lives as long as this object does."""

    def __init__(self, *flags: object) -> None:
        _watchdog.listen()
        self.pid = os.getpid()
        self._lock = threading.RLock()
        self._unread = 0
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
        self._questions = self._child.stdin
        self._answers = open(self._child.stdout.fileno(), "rb", closefd=False)  # noqa: SIM115
        self.close = weakref.finalize(self, _end, self._child, self._log, self.pid)
        _engines.add(self)
        _allow_readers()
        self._send("")

    def ask(self, op: str, **details: object) -> Any:
        with self._lock:
            self._send(json.dumps({"op": op, **details}))
            # An interrupted question leaves its answer in the pipe.
            self._unread += 1
            while self._unread:
                line = self._answers.readline()
                self._unread -= 1
            if not line.endswith(b"\n"):
                raise self._failure()
            return json.loads(line)

    def _send(self, line: str) -> None:
        if not self.close.alive or self._child.poll() is not None:
            raise self._failure()
        try:
            self._questions.write(line.encode() + b"\n")
        except OSError:
            raise self._failure() from None

    def _failure(self) -> MemprofError:
        said = b"" if self._log.closed else os.pread(self._log.fileno(), 4096, 0)
        return MemprofError(f"memprof has stopped: {said.decode(errors='replace') or 'it ended'}")


def _allow_readers() -> None:
    """Under Yama only ancestors may read a process. Naming itself adds its descendants."""
    with contextlib.suppress(OSError, AttributeError):
        words = map(ctypes.c_ulong, [os.getpid(), 0, 0, 0])
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *words)


def _end(child: subprocess.Popen[bytes], log: IO[bytes], owner: int) -> None:
    for stream in [child.stdin, child.stdout, log]:
        if stream:
            stream.close()
    if os.getpid() != owner:
        child.returncode = 0
        return
    # It may still have a bundle to finish.
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(10)


def _disown() -> None:
    for engine in list(_engines):
        engine._lock = threading.RLock()
        engine.close()


os.register_at_fork(after_in_child=_disown)
