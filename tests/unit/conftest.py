"""Tests of the Python package's own logic. They need no privilege, PyTorch or memprof build."""

import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import pytest

import memprof
import tfmemprof.context_profiler
from fakes import FakeCuda, FakeMemprof
from memprof import _engine, _meter, _program


@pytest.fixture(autouse=True)
def isolate(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Gives each test its own directory, and resets the package's global state after it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for variable in ["CUDA_VISIBLE_DEVICES", "MEMPROF_WATCHDOG"]:
        monkeypatch.delenv(variable, raising=False)
    yield
    for engine in list(_engine._engines):
        engine.close()
    _meter._shared.clear()
    _program.path.cache_clear()
    memprof.set_global_profiler(None)
    tfmemprof.context_profiler.set_global_profiler(None)


@pytest.fixture
def fake(tmp_path: Path) -> FakeMemprof:
    fake = FakeMemprof(tmp_path / "bin")
    assert _program.path() == str(fake.path), "run these tests where the wheel is not installed"
    return fake


@pytest.fixture
def cuda(monkeypatch: pytest.MonkeyPatch) -> FakeCuda:
    cuda = FakeCuda()
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    return cuda
