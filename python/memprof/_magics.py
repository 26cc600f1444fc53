"""IPython's `%memprof` and `%%memprof`. Between their uses, nothing is traced."""

from __future__ import annotations

import ast
import shlex
import sys
import tempfile
from pathlib import Path
from types import CodeType
from typing import Any

from IPython.core import magic
from IPython.core.error import UsageError
from IPython.display import display

from . import _holders, _program
from ._meter import Meter
from ._program import MemprofError

_USAGE = "%memprof takes no arguments, and %%memprof only -o FILE, where it keeps the recording"
_PLOT_FLAGS = ["--kind=timeline", "--size=9x4"]
_TIMEOUT_SECONDS = 120


def register(shell: Any) -> None:
    # Where IPython has this, a semicolon at the cell's end hides its value, as in any other.
    getattr(magic, "output_can_be_silenced", id)(_Magic.memprof)
    shell.register_magic_function(_Magic(shell).memprof, "line_cell", "memprof")


class _Magic:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._directory: tempfile.TemporaryDirectory[str] | None = None
        self._trace: tuple[Meter, Path] | None = None
        self._cells = 0

    def memprof(self, line: str, cell: str | None = None) -> object:
        """Show who holds the GPU's memory, or what a cell does with it.

        `%memprof` names the variables that hold the memory now.

        `%%memprof [-o FILE]` traces the cell, and shows its report and its timeline. `-o` keeps
        the recording, for `memprof analyze` and `memprof plot`.
        """
        __tracebackhide__ = True
        words = shlex.split(line, comments=True)
        if words and (cell is None or len(words) != 2 or words[0] not in ("-o", "--output")):
            raise UsageError(_USAGE)
        if cell is None:
            _show_holders()
            return None
        body, value = self._compile(cell)
        try:
            self._start(Path(words[1]).expanduser() if words else None)
        except (MemprofError, OSError) as error:
            print(f"memprof: the cell runs untraced: {error}", file=sys.stderr)
        # Unlike `run_cell`, this lets an exception fail the cell, which stops "Run All".
        namespaces = self._shell.user_global_ns, self._shell.user_ns
        exec(body, *namespaces)
        return eval(value, *namespaces)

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

    def _compile(self, cell: str) -> tuple[CodeType, CodeType]:
        """Returns the cell's statements, and the expression whose value it shows."""
        __tracebackhide__ = True
        shell = self._shell
        # The blank lines keep the numbers of the editor, where `%%memprof` is line 1.
        blank = "\n" * (1 + cell[: len(cell) - len(cell.lstrip())].count("\n"))
        source = blank + shell.transform_cell(cell)
        name = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code="\n" + cell)
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename=name))
        has_value = tree.body and isinstance(tree.body[-1], ast.Expr)
        value = ast.Expression(tree.body.pop().value) if has_value else "None"
        return shell.compile(tree, name, "exec"), shell.compile(value, name, "eval")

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
