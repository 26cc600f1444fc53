"""A user's tests. Each name says how pytest should end it, and they run in this order."""

import pytest
import torch
from kit import MIB, torch_bytes

no_leaks, peak = pytest.mark.memprof_no_leaks, pytest.mark.memprof_peak
cache, older = [], [torch_bytes(500 * MIB)]


@pytest.fixture(scope="session")
def weights():
    return torch_bytes(200 * MIB)


@pytest.fixture(scope="session")
def shared():
    return torch.ones(MIB, device="cuda", requires_grad=True)


@pytest.fixture
def model():
    return torch.nn.Linear(1024, 1024, bias=False, device="cuda")


@no_leaks
@peak("8 MiB")
def test_passed_first_matmul():
    before = torch.cuda.memory_allocated()
    x = torch.ones(1024, 1024, device="cuda")
    x @ x
    del x
    assert torch.cuda.memory_allocated() > before, "cuBLAS has kept its workspace"


@no_leaks
def test_failed_leak():
    older.clear()
    cache.append(torch_bytes(48 * MIB))


@no_leaks
def test_passed_fixtures(weights, model):
    model(torch.ones(8, 1024, device="cuda")).sum().backward()


@no_leaks
def test_failed_gradient(shared):
    shared.sum().backward()


@no_leaks
def test_passed_garbage():
    cycle = [torch_bytes(MIB)]
    cycle.append(cycle)


@no_leaks
def test_failed_by_itself():
    local = torch_bytes(MIB)
    raise KeyError(local.shape)


@no_leaks(ignore=["user_tests.cache"])
def test_passed_ignored():
    cache.append(torch_bytes(MIB))


@no_leaks(allow="1 MiB")
def test_passed_allowed():
    cache.append(torch_bytes(MIB))


@pytest.mark.xfail(strict=True)
@no_leaks
def test_skipped_known_leak():
    cache.append(torch_bytes(MIB))


@peak("100 MiB")
def test_passed_at_its_limit(weights):
    torch_bytes(100 * MIB)


@peak("100 MiB")
def test_failed_spike():
    kept = torch_bytes(40 * MIB)
    torch.empty(80 * MIB, dtype=torch.uint8, device=kept.device)  # Spikes.


class TestStyle:
    @no_leaks
    def test_failed_attribute(self):
        self.batch = torch_bytes(2 * MIB)


def test_passed_unmarked():
    cache.append(torch_bytes(30 * MIB))
