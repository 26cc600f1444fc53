import os

import pytest

from support import JOBS, TORCH
from support.browser import Browser
from support.lab import new_lab


def pytest_sessionstart():
    if os.geteuid() != 0:
        pytest.exit("these tests attach real probes, so they need root", returncode=1)


@pytest.fixture(scope="module", params=["preload", "ebpf"])
def capture(request):
    """Runs a test under each capture, which its lab then uses. Other tests have `auto`."""
    return request.param


@pytest.fixture(scope="module", params=["preload", pytest.param("ebpf", marks=pytest.mark.full)])
def slow_capture(request):
    """Like `capture`, but leaves eBPF to the full tier."""
    return request.param


@pytest.fixture
def lab(request):
    captures = {"capture", "slow_capture"} & set(request.fixturenames)
    with new_lab(*map(request.getfixturevalue, captures)) as lab:
        yield lab


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


@pytest.fixture(scope="session")
def leak():
    """One trace of a real leak, for the tests that only read it."""
    with new_lab() as lab:
        trace = lab.run(*TORCH, JOBS / "leaky_training.py", 40)
        trace.path = lab.recording
        yield trace


@pytest.fixture(scope="session")
def hostile_names():
    """A trace of a job whose names are markup, terminal escapes and formulas."""
    source = """
        def take():
            cuda.library.cuMemAlloc_v2(byref(c_uint64()), c_uint64(8 * MIB))
        cuda = Cuda()
        for name in ["</script><img src=x onerror=alert(1)>", "=1+1", "\\x1b[2J%{x}"]:
            names = {"co_name": name, "co_qualname": name, "co_filename": "/a.py"}
            take.__code__ = take.__code__.replace(**names)
            take()
        """
    with new_lab() as lab:
        lab.run(*lab.python(source), "\x1b]0;title\x07<b>")
        yield lab.recording
