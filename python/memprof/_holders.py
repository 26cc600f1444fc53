"""The variables that hold this process's tensors. They are read from outside, as by `dump`."""

from __future__ import annotations

import json
import os
import warnings
from dataclasses import dataclass
from typing import Any

from . import _devices, _program
from ._engine import allow_ptrace_by_children
from ._program import MemprofError

# A walk stops by itself after 30 s, unless a read hangs.
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Holder:
    """A variable and the memory that it keeps alive. It refers to no tensor."""

    device: str
    #: A Python expression, such as `Out[4]` or `trainer.history[*]`.
    path: str
    bytes: int
    tensors: int | None = None
    #: This field and the next are None if the tensors differ.
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    #: The start of the path that a program can delete, and what deleting it would free.
    owner: str | None = None
    freed_bytes: int | None = None
    #: What must be deleted too, to free all of `bytes`.
    also_held_by: tuple[str, ...] = ()


def holders(device: object = None) -> list[Holder]:
    """Returns who holds PyTorch's memory on `device`, or on every GPU, largest first.

    A GPU's rows add up to its allocated memory: `<smaller holders>` and `<unexplained>` have the
    rest.
    """
    wanted, dump = _devices.parse(device), read()
    if dump["failure"]:
        raise MemprofError(f"no holders can be named: {dump['failure']}")
    devices = {
        name: walk
        for name, walk in dump["devices"].items()
        if (name == wanted if wanted else name != _devices.HOST)
    }
    if any(walk["is_cut"] for walk in devices.values()):
        message = "the heap walk stopped at its limit, so there may be other holders"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    rows = [row for name, walk in devices.items() for row in _rows(name, walk)]
    return sorted(rows, key=lambda row: -row.bytes)


def read() -> dict[str, Any]:
    allow_ptrace_by_children()
    output = _program.run("package", "holders", os.getpid(), timeout=_TIMEOUT_SECONDS)
    return dict(json.loads(output))


def _rows(device: str, walk: dict[str, Any]) -> list[Holder]:
    named = [
        Holder(
            device,
            **{key: it[key] for key in ["path", "bytes", "tensors", "dtype", "owner"]},
            shape=None if it["shape"] is None else tuple(it["shape"]),
            freed_bytes=it["freed_bytes"],
            also_held_by=tuple(it["also_held_by"]),
        )
        for it in walk["held_by"]
    ]
    rest = {"<smaller holders>": walk["omitted_bytes"], "<unexplained>": walk["unexplained_bytes"]}
    return named + [Holder(device, path, size) for path, size in rest.items() if size]
