"""Marks that any memprof on this process sees, as it does `torch.profiler.record_function`."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

# memprof probes this function, which takes no arguments and so ignores these.
_mark = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p)(
    ("Py_GetCopyright", ctypes.pythonapi)
)
_ENTERED = int.from_bytes(b"memprof(", "big")
_LEFT = int.from_bytes(b"memprof)", "big")


@contextlib.contextmanager
def region(name: str) -> Iterator[None]:
    """Names a stretch of code, or as a decorator a function. It measures nothing itself."""
    _mark(_ENTERED, ctypes.byref(ctypes.c_char_p(str(name).encode(errors="replace"))))
    try:
        yield
    finally:
        _mark(_LEFT, None)
