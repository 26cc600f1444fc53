"""Finding the binary, and the life of the `memprof serve` child."""

import os
import queue
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import memprof
from fakes import FakeMemprof
from memprof import MemprofError, _engine, _program
from memprof._engine import Engine
from memprof._ticker import Ticker


def test_a_missing_binary_is_an_error_that_gives_the_fix() -> None:
    with pytest.raises(MemprofError, match=r"is missing\. Install the wheel, or put it on PATH"):
        memprof.get_system_info()


def test_the_wheels_binary_is_preferred_to_the_one_on_path(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    FakeMemprof(tmp_path / "bin")
    installed = FakeMemprof(tmp_path / "venv/bin")
    record = tmp_path / "venv/lib/memprof-0.1.0.dist-info/RECORD"
    record.parent.mkdir(parents=True)
    record.write_text("../bin/memprof,,\n")
    monkeypatch.syspath_prepend(tmp_path / "venv/lib")

    assert _program.path() == str(installed.path)


def test_a_failed_command_raises_its_message_without_the_prefix(fake: FakeMemprof) -> None:
    fake.fail("memprof: error: the file is damaged")

    with pytest.raises(MemprofError, match=r"^the file is damaged$"):
        _program.run("info")


def test_the_engine_traces_this_process_and_exchanges_json(fake: FakeMemprof) -> None:
    fake.respond("failure", "/bundles/1")

    assert Engine("--interval", 0.5).request("failure", gpu=3) == "/bundles/1"
    assert fake.commands() == [["serve", "--pid", str(os.getpid()), "--interval", "0.5"]]
    assert fake.requests("failure") == [{"op": "failure", "gpu": 3}]


def test_an_interrupted_requests_response_is_not_given_to_the_next_request(
    fake: FakeMemprof, monkeypatch: pytest.MonkeyPatch
) -> None:
    def interrupt() -> bytes:
        raise KeyboardInterrupt

    fake.respond("tick", "first")
    fake.respond("failure", "second")
    engine = Engine()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine, "_receive", interrupt)
        engine.request("tick")

    assert engine.request("failure") == "second"


def test_every_request_to_a_dead_engine_raises_its_last_error(fake: FakeMemprof) -> None:
    engine = Engine()
    fake.fail("no space left")

    for _ in range(2):
        with pytest.raises(MemprofError, match="memprof has stopped: no space left"):
            engine.request("read")


def test_an_engine_that_hangs_is_killed_and_the_next_profiler_gets_another(
    fake: FakeMemprof, monkeypatch: pytest.MonkeyPatch
) -> None:
    first = memprof.GPUMemoryProfiler()
    fake.hang()
    with monkeypatch.context() as patch:
        patch.setattr(_engine, "_TIMEOUT_SECONDS", 1)
        for _ in range(2):
            with pytest.raises(MemprofError, match="it gave no answer in 1 s"):
                first.take_snapshot()
    assert first._meter.engine._child.wait() == -signal.SIGKILL

    fake.path.with_name("hangs").unlink()
    assert memprof.GPUMemoryProfiler().take_snapshot().rss == 70 << 20


def test_the_child_exits_when_the_engine_is_dropped(fake: FakeMemprof) -> None:
    engine = Engine()
    child = engine._child
    assert child.poll() is None

    del engine

    assert child.returncode == 0


def test_a_forked_child_starts_its_own_engine_and_the_parents_survives(fake: FakeMemprof) -> None:
    source = """if True:
        import os, memprof
        profiler = memprof.GPUMemoryProfiler()
        if (child := os.fork()) == 0:
            profiler.take_snapshot()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        profiler.take_snapshot()
        print(os.getpid(), child)
        """
    env = os.environ | {"PYTHONPATH": str(Path(memprof.__file__).parent.parent)}

    pids = subprocess.check_output([sys.executable, "-Bc", source], env=env, text=True).split()

    assert [command[:3] for command in fake.commands()] == [["serve", "--pid", it] for it in pids]


def test_a_ticker_repeats_until_its_own_callback_stops_it() -> None:
    handoff: queue.Queue[Ticker] = queue.Queue()
    ticks = []

    def tick() -> None:
        ticks.append(threading.current_thread().name)
        if len(ticks) == 3:
            handoff.get().stop()

    handoff.put(ticker := Ticker(1e-6, tick))
    ticker._thread.join()

    assert ticks == ["memprof"] * 3


def test_a_ticker_warns_once_and_ends_when_memprof_stops() -> None:
    def tick() -> None:
        raise MemprofError("memprof has stopped")

    with pytest.warns(RuntimeWarning) as caught:
        Ticker(1e-6, tick)._thread.join()

    assert [str(warning.message) for warning in caught] == ["memprof has stopped"]
