"""Named regions, which any memprof tracing this process sees like `record_function` ranges."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

# memprof probes this function, which takes no arguments and so ignores these.
_mark = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p)(
    ("Py_GetCopyright", ctypes.pythonapi)
)
_ENTER = int.from_bytes(b"memprof(", "big")
_EXIT = int.from_bytes(b"memprof)", "big")


@contextlib.contextmanager
def region(name: str) -> Iterator[None]:
    """Names a block of code, or a function if used as a decorator. Nothing is measured here."""
    _mark(_ENTER, ctypes.byref(ctypes.c_char_p(str(name).encode(errors="replace"))))
    try:
        yield
    finally:
        _mark(_EXIT, None)
