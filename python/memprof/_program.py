"""Finds and runs the `memprof` program."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
from importlib import metadata
from pathlib import Path


class MemprofError(RuntimeError):
    """The `memprof` binary is missing, has stopped, or reported an error."""


@functools.cache
def path() -> str:
    """Prefers the binary installed with this package, even if its environment is not active."""
    try:
        files = metadata.files("memprof") or []
    except metadata.PackageNotFoundError:
        files = []
    installed = (Path(file.locate()) for file in files if file.parts[-2:] == ("bin", "memprof"))
    found = next(filter(Path.is_file, installed), None) or shutil.which("memprof")
    if found is None:
        raise MemprofError("the memprof program is missing. Install the wheel, or put it on PATH")
    return os.path.abspath(found)


def run(*arguments: object, input: str = "", timeout: float | None = None) -> str:
    try:
        finished = subprocess.run(
            [path(), *map(str, arguments)],
            input=input,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise MemprofError(f"memprof gave no answer in {timeout} s") from None
    if finished.returncode != 0:
        raise MemprofError(finished.stderr.strip().removeprefix("memprof: error: "))
    return finished.stdout
