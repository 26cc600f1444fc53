"""The pytest plugin, in a pytest of its own."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import pytest

import pytest_memprof
from fakes import MIB, FakeMemprof
from pytest_memprof import sizes


def run_pytest(markers: str, *flags: str, body: str = "pass") -> tuple[int, str]:
    source = f"import sys, threading, pytest\n{markers}\ndef test_it():\n    {body}\n"
    Path("test_it.py").write_text(source)
    env = os.environ | {"PYTHONPATH": str(Path(pytest_memprof.__file__).parent.parent)}
    command = [sys.executable, "-Bm", "pytest", "-p", "pytest_memprof", "--strict-markers", *flags]
    finished = subprocess.run(command, env=env, capture_output=True, text=True)
    return finished.returncode, finished.stdout


def leave(fake: FakeMemprof, path: str | None, **fields: object) -> None:
    left = {"path": path, "bytes": MIB, "blocks": 2, "line": None}
    usage = {"device": "cuda:0", "peak_bytes": MIB, "lines_at_peak": [], "native_bytes": 0}
    fake.respond("new_blocks", {"unknown": None, "devices": [usage | {"left": [left]}]} | fields)


@pytest.mark.parametrize(
    ("markers", "flags"),
    [("", []), ("@pytest.mark.memprof_peak(0)", ["--no-memprof", "--memprof"])],
)
def test_it_does_nothing_unless_it_is_asked(
    fake: FakeMemprof, markers: str, flags: list[str]
) -> None:
    body = "assert 'memprof' not in sys.modules and threading.active_count() == 1"
    code, output = run_pytest(markers, *flags, body=body)

    assert (code, fake.commands()) == (0, []) and "GPU memory" not in output


@pytest.mark.parametrize("marker", ["memprof_peak('1 GiB')", "memprof_no_leaks"])
@pytest.mark.parametrize("reason", ["program is missing", "no GPU", "it crashed", "were lost"])
def test_no_data_passes_no_budget(tmp_path: Path, marker: str, reason: str) -> None:
    fake = FakeMemprof(tmp_path / ("elsewhere" if reason == "program is missing" else "bin"))
    fake.set_node(gpus=0 if reason == "no GPU" else 1)
    fake.respond("new_blocks", {"unknown": "events were lost", "devices": []})
    if reason == "it crashed":
        fake.fail(reason)
    code, output = run_pytest(f"@pytest.mark.{marker}")

    assert code == 1 and "1 failed" in output and reason in output and "--no-memprof" in output


def test_a_test_with_no_budget_passes_unmeasured_and_the_summary_says_so(fake: FakeMemprof) -> None:
    fake.set_node(gpus=0)
    code, output = run_pytest("", "--memprof")

    assert code == 0 and "1 test could not be measured: no GPU is visible." in output


def test_a_leftover_whose_holder_is_unknown_is_not_ignored(fake: FakeMemprof) -> None:
    leave(fake, None, walk_failure="reading the heap timed out")
    code, output = run_pytest("@pytest.mark.memprof_no_leaks(ignore='')")

    assert code == 1 and "1.0 MiB  (not named)  (2 blocks on cuda:0)" in output
    assert "Not every holder is named: reading the heap timed out." in output
    assert sum(bool(it["with_walk"]) for it in fake.requests("new_blocks")) == 3


def test_what_a_failed_subtest_holds_is_no_leak(fake: FakeMemprof) -> None:
    leave(fake, "traceback")
    fixture = "@pytest.fixture(autouse=True)\ndef _(subtests): global SUB; SUB = subtests\n"
    markers = fixture + "@pytest.mark.memprof_no_leaks"
    code, output = run_pytest(markers, body="with SUB.test(): assert False")

    assert code == 1 and "1 failed subtest" in output and "GPU memory behind" not in output


def test_a_test_within_its_budget_costs_no_walk(fake: FakeMemprof) -> None:
    leave(fake, None)

    assert run_pytest("@pytest.mark.memprof_no_leaks('1 MiB')")[0] == 0
    assert {it["with_walk"] for it in fake.requests("new_blocks")} == {False}


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ("memprof_peak", "memprof_peak: missing a required argument: 'limit'"),
        ("memprof_peak('lots')", "memprof_peak: 'lots' is not a size"),
        ("memprof_no_leaks(alow=1)", "unexpected keyword argument 'alow'"),
    ],
)
def test_a_wrong_marker_fails_its_test(fake: FakeMemprof, marker: str, message: str) -> None:
    code, output = run_pytest(f"@pytest.mark.{marker}")

    assert code == 1 and message in output


def test_sizes_have_the_units_of_the_command_line() -> None:
    given = ["2 GiB", "2gb", "1.5KiB", "7", 7, 1e3, "3 M"]
    assert list(map(sizes.parse, given)) == [2 << 30, 2 * 10**9, 1536, 7, 7, 1000, 3 * 10**6]
    for wrong in [-1, "-1 MiB", None, True, "", float("nan"), "1 GiBs"]:
        with pytest.raises(ValueError, match="is not a size"):
            sizes.parse(wrong)
