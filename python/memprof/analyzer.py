"""The findings of `memprof analyze`, for a profiler's results."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from . import _profile, _program
from .profiler import GPUMemoryProfiler
from .records import ProfileResult
from .utils import format_bytes

_PATTERN_TYPES = {
    "leak_suspected": "memory_leak",
    "high_memory_growth": "memory_leak",
    "host_memory_growth": "memory_leak",
    "fragmentation_detected": "fragmentation",
}
_GRADES = [(90, "A", "Excellent"), (80, "B", "Good"), (70, "C", "Fair"), (60, "D", "Poor")]


@dataclass
class MemoryPattern:
    pattern_type: str
    description: str
    severity: str
    affected_functions: list[str]
    metrics: dict[str, Any]
    suggestions: list[str]


@dataclass
class PerformanceInsight:
    category: str
    title: str
    description: str
    impact: str
    confidence: float
    data: dict[str, Any]
    recommendations: list[str]


class MemoryAnalyzer:
    def __init__(self, profiler: GPUMemoryProfiler | None = None) -> None:
        self.profiler = profiler

    def analyze_memory_patterns(
        self, results: Sequence[ProfileResult] | None = None
    ) -> list[MemoryPattern]:
        return _patterns(analyze(self._profile(results)))

    def generate_performance_insights(
        self, results: Sequence[ProfileResult] | None = None
    ) -> list[PerformanceInsight]:
        return _insights(analyze(self._profile(results)))

    def generate_optimization_report(
        self, results: Sequence[ProfileResult] | None = None
    ) -> dict[str, Any]:
        profile = self._profile(results)
        summary, calls = analyze(profile), profile["results"]
        patterns = [asdict(pattern) for pattern in _patterns(summary)]
        insights = [asdict(insight) for insight in _insights(summary)]
        return {
            "summary": {
                "total_functions_analyzed": len(_functions(summary)),
                "total_function_calls": len(calls),
                "total_memory_allocated": sum(call["memory_allocated"] for call in calls),
                "total_execution_time": sum(call["execution_time"] for call in calls),
                "analysis_timestamp": time.time(),
            },
            "critical_issues": [it for it in patterns if it["severity"] == "critical"],
            "high_impact_insights": [it for it in insights if it["impact"] == "high"],
            "all_patterns": patterns,
            "all_insights": insights,
            "recommendations": [
                {
                    "priority": "high" if it["is_measured"] else "medium",
                    "category": "memory",
                    "description": f"This would save {format_bytes(it['saves_bytes'])}",
                    "suggestions": [it["action"]],
                }
                for it in summary["optimization"]["recommendations"]
            ],
            "optimization_score": _score(summary),
        }

    def _profile(self, results: Sequence[ProfileResult] | None) -> dict[str, Any]:
        if results is None and self.profiler:
            return _profile.contents(self.profiler.results[:], self.profiler.snapshots[:])
        return _profile.contents(results or [], [])


def analyze(profile: dict[str, Any]) -> dict[str, Any]:
    """Returns the JSON of `memprof analyze --optimize`."""
    if not profile["results"] and not profile["snapshots"]:
        no_advice = {"scores": {"overall": None}, "recommendations": []}
        return {"processes": [], "findings": [], "optimization": no_advice}
    with _profile.recording(profile) as file:
        return dict(json.loads(_program.run("analyze", file, "--optimize", "--format=json")))


def _functions(summary: dict[str, Any]) -> list[dict[str, Any]]:
    ranges = [it for process in summary["processes"] for it in process["ranges"]]
    return [device | it for it in ranges for device in it["devices"]]


def _patterns(summary: dict[str, Any]) -> list[MemoryPattern]:
    retaining = [it["name"] for it in _functions(summary) if it["live_bytes"] > 0]
    return [
        MemoryPattern(
            pattern_type=(kind := _PATTERN_TYPES.get(finding["kind"], finding["kind"])),
            description=finding["summary"],
            severity=finding["severity"],
            affected_functions=retaining if kind == "memory_leak" else [],
            metrics=finding["evidence"] | {"wasted_bytes": finding["wasted_bytes"]},
            suggestions=[finding["advice"]],
        )
        for finding in summary["findings"]
    ]


def _insights(summary: dict[str, Any]) -> list[PerformanceInsight]:
    insights = [
        PerformanceInsight(
            category="memory",
            title=it.pattern_type.replace("_", " ").capitalize(),
            description=it.description,
            impact="low" if it.severity == "info" else "high",
            confidence=1.0,
            data=it.metrics,
            recommendations=it.suggestions,
        )
        for it in _patterns(summary)
    ]
    for category, title, key in [
        ("memory", "Highest peak", "peak_total_bytes"),
        ("memory", "Most memory kept", "live_bytes"),
        ("performance", "Most time", "seconds"),
    ]:
        top = max(_functions(summary), key=lambda it: it[key] or 0, default=None)
        if top and top[key]:
            amount = f"{top[key]:.3f} s" if key == "seconds" else format_bytes(top[key])
            text = f"{title}: {top['name']}, with {amount}"
            insights.append(PerformanceInsight(category, title, text, "low", 1.0, top, []))
    return insights


def _score(summary: dict[str, Any]) -> dict[str, Any]:
    overall = summary["optimization"]["scores"]["overall"]
    score = None if overall is None else round(overall * 10)
    grades = (it[1:] for it in _GRADES if score >= it[0]) if score is not None else None
    grade, description = next(grades, ("F", "Needs work")) if grades else (None, "Too little data")
    issues = len(summary["findings"])
    return {"score": score, "grade": grade, "description": description, "issues_found": issues}
