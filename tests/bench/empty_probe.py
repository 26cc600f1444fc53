"""A uprobe that runs no program: the minimum overhead of any out-of-process tracer."""

import ctypes
import os
import re
import struct
from contextlib import contextmanager
from pathlib import Path

PERF_EVENT_OPEN = 298
libc = ctypes.CDLL(None, use_errno=True)


def first_push(lab, library, function):
    """Returns the file offset where memprof probes `function`. Any other takes a second trap."""
    listing = lab.call("objdump", "-F", f"--disassemble={function}", library).stdout
    start, offset = re.search(r"^(\w+) <.*File Offset: (\w+)\):$", listing, re.MULTILINE).groups()
    push = re.search(r"^ +(\w+):.*\tpush ", listing, re.MULTILINE)[1]
    return int(offset, 16) + int(push, 16) - int(start, 16)


@contextmanager
def empty_probe(pid, library, offset):
    kind = int(Path("/sys/bus/event_source/devices/uprobe/type").read_text())
    path = ctypes.create_string_buffer(bytes(library))
    # `perf_event_attr`: the type, the size, and past what stays zero, the path and the offset.
    attributes = struct.pack("II48xQQ", kind, 72, ctypes.addressof(path), offset)
    event = libc.syscall(PERF_EVENT_OPEN, attributes, pid, -1, -1, 0)
    assert event >= 0, os.strerror(ctypes.get_errno())
    with open(event, "rb", buffering=0) as counter:
        yield
        assert any(counter.read(8)), "it was never hit"
