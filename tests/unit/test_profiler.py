"""`GPUMemoryProfiler`'s arithmetic, and the global profiler."""

from __future__ import annotations

import weakref
from typing import Any

import pytest

import memprof
from fakes import MIB, NEVER, FakeMemprof
from memprof import CPUMemoryProfiler, GPUMemoryProfiler, MemprofError, context_profiler


def pick(mapping: dict[str, Any], expected: dict[str, Any]) -> dict[str, Any]:
    return {key: mapping[key] for key in expected}


@pytest.fixture
def profiler(fake: FakeMemprof) -> GPUMemoryProfiler:
    fake.set_memory(allocated=100, reserved=200, used=500, allocations=10, frees=4, is_exact=True)
    return GPUMemoryProfiler()


def test_a_result_has_the_change_and_the_peak_between_its_readings(
    fake: FakeMemprof, profiler: GPUMemoryProfiler
) -> None:
    def step(allocated: int, func: str) -> None:
        assert func == "the function's own argument"
        fake.set_memory(allocated=allocated, reserved=1000, allocations=17, frees=9, peak=800)

    result = profiler.profile_function(step, 350, func="the function's own argument")

    assert profiler.results == [result] and result.function_name == "step"
    assert (result.memory_allocated, result.memory_freed, result.memory_diff()) == (250, 0, 250)
    assert (result.tensors_created, result.tensors_deleted) == (7, 5)
    assert (result.peak_memory_usage(), result.peak_is_exact) == (800, True)
    assert [
        (it.operation, it.allocated_memory, it.reserved_memory, it.inactive_memory, it.rss)
        for it in (result.memory_before, result.memory_peak, result.memory_after)
    ] == [
        ("before_step", 100, 200, 100, 70 * MIB),
        ("peak_step", 800, 1000, 200, 70 * MIB),
        ("after_step", 350, 1000, 650, 70 * MIB),
    ]


def test_a_net_release_counts_as_freed_and_peaks_at_the_start(
    fake: FakeMemprof, profiler: GPUMemoryProfiler
) -> None:
    result = profiler.profile_function(fake.set_memory, allocated=30)

    assert (result.memory_allocated, result.memory_freed, result.memory_diff()) == (0, 70, -70)
    assert result.peak_memory_usage() == 100


def test_a_functions_value_lives_until_the_memory_is_read(
    fake: FakeMemprof, profiler: GPUMemoryProfiler
) -> None:
    class Tensor:
        def __init__(self) -> None:
            fake.set_memory(allocated=400)
            weakref.finalize(self, fake.set_memory, allocated=100)

    assert profiler.profile_function(Tensor).memory_allocated == 300
    assert profiler.take_snapshot().allocated_memory == 100


def test_a_peak_counts_in_the_enclosing_context_and_not_in_the_next(
    fake: FakeMemprof, profiler: GPUMemoryProfiler
) -> None:
    with profiler.profile_context("outer"):
        with profiler.profile_context("spike"):
            fake.set_memory(peak=900)
        with profiler.profile_context("calm"):
            fake.set_memory(allocated=150)

    peaks = [(it.function_name, it.peak_memory_usage()) for it in profiler.results]
    assert peaks == [("spike", 900), ("calm", 150), ("outer", 900)]


def test_profilers_share_an_engine_and_do_not_take_each_others_peaks(
    fake: FakeMemprof, profiler: GPUMemoryProfiler
) -> None:
    other = GPUMemoryProfiler()
    with profiler.profile_context():
        fake.set_memory(peak=900)
        other.take_snapshot()

    assert profiler.results[0].peak_memory_usage() == 900
    assert len(fake.commands()) == 1 and fake.flags()["level"] == "tensor"


def test_a_block_that_raises_is_still_measured(
    fake: FakeMemprof, profiler: GPUMemoryProfiler
) -> None:
    with pytest.raises(KeyError), profiler.profile_context("failing"):
        fake.set_memory(allocated=160)
        raise KeyError

    assert [(it.function_name, it.memory_allocated) for it in profiler.results] == [("failing", 60)]


