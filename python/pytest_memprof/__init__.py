"""memprof's pytest plugin. Until `--memprof` or a marker asks for it, it imports nothing more."""

from __future__ import annotations

import pytest

PEAK, NO_LEAKS = "memprof_peak", "memprof_no_leaks"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("memprof", "GPU memory")
    group.addoption(
        "--memprof",
        action="store_true",
        help="Measure every test's GPU memory, and list the largest peaks and leftovers",
    )
    group.addoption(
        "--no-memprof",
        action="store_true",
        help="Measure nothing and ignore memprof's markers, as on a machine with no GPU",
    )


def pytest_configure(config: pytest.Config) -> None:
    for line in [
        f"{PEAK}(limit): fail if the test's own tensors ever take more of a GPU, as in '2 GiB'",
        f"{NO_LEAKS}(allow=0, ignore=[]): fail if the test leaves more than `allow` on the GPUs,"
        " apart from the holders whose paths start with one of `ignore`",
    ]:
        config.addinivalue_line("markers", line)


def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    if config.getoption("no_memprof") or config.pluginmanager.has_plugin("memprof-runner"):
        return
    if config.getoption("memprof") or any(map(is_marked, session.items)):
        from .runner import Runner

        config.pluginmanager.register(Runner(), "memprof-runner")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    # Under xdist this process runs no test, and has only the workers' reports.
    reports = [it for group in terminalreporter.stats.values() for it in group]
    if measured := [it for it in reports if hasattr(it, "memprof")]:
        from .summary import write_summary

        write_summary(terminalreporter, measured)


def is_marked(item: pytest.Item) -> bool:
    return any(map(item.get_closest_marker, [PEAK, NO_LEAKS]))
