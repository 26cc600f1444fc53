"""What the trainers' callbacks share: the figures, their way to rank 0, and the failures."""

from __future__ import annotations

import copy
import pickle
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest

from fakes import MIB, FakeMemprof
from memprof import _figures, _ranks
from memprof._figures import Devices
from memprof._lightning import LightningHooks
from memprof._ranks import Exchange
from memprof._training import EVALUATE, TRAIN, Monitor, MonitorOwner

PEAK = "memprof/peak_allocated_mib"


class Store(dict[str, str]):
    """The part of `torch.distributed.Store` that is used. A real `get` would wait for its key."""

    set, get = dict.__setitem__, dict.__getitem__  # type: ignore[assignment]

    def check(self, keys: list[str]) -> bool:
        return all(key in self for key in keys)


def gpu(peak: int, reserved: int = 0, name: str = "cuda:0") -> Devices:
    return {name: {"peak_allocated": peak * MIB, "reserved": reserved * MIB}}


def test_each_phase_keeps_its_own_peak_until_it_is_taken(fake: FakeMemprof) -> None:
    fake.set_memory(allocated=MIB, reserved=8 * MIB, used=9 * MIB, is_exact=True)
    monitor = Monitor("out", is_on_gpu=True)
    for peak, next_phase in [(5, EVALUATE), (7, TRAIN), (3, EVALUATE)]:
        fake.set_memory(peak=peak * MIB)
        monitor.enter(next_phase)

    levels = {"memprof/reserved_mib": 8, "memprof/used_mib": 9}
    assert monitor.take(TRAIN, 1) == {PEAK: 5} | levels
    assert [monitor.take(EVALUATE, 1)[PEAK] for _ in range(2)] == [7, 1]
    assert monitor.take(TRAIN, 2) == {}
    monitor.close()


@pytest.mark.parametrize(
    ("known", "logged"),
    [
        ({"used": MIB}, ["used"]),
        ({"allocated": MIB, "reserved": MIB}, ["sampled_peak_allocated", "reserved"]),
        ({"allocated": 0, "reserved": 0, "used": MIB}, []),
    ],
    ids=["no pool", "not traced", "a bare context"],
)
def test_an_unknown_figure_is_left_out_and_a_sampled_peak_says_so(
    fake: FakeMemprof, known: dict[str, int], logged: list[str]
) -> None:
    fake.set_memory("cuda:0", None, is_exact=False, **known)
    monitor = Monitor("out", is_on_gpu=True)

    assert monitor.take(TRAIN, 1) == {f"memprof/{name}_mib": 1 for name in logged}
    monitor.close()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_installed", [False, True])
def test_a_missing_or_dead_engine_costs_one_warning(
    tmp_path: Path, caplog: pytest.LogCaptureFixture, is_installed: bool
) -> None:
    fake = FakeMemprof(tmp_path / ("bin" if is_installed else "elsewhere"))
    monitor = Monitor("out", is_on_gpu=True)
    fake.fail("it crashed")
    for step in range(2):
        monitor.enter(EVALUATE)
        monitor.end_step()
        assert monitor.take(TRAIN, step) == {}
    monitor.close()

    (message,) = caplog.messages
    assert ("it crashed" if is_installed else "program is missing") in message


def test_a_directory_that_cannot_be_written_costs_only_the_post_mortem(
    fake: FakeMemprof, caplog: pytest.LogCaptureFixture
) -> None:
    fake.respond("watch", "cannot write in /out")
    fake.set_memory(allocated=MIB, is_exact=True)
    monitor = Monitor("/out", is_on_gpu=True)

    assert monitor.take(TRAIN, 1) == {PEAK: 1}
    assert caplog.messages == ["memprof: an OOM will leave no post-mortem: cannot write in /out"]
    monitor.close()


def test_a_copy_of_a_running_callback_has_no_engine(fake: FakeMemprof) -> None:
    owner = MonitorOwner()
    owner._start("s3://bucket/run", is_on_gpu=True)

    assert owner._monitor and fake.requests("watch")[0]["directory"] == str(Path.cwd())
    assert [copy.deepcopy(owner)._monitor, pickle.loads(pickle.dumps(owner))._monitor] == [None] * 2
    owner._stop()
    assert fake.requests("check") == [{"op": "check", "is_last": True}]


