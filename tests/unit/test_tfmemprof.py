"""tfmemprof's API, whose sizes are in MiB."""

import json
from pathlib import Path

import pytest

import tfmemprof
from fakes import MIB, FakeMemprof
from tfmemprof import MemorySnapshot, MemoryVisualizer, ProfileResult, TFMemoryProfiler

SNAPSHOTS = [MemorySnapshot(10, "start", 100, 70), MemorySnapshot(14, "end", 130, 71)]
FUNCTIONS = {"step": {"total_duration": 4.0, "total_memory_used": 1.5, "peak_memory": 2.0}}
RESULT = ProfileResult(10, 14, 150, 115, 100, 6, 2, SNAPSHOTS, FUNCTIONS)


def test_results_are_in_mebibytes(fake: FakeMemprof) -> None:
    fake.set_memory(allocated=2 * MIB, allocations=0, frees=0, is_exact=True)
    profiler = TFMemoryProfiler("/GPU:0")

    @profiler.profile_function
    def step(number: int) -> int:
        sizes = {"allocated": (2 + 3 * number) * MIB, "peak": 10 * number * MIB}
        fake.set_memory("cuda:0", allocations=4 * number, frees=number, **sizes)
        return number

    assert [step(1), step(2)] == [1, 2]
    results = profiler.get_results()

    assert (results.min_memory_mb, results.average_memory_mb, results.peak_memory_mb) == (2, 5, 20)
    assert (results.total_allocations, results.total_deallocations) == (8, 2)
    assert sorted(it.gpu_memory_mb for it in results.snapshots) == [2, 5, 5, 8, 10, 20]
    function = results.function_profiles["step"]
    assert (function["calls"], function["total_memory_used"], function["peak_memory"]) == (2, 6, 20)
    assert results.peaks == "exact"


def test_a_reset_profiler_reports_only_the_current_level(fake: FakeMemprof) -> None:
    fake.set_memory(allocated=3 * MIB, reserved=8 * MIB)
    profiler = TFMemoryProfiler()
    taken = profiler.capture_snapshot("warm")
    profiler.reset()
    results = profiler.get_results()

    assert taken == MemorySnapshot(taken.timestamp, "warm", 3, 70, 8)
    assert (results.snapshots, results.min_memory_mb, results.memory_growth_rate) == ([], 3, 0)


def test_the_growth_rate_is_in_mebibytes_per_second() -> None:
    assert (RESULT.duration, RESULT.memory_growth_rate) == (4, 7.5)


def test_the_decorator_and_the_context_use_the_global_profiler(fake: FakeMemprof) -> None:
    with tfmemprof.profile_context("epoch"):
        assert tfmemprof.profile_function(name="step")(abs)(-2) == 2

    assert list(tfmemprof.get_global_profiler().get_results().function_profiles) == [
        "step",
        "epoch",
    ]


@pytest.mark.parametrize("data", [RESULT, FUNCTIONS])
def test_function_profiles_are_plotted_in_bytes(fake: FakeMemprof, data: object) -> None:
    MemoryVisualizer().plot_function_comparison(data)

    sizes = {"allocated": 1_572_864, "freed": 0, "peak": 2_097_152}
    assert fake.inputs()[0]["calls"] == [{"name": "step", "nanos": 4_000_000_000} | sizes]


def test_save_plots_draws_the_function_plots_only_if_there_are_functions(fake: FakeMemprof) -> None:
    MemoryVisualizer().save_plots(RESULT, "all")
    MemoryVisualizer().save_plots(ProfileResult(10, 14, 150, 115, 100, 0, 0, SNAPSHOTS), "one")

    assert sorted(map(str, Path().glob("*/*.png"))) == [
        "all/function_comparison.png",
        "all/heatmap.png",
        "all/timeline.png",
        "one/timeline.png",
    ]


def test_exports_go_to_the_given_path_with_a_default_extension() -> None:
    assert MemoryVisualizer().export_data(RESULT, "new/run") == "new/run.csv"
    assert MemoryVisualizer().export_data(RESULT, "run.txt", "json") == "run.txt"

    assert Path("new/run.csv").read_text().splitlines() == [
        "timestamp,name,gpu_memory_mb,cpu_memory_mb,num_tensors",
        "10.0,start,100.0,70,",
        "14.0,end,130.0,71,",
    ]
    exported = json.loads(Path("run.txt").read_text())
    assert (exported["peak_memory_mb"], exported["total_allocations"]) == (150, 6)
