"""The section of pytest's summary that lists the tests' GPU memory."""

from __future__ import annotations

from collections import Counter
from typing import Any

import pytest

from . import sizes

_MAX_ROWS = 10


def write_summary(terminal: pytest.TerminalReporter, reports: list[Any]) -> None:
    lists_all = terminal.config.getoption("memprof")
    lines = _table(reports, terminal.verbosity > 0) if lists_all else []
    for report in reports:
        if size := report.memprof.get("native_bytes"):
            lines.append(
                f"{report.nodeid} left {sizes.text(size)} that no Python object holds, such as"
                " cuBLAS's workspace. It is not counted."
            )
    if lines:
        terminal.section("GPU memory")
        for line in lines:
            terminal.line(line)


def _table(reports: list[Any], is_verbose: bool) -> list[str]:
    rows = [it for it in reports if it.memprof.get("peak_bytes")]
    rows.sort(key=lambda it: (-it.memprof["peak_bytes"], it.nodeid))
    most_left = sorted(rows, key=lambda it: -it.memprof.get("left_bytes", 0))[:_MAX_ROWS]
    leaving = {it.nodeid for it in most_left if it.memprof.get("left_bytes")}
    shown = [it for i, it in enumerate(rows) if is_verbose or i < _MAX_ROWS or it.nodeid in leaving]

    lines = [f"{'Peak':>10}  {'Left':>10}  Test"] if rows else []
    for report in shown:
        peak, left = report.memprof["peak_bytes"], report.memprof.get("left_bytes")
        left_text = "n/a" if left is None else sizes.text(left)
        lines.append(f"{sizes.text(peak):>10}  {left_text:>10}  {report.nodeid}")
    if len(shown) < len(rows):
        lines.append(f"{_tests(len(rows) - len(shown))} took less. -v lists all.")
    if idle := sum(it.memprof.get("peak_bytes") == 0 for it in reports):
        lines.append(f"{_tests(idle)} allocated no GPU memory.")
    for reason, count in Counter(filter(None, (it.memprof["unknown"] for it in reports))).items():
        lines.append(f"{_tests(count)} could not be measured: {reason}.")
    return lines


def _tests(count: int) -> str:
    return "1 test" if count == 1 else f"{count} tests"