def test_the_summary_adds_up_the_calls(fake: FakeMemprof, profiler: GPUMemoryProfiler) -> None:
    for name, peak, allocated in [("load", 500, 400), ("load", 700, 500), ("drop", 500, 200)]:
        with profiler.profile_context(name):
            fake.set_memory(allocated=allocated, peak=peak)
    summary = profiler.get_summary()

    expected: dict[str, Any] = {
        "device": "cuda:0",
        "total_functions_profiled": 2,
        "total_function_calls": 3,
        "total_memory_allocated": 400,
        "total_memory_freed": 300,
        "net_memory_change": 100,
        "peak_memory_usage": 700,
        "baseline_memory_usage": 100,
        "current_memory_usage": 200,
        "memory_change_from_baseline": 100,
        # The mean of the levels before and after each call: 100, 400, 400, 500, 500 and 200.
        "average_memory_mb": 350 / MIB,
        "measure": "allocated",
        "peaks": "exact",
    }
    assert pick(summary, expected) == expected and "message" not in summary
    expected = {
        "call_count": 2,
        "total_memory_allocated": 400,
        "avg_memory_allocated": 200,
        "peak_memory": 700,
    }
    assert pick(summary["function_summaries"]["load"], expected) == expected


def test_a_peak_between_calls_counts_only_if_there_are_snapshots(
    fake: FakeMemprof, profiler: GPUMemoryProfiler
) -> None:
    profiler.profile_function(fake.set_memory, peak=300)
    fake.set_memory(peak=900)
    assert profiler.get_summary()["peak_memory_usage"] == 300

    profiler.take_snapshot()
    assert profiler.get_summary()["peak_memory_usage"] == 900


def test_clearing_the_results_resets_the_baseline_and_the_peak(
    fake: FakeMemprof, profiler: GPUMemoryProfiler
) -> None:
    profiler.profile_function(fake.set_memory, allocated=300, peak=900)
    profiler.take_snapshot()
    profiler.clear_results()

    expected = {
        "baseline_memory_usage": 300,
        "peak_memory_usage": 300,
        "total_function_calls": 0,
        "snapshots_collected": 0,
        "message": "No function or context has been profiled",
    }
    assert pick(profiler.get_summary(), expected) == expected


def test_monitoring_takes_a_snapshot_at_each_end(
    fake: FakeMemprof, profiler: GPUMemoryProfiler
) -> None:
    with profiler:
        profiler.start_monitoring(NEVER)
        profiler.start_monitoring(NEVER)
        assert profiler.get_summary()["monitoring_active"]
        fake.set_memory(allocated=250, peak=600)

    levels = [(it.allocated_memory, it.max_memory_allocated) for it in profiler.snapshots]
    assert levels == [(100, 100), (250, 600)]
    assert not profiler.get_summary()["monitoring_active"]


@pytest.mark.parametrize("interval", [0, -1, float("nan"), float("inf")])
def test_a_bad_interval_starts_nothing(profiler: GPUMemoryProfiler, interval: float) -> None:
    with pytest.raises(ValueError, match="Give a positive number of seconds"):
        profiler.start_monitoring(interval)

    assert profiler.snapshots == []


def test_where_allocated_is_unknown_used_is_reported_as_sampled(fake: FakeMemprof) -> None:
    fake.set_memory(used=300, is_exact=True)
    profiler = GPUMemoryProfiler()
    result = profiler.profile_function(fake.set_memory, used=450)

    assert (result.memory_allocated, result.memory_after.reserved_memory) == (150, 450)
    expected = {"measure": "used", "peaks": "sampled", "peak_memory_usage": 450}
    assert pick(profiler.get_summary(), expected) == expected


def test_the_constructors_options_decide_what_is_collected(fake: FakeMemprof) -> None:
    fake.set_memory(allocated=100, allocations=1)
    profiler = GPUMemoryProfiler(None, False, track_cpu_memory=False, collect_stack_traces=True)
    result = profiler.profile_function(fake.set_memory, allocations=5)

    assert fake.flags()["level"] == "counters"
    assert (result.tensors_created, result.memory_after.cpu_memory) == (0, 0)
    assert __file__ in (result.memory_after.stack_trace or "")


