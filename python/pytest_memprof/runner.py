"""Runs tests under the engine, and fails those that are over their budgets."""

from __future__ import annotations

import gc
import re
from collections.abc import Generator
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from memprof import _devices
from memprof._meter import Meter
from memprof._program import MemprofError

from . import is_marked
from .budget import Budget, Usage

# Another thread can change the heap during a walk, which then cannot rule a holder out.
_MAX_WALKS = 3
# A user's names for the paths by which pytest keeps a fixture's value and a test's instance.
_ALIASES = {
    r"^.*\['(\w+)'\]\[[\d*]+\]\.cached_result\[0\]": r"<fixture \1>",
    r"^\w+ → (\S+\.)?(item|node)\._instance\b": "self",
}


class Runner:
    def __init__(self) -> None:
        self._meter: Meter | None = None
        #: The test that is being measured, and the reports of its current attempt.
        self._item: pytest.Item | None = None
        self._reports: list[pytest.TestReport] = []
        #: How many fixtures of a wider scope are being set up.
        self._shared_fixtures = 0
        #: Why the current test has no figures.
        self._unknown: str | None = None
        self._walk_failure: str | None = None

    # Another plugin that takes this hook could log a pass before the test has been judged.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        """pytest keeps a test's fixtures until after its teardown, so the reports wait for that."""
        if not (item.config.getoption("memprof") or is_marked(item)):
            return None
        self._item = item
        # pytest-rerunfailures holds the reports back too.
        reruns = item.config.pluginmanager.get_plugin("rerunfailures")
        if not (reruns and reruns.pytest_runtest_protocol(item=item, nextitem=nextitem)):
            item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
            for report in runtestprotocol(item, log=False, nextitem=nextitem):
                item.ihook.pytest_runtest_logreport(report=report)
            item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        self._item = None
        return True

    def pytest_runtest_logstart(self) -> None:
        if self._item:
            self._start()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        outcome = yield
        if self._item and not outcome.excinfo:
            self._reports.append(outcome.get_result())

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A verdict comes too late for a rerun, in which a cache that is now full would pass."""
        # Subtests are logged before the teardown.
        is_over = self._reports and self._reports[-1].when == "teardown"
        if self._item and is_over and report.when == "call" and str(report.outcome) != "rerun":
            self._judge(self._item, report)

    def pytest_runtest_logfinish(self) -> None:
        if self._item:
            self._reports.clear()
            self._request("unfollow")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, None, None]:
        """What a fixture shares between tests is not charged to the first that uses it."""
        is_shared = self._item and fixturedef.scope != "function"
        if is_shared:
            self._shared_fixtures += 1
            self._request("pause", is_paused=True)
        yield
        if is_shared:
            self._shared_fixtures -= 1
            self._request("pause", is_paused=self._shared_fixtures > 0)

    def pytest_unconfigure(self) -> None:
        self._meter = None

    def _start(self) -> None:
        self._unknown = None
        try:
            if not (self._meter and self._meter.engine.is_running):
                self._meter = Meter.shared(with_probes=True)
            if self._meter.read().device(None) == _devices.HOST:
                self._unknown = "no GPU is visible"
        except (MemprofError, OSError) as error:
            self._unknown = str(error)
        self._request("follow")

    def _request(self, op: str, **fields: object) -> Any:
        """Returns None once the test's figures are unknown."""
        try:
            return (
                None
                if self._unknown or not self._meter
                else self._meter.engine.request(op, **fields)
            )
        except MemprofError as error:
            self._unknown = str(error)
            return None

    def _usage(self, with_walk: bool = False) -> list[Usage]:
        response = self._request("new_blocks", with_walk=with_walk) or {}
        self._unknown = self._unknown or response["unknown"]
        self._walk_failure = response.get("walk_failure")
        devices = list(response.get("devices", []))
        for named in (it for device in devices for it in device["left"] if it["path"]):
            for pattern, alias in _ALIASES.items():
                named["path"] = re.sub(pattern, alias, named["path"])
        return devices

    def _judge(self, item: pytest.Item, call: pytest.TestReport) -> None:
        # The traceback of a failure, even a subtest's, holds the test's variables. That is no leak.
        has_passed = not call.skipped and all(
            _is_strict_xpass(it) for it in self._reports if it.failed
        )
        teardown = self._reports[-1]
        try:
            budget = Budget.of(item)
        except ValueError as error:
            return _fail(call, str(error)) if has_passed else None
        devices = self._usage()
        if has_passed and any(it["left"] for it in devices):
            gc.collect()
            devices = self._usage()
        # Only a walk tells a library's workspace from a leak, but it takes about half a second.
        for _ in range(_MAX_WALKS if has_passed else 0):
            has_unnamed = any(it["path"] is None for one in devices for it in one["left"])
            if has_unnamed and budget.breaches(devices):
                devices = self._usage(with_walk=True)

        figures: dict[str, object] = {"unknown": self._unknown}
        if not self._unknown:
            figures["peak_bytes"] = max((it["peak_bytes"] for it in devices), default=0)
            teardown.user_properties.append(("memprof_peak_bytes", figures["peak_bytes"]))
            if has_passed:
                figures["left_bytes"] = sum(it["bytes"] for one in devices for it in one["left"])
                figures["native_bytes"] = sum(it["native_bytes"] for it in devices)
        vars(call)["memprof"] = figures

        if not has_passed or budget == Budget():
            return
        if self._unknown:
            advice = "Where that is expected, skip the test or give --no-memprof"
            _fail(call, f"The test's GPU memory could not be measured: {self._unknown}. {advice}.")
        elif breaches := budget.breaches(devices):
            if self._walk_failure and any(not it["path"] for one in devices for it in one["left"]):
                breaches.append(f"Not every holder is named: {self._walk_failure}.")
            _fail(call, "\n\n".join(breaches))


def _is_strict_xpass(report: pytest.TestReport) -> bool:
    return isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS(strict)]")


def _fail(report: pytest.TestReport, message: str) -> None:
    if _is_strict_xpass(report):
        report.wasxfail = str(report.longrepr).removeprefix("[XPASS(strict)]").strip()
    report.outcome = "skipped" if hasattr(report, "wasxfail") else "failed"
    report.longrepr = message
