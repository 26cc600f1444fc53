"""IPython's `%memprof` and `%%memprof`. Between their uses, nothing is traced."""

from __future__ import annotations

import ast
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from . import _holders, _program
from ._meter import Meter
from ._program import MemprofError

_USAGE = "%memprof takes no arguments, and %%memprof only -o FILE, where it keeps the recording"
# What IPython turns a `%%memprof` cell into.
_CALL = re.compile(r"get_ipython\(\)\.run_cell_magic(\('memprof', .*\))\n")
_PLOT_FLAGS = ["--kind=timeline", "--size=9x4"]
_TIMEOUT_SECONDS = 120


def register(shell: Any) -> None:
    magic = _Magic(shell)
    shell.register_magic_function(magic.memprof, "line_cell", "memprof")
    shell.input_transformers_post.append(magic.unwrap)


class _Magic:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._directory: tempfile.TemporaryDirectory[str] | None = None
        self._trace: tuple[Meter, Path] | None = None
        self._cells = 0

    def unwrap(self, lines: list[str]) -> list[str]:
        """Moves a cell's code out of the magic's call, to behind it. IPython then runs that as it
        does any cell, with its value, its traceback and its top-level `await`.
        """
        call = _CALL.fullmatch("".join(lines))
        try:
            _, line, cell = ast.literal_eval(call[1] if call else "")
        except (SyntaxError, ValueError):
            return lines
        # IPython drops leading blank lines, which count in the editor's line numbers.
        blank = "\n" * cell[: len(cell) - len(cell.lstrip())].count("\n")
        start = f"get_ipython().run_cell_magic('memprof', {line!r}, ' ')\n"
        code = blank + self._shell.transform_cell(cell)
        return [start, *code.splitlines(keepends=True)] if cell.strip() else lines

    def memprof(self, line: str, cell: str | None = None) -> None:
        """Show who holds the GPU's memory, or what a cell does with it.

        `%memprof` names the variables that hold the memory now.

        `%%memprof [-o FILE]` traces the cell, and shows its report and its timeline. `-o` keeps
        the recording, for `memprof analyze` and `memprof plot`.
        """
        __tracebackhide__ = True
        try:
            words = shlex.split(line, comments=True)
        except ValueError as error:
            raise UsageError(f"{error}. {_USAGE}") from None
        if words and (cell is None or len(words) != 2 or words[0] not in ("-o", "--output")):
            raise UsageError(_USAGE)
        if cell is None:
            _show_holders()
            return
        try:
            self._start(Path(words[1]).expanduser() if words else None)
        except (MemprofError, OSError) as error:
            print(f"memprof: the cell runs untraced: {error}", file=sys.stderr)
        # Only a program that calls the magic by itself still has its code here.
        if cell.strip():
            self._shell.ex(self._shell.transform_cell(cell))

    def _scratch(self, name: str) -> Path:
        self._directory = self._directory or tempfile.TemporaryDirectory(prefix="memprof-")
        return Path(self._directory.name, name)

    def _start(self, output: Path | None) -> None:
        if self._trace:
            raise MemprofError("another %%memprof is tracing it")
        self._cells += 1
        path = (output or self._scratch(f"cell-{self._cells}.memprof")).absolute()
        meter = Meter.shared(with_probes=True)
        meter.read()
        # Running a cell again replaces its recording, but no other kind of file.
        if path.suffix == ".memprof":
            path.unlink(missing_ok=True)
        if error := meter.engine.request("record", path=str(path)):
            raise MemprofError(error)
        self._trace = meter, path
        # By then IPython has stored the cell's value or its traceback, so they get their own names.
        self._shell.events.register("post_run_cell", self._finish)

    def _finish(self, _result: object) -> None:
        self._shell.events.unregister("post_run_cell", self._finish)
        trace, self._trace = self._trace, None
        assert trace
        (meter, path), picture = trace, self._scratch("timeline.png")
        try:
            if error := meter.engine.request("stop_recording"):
                raise MemprofError(f"{path} is incomplete: {error}")
            print(_program.run("analyze", path, timeout=_TIMEOUT_SECONDS), end="")
            _program.run("plot", path, "-o", picture, *_PLOT_FLAGS, timeout=_TIMEOUT_SECONDS)
        except MemprofError as error:
            print(f"memprof: {error}", file=sys.stderr)
        else:
            display({"image/png": picture.read_bytes(), "text/plain": "<timeline>"}, raw=True)


def _show_holders() -> None:
    try:
        print(_holders.read()["text"], end="")
    except MemprofError as error:
        print(f"memprof: {error}", file=sys.stderr)