def test_a_profiler_stays_on_the_first_gpu_that_the_process_uses(fake: FakeMemprof) -> None:
    profiler = GPUMemoryProfiler()
    first = profiler.profile_function(fake.set_memory, "cuda:1", allocated=40)
    second = profiler.profile_function(fake.set_memory, "cuda:0", allocated=999)

    assert (profiler.device, second.memory_after.device_id) == ("cuda:1", 1)
    assert (first.memory_allocated, second.memory_allocated) == (40, 0)


def test_a_gpu_that_the_node_lacks_is_rejected(fake: FakeMemprof) -> None:
    with pytest.raises(ValueError, match=r"no cuda:5 here\. The devices are cuda:0, cuda:1, cpu"):
        GPUMemoryProfiler(5)


@pytest.mark.parametrize(("sees_tensors", "change"), [(True, 5 * MIB), (False, 20 * MIB)])
def test_with_no_gpu_host_tensors_are_measured_or_else_rss(
    fake: FakeMemprof, sees_tensors: bool, change: int
) -> None:
    fake.set_node(gpus=0, sees_host_tensors=sees_tensors)
    with memprof.profile_context() as profiler:
        fake.set_memory("cpu", used=90 * MIB, **{"allocated": 5 * MIB} if sees_tensors else {})

    (result,) = profiler.results
    assert (result.memory_allocated, result.memory_after.device_id) == (change, -1)


def test_the_cpu_profiler_measures_rss_even_beside_a_gpu(fake: FakeMemprof) -> None:
    fake.set_memory(allocated=100)
    profiler = CPUMemoryProfiler()
    profiler.profile_function(fake.set_memory, "cpu", used=75 * MIB)

    expected = {"mode": "cpu", "baseline_rss": 70 * MIB, "peak_memory_mb": 75}
    assert pick(profiler.get_summary(), expected) == expected


def test_the_job_continues_with_a_warning_when_memprof_dies(
    fake: FakeMemprof, profiler: GPUMemoryProfiler
) -> None:
    profiler.profile_function(fake.set_memory, allocated=300)
    fake.fail("killed")
    ran = []

    with pytest.warns(RuntimeWarning, match="memprof has stopped: killed"):
        with profiler.profile_context():
            ran.append("block")
        with pytest.raises(MemprofError, match="the function ran"):
            profiler.profile_function(ran.append, "function")
        summary = profiler.get_summary()

    assert ran == ["block", "function"]
    assert (summary["total_function_calls"], summary["peak_memory_usage"]) == (1, 300)


def test_the_decorator_keeps_the_function_and_records_globally(fake: FakeMemprof) -> None:
    @memprof.profile_function
    def double(value: int) -> int:
        """Doubles."""
        return 2 * value

    @memprof.profile_function(name="renamed")
    def negate(value: int) -> int:
        return -value

    assert fake.commands() == [], "decorating starts no engine"
    assert (double(4), negate(4), double.__doc__) == (8, -4, "Doubles.")
    names = [it.function_name for it in context_profiler.get_profile_results()]
    assert names == ["double", "renamed"]
    assert [it.function_name for it in context_profiler.get_profile_results(1)] == ["renamed"]
    context_profiler.clear_results()
    assert context_profiler.get_profile_results() == []


def test_an_explicit_profiler_is_used_instead_of_the_global_one(
    profiler: GPUMemoryProfiler,
) -> None:
    memprof.profile_function(profiler=profiler)(sum)([1])

    assert [it.function_name for it in profiler.results] == ["sum"]
    assert context_profiler.get_profile_results() == []


def test_asking_the_global_profiler_for_another_device_warns(fake: FakeMemprof) -> None:
    first = memprof.get_global_profiler(0)

    with pytest.warns(RuntimeWarning, match="measures cuda:0, not 1"):
        assert memprof.get_global_profiler(1) is first
