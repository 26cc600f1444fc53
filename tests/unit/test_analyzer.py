"""`MemoryAnalyzer`'s translation of the JSON of `memprof analyze`."""

from __future__ import annotations

from typing import Any

import pytest

from fakes import MIB, FakeMemprof, result
from memprof import GPUMemoryProfiler, MemoryAnalyzer, MemoryPattern

RESULTS = [result("load", 0, 500, 300, seconds=2), result("step", 300, 800, 350, seconds=0.25)]


def finding(kind: str, severity: str) -> dict[str, Any]:
    text = {"summary": f"{kind} found", "advice": f"fix {kind}"}
    return {"kind": kind, "severity": severity, "evidence": {"steps": 9}, "wasted_bytes": 64} | text


def function(name: str, seconds: float, peak: int, live: int) -> dict[str, Any]:
    devices = [{"peak_total_bytes": peak, "live_bytes": live}]
    return {"name": name, "seconds": seconds, "devices": devices}


def summary(overall: float | None = 7.5) -> dict[str, Any]:
    return {
        "processes": [
            {"ranges": [function("load", 2, MIB, 2048), function("step", 1, 3 * MIB, 0)]}
        ],
        "findings": [
            finding("out_of_memory", "critical"),
            finding("leak_suspected", "warning"),
            finding("fragmentation_detected", "info"),
        ],
        "optimization": {
            "scores": {"overall": overall},
            "recommendations": [
                {"is_measured": True, "saves_bytes": 3 * MIB, "action": "detach the loss"},
                {"is_measured": False, "saves_bytes": 512, "action": "use bfloat16"},
            ],
        },
    }


@pytest.fixture(autouse=True)
def analysis(fake: FakeMemprof) -> None:
    fake.respond("analyze", summary())


def test_findings_become_patterns_and_a_leak_names_the_functions_that_kept_memory() -> None:
    oom, leak, fragmentation = MemoryAnalyzer().analyze_memory_patterns(RESULTS)

    assert leak == MemoryPattern(
        pattern_type="memory_leak",
        description="leak_suspected found",
        severity="warning",
        affected_functions=["load"],
        metrics={"steps": 9, "wasted_bytes": 64},
        suggestions=["fix leak_suspected"],
    )
    assert (oom.pattern_type, oom.affected_functions) == ("out_of_memory", [])
    assert fragmentation.pattern_type == "fragmentation"


def test_insights_are_the_findings_and_then_the_top_functions() -> None:
    insights = MemoryAnalyzer().generate_performance_insights(RESULTS)

    assert [(it.title, it.impact) for it in insights[:3]] == [
        ("Out of memory", "high"),
        ("Memory leak", "high"),
        ("Fragmentation", "low"),
    ]
    assert [(it.category, it.description) for it in insights[3:]] == [
        ("memory", "Highest peak: step, with 3.00 MB"),
        ("memory", "Most memory kept: load, with 2.00 KB"),
        ("performance", "Most time: load, with 2.000 s"),
    ]


def test_the_report_totals_the_calls_and_ranks_measured_advice_higher() -> None:
    report = MemoryAnalyzer().generate_optimization_report(RESULTS)

    del report["summary"]["analysis_timestamp"]
    assert report["summary"] == {
        "total_functions_analyzed": 2,
        "total_function_calls": 2,
        "total_memory_allocated": 350,
        "total_execution_time": 2.25,
    }
    assert [it["pattern_type"] for it in report["critical_issues"]] == ["out_of_memory"]
    assert [it["title"] for it in report["high_impact_insights"]] == [
        "Out of memory",
        "Memory leak",
    ]
    assert [(it["priority"], it["description"]) for it in report["recommendations"]] == [
        ("high", "This would save 3.00 MB"),
        ("medium", "This would save 512.00 B"),
    ]


@pytest.mark.parametrize(
    ("overall", "score", "grade"),
    [(9, 90, "A"), (8.94, 89, "B"), (7, 70, "C"), (5.96, 60, "D"), (5.9, 59, "F"), (0, 0, "F")],
)
def test_the_score_is_graded(fake: FakeMemprof, overall: float, score: int, grade: str) -> None:
    fake.respond("analyze", summary(overall))
    graded = MemoryAnalyzer().generate_optimization_report(RESULTS)["optimization_score"]

    assert (graded["score"], graded["grade"], graded["issues_found"]) == (score, grade, 3)


def test_no_data_gets_no_grade_and_runs_nothing(fake: FakeMemprof) -> None:
    graded = MemoryAnalyzer().generate_optimization_report()["optimization_score"]

    assert (graded["score"], graded["grade"]) == (None, None)
    assert (graded["description"], fake.commands()) == ("Too little data", [])


def test_the_profilers_data_is_analyzed_unless_results_are_given(fake: FakeMemprof) -> None:
    profiler = GPUMemoryProfiler()
    profiler.profile_function(list)
    profiler.take_snapshot()
    MemoryAnalyzer(profiler).analyze_memory_patterns()
    MemoryAnalyzer(profiler).analyze_memory_patterns(RESULTS)

    assert [
        ([it["name"] for it in profile["calls"]], len(profile["samples"]))
        for profile in fake.inputs()
    ] == [(["list"], 1 + 3), (["load", "step"], 2 * 3)], "a call has three samples of its own"
