"""Device names: `cuda:N`, in the process's own numbering, and `cpu`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable

HOST = "cpu"


def parse(device: object) -> str | None:
    """Returns the canonical name, or `None` to leave the choice to `choose`."""
    text = str(device).lower().replace("device:", "").lstrip("/")
    if device is None or text in ("cuda", "gpu"):
        return None
    if text in (HOST, "cpu:0"):
        return HOST
    if match := re.fullmatch(r"(?:cuda:|gpu:)?(\d{1,2})", text):
        return f"cuda:{int(match[1])}"
    raise ValueError(f"{device!r} is not a device. Give 0, 'cuda:0', '/GPU:0' or 'cpu'")


def choose(requested: str | None, in_use: Iterable[str], has_gpus: bool) -> str:
    """The default is the GPU that the process uses, or the host if no GPU is visible."""
    gpus = [name for name in in_use if name != HOST]
    if not gpus and (not has_gpus or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")):
        return HOST if requested in (None, "cuda:0") else requested or HOST
    if requested:
        return requested
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if len(gpus) > 1 and cuda is not None and cuda.is_initialized():
        return f"cuda:{cuda.current_device()}"
    return gpus[0] if gpus else "cuda:0"


def number(device: str) -> int:
    return -1 if device == HOST else int(device.partition(":")[2])