def test_an_interrupted_run_does_not_keep_the_engine_past_the_next(fake: FakeMemprof) -> None:
    interrupted = weakref.ref(Monitor("out", is_on_gpu=True))
    assert interrupted(), "it is kept for its post-mortem"

    Monitor("out", is_on_gpu=True).close()
    assert interrupted() is None


def test_a_trainer_whose_internals_have_changed_costs_one_warning(
    fake: FakeMemprof, caplog: pytest.LogCaptureFixture
) -> None:
    strategy = SimpleNamespace(root_device=SimpleNamespace(type="cuda"))
    hooks, trainer = LightningHooks(), SimpleNamespace(default_root_dir=".", strategy=strategy)
    hooks.setup(trainer, None, stage="fit")
    for hook in [hooks.on_train_batch_end] * 2 + [hooks.on_validation_end, hooks.on_train_end]:
        hook(trainer, None)

    (message,) = caplog.messages
    assert "fit_loop" in message and fake.requests("check") == [{"op": "check", "is_last": True}]


def test_several_gpus_give_their_highest_figures_and_a_few_also_their_own() -> None:
    def peaks(ranks: dict[int, Devices], world_size: int) -> dict[str, float]:
        metrics = _figures.metrics(ranks, world_size)
        return {name.split("/")[1]: it for name, it in metrics.items() if "peak" in name}

    pair = gpu(1) | gpu(2, name="cuda:1")
    assert peaks({0: pair}, 1) == {"peak_allocated_mib": 2, "cuda0": 1, "cuda1": 2}
    own = {"rank0": 3, "rank1_cuda0": 1, "rank1_cuda1": 2}
    assert peaks({0: gpu(3), 1: pair, 2: {}}, 3) == {"peak_allocated_mib": 3} | own
    many = {rank: gpu(9 if rank == 11 else 1) for rank in range(17)}
    assert peaks(many, 17) == {"peak_allocated_mib": 9, "peak_rank": 11}


def test_a_late_ranks_spike_is_in_the_next_log(
    monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    monkeypatch.setattr(_ranks, "_WAIT_SECONDS", 0)
    store = Store()
    first, second = Exchange(store, 0, 2), Exchange(store, 1, 2)

    assert first.gather(TRAIN, 1, gpu(1)) == {0: gpu(1)}
    for phase, step, devices in [
        (TRAIN, 1, gpu(9, reserved=10)),
        (EVALUATE, 1, gpu(20)),
        (TRAIN, 2, gpu(2, reserved=4)),
        (TRAIN, 3, gpu(3)),
    ]:
        second.gather(phase, step, devices)
    assert first.gather(EVALUATE, 1, {})[1] == gpu(20)
    assert [first.gather(TRAIN, step, {})[1] for step in (2, 3)] == [gpu(9, reserved=4), gpu(3)]
    (message,) = caplog.messages
    assert "rank 1 has sent no figures for step 1" in message


def test_a_rank_without_the_callback_is_waited_for_once(monkeypatch: pytest.MonkeyPatch) -> None:
    sleeps: list[float] = []
    clock = SimpleNamespace(sleep=sleeps.append, monotonic=lambda: len(sleeps))
    monkeypatch.setattr(_ranks, "time", clock)
    exchange = Exchange(Store(), 0, 2)

    for step in range(3):
        assert exchange.gather(TRAIN, step, gpu(1)) == {0: gpu(1)}
        assert len(sleeps) == _ranks._WAIT_SECONDS


def test_a_broken_store_leaves_rank_0_its_own_figures(
    fake: FakeMemprof, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    def check(_keys: list[str]) -> bool:
        raise ConnectionError("reset by peer")

    distributed = SimpleNamespace(
        distributed_c10d=SimpleNamespace(_get_default_store=lambda: SimpleNamespace(check=check)),
        is_available=lambda: True,
        is_initialized=lambda: True,
        get_rank=lambda: 0,
        get_world_size=lambda: 2,
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", distributed)
    fake.set_memory(allocated=MIB, is_exact=True)
    monitor = Monitor("out", is_on_gpu=True)

    assert [monitor.take(TRAIN, step) for step in range(2)] == [{PEAK: 1}] * 2
    (message,) = caplog.messages
    assert "reset by peer" in message
    monitor.close()
