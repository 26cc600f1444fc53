"""`memprof.holders()`."""

from __future__ import annotations

import os

import pytest

import memprof
from fakes import FakeMemprof


def walk(path: str, size: int, **fields: object) -> dict[str, object]:
    holder = {"path": path, "bytes": size, "tensors": 1, "dtype": "uint8", "shape": [size]}
    deletion = {"owner": path, "freed_bytes": 0, "also_held_by": ["_"]}
    rest = {"omitted_bytes": 0, "unexplained_bytes": None, "is_cut": False}
    return {"held_by": [holder | deletion]} | rest | fields


def test_every_gpus_rows_add_up_and_the_host_is_listed_on_request(fake: FakeMemprof) -> None:
    first = walk("a", 5, omitted_bytes=1, unexplained_bytes=3)
    devices = {"cuda:0": first, "cuda:1": walk("b", 4), "cpu": walk("c", 9)}
    fake.respond("package", {"failure": None, "devices": devices})

    assert [(it.device, it.path, it.bytes) for it in memprof.holders()] == [
        ("cuda:0", "a", 5),
        ("cuda:1", "b", 4),
        ("cuda:0", "<unexplained>", 3),
        ("cuda:0", "<smaller holders>", 1),
    ]
    assert memprof.holders("cpu") == [
        memprof.Holder("cpu", "c", 9, 1, "uint8", (9,), "c", 0, ("_",))
    ]
    assert fake.commands()[0] == ["package", "holders", str(os.getpid())]


def test_a_heap_that_was_not_read_whole_does_not_pass_for_an_empty_one(fake: FakeMemprof) -> None:
    fake.respond("package", {"failure": None, "devices": {"cuda:0": walk("a", 1, is_cut=True)}})
    with pytest.warns(RuntimeWarning, match="there may be other holders"):
        memprof.holders()

    fake.respond("package", {"failure": "reading the heap timed out", "devices": {}})
    with pytest.raises(memprof.MemprofError, match="timed out"):
        memprof.holders()
