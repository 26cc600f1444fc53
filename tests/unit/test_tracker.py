"""`MemoryTracker`: its flags, statistics, alerts, exports and OOM bundles."""

from __future__ import annotations

import csv
import json
from pathlib import Path

import pytest

from fakes import NEVER, FakeMemprof, telemetry
from memprof import CPUMemoryTracker, MemoryTracker, TrackingEvent

RECORDS = [
    telemetry("allocation", 10.1, allocated=100, change=100),
    telemetry("allocation", 10.6, allocated=400, change=300),
    telemetry("warning", 11.2, allocated=400),
    telemetry("deallocation", 13.5, allocated=250, change=-150),
    telemetry("critical", 13.7, allocated=250),
]


def track(fake: FakeMemprof, tracker: MemoryTracker | None = None) -> MemoryTracker:
    """Returns a stopped tracker that has received `RECORDS`."""
    with tracker or MemoryTracker(sampling_interval=NEVER) as tracker:
        fake.emit(*RECORDS)
    return tracker


def test_a_record_becomes_an_event(fake: FakeMemprof) -> None:
    assert track(fake).events[3] == TrackingEvent(
        timestamp=13.5,
        event_type="deallocation",
        memory_allocated=250,
        memory_reserved=600,
        memory_change=-150,
        device_id=0,
        metadata={},
        active_memory=250,
        inactive_memory=350,
        device_used=700,
        device_free=300,
        device_total=1000,
        backend="cuda",
    )


@pytest.mark.parametrize(("max_events", "kept"), [(100, 5), (2, 2)])
def test_the_statistics_cover_events_that_the_buffer_has_dropped(
    fake: FakeMemprof, max_events: int, kept: int
) -> None:
    statistics = track(fake, MemoryTracker(None, NEVER, max_events)).get_statistics()

    expected = {
        "total_events": kept,
        "peak_memory": 400,
        "total_allocations": 2,
        "total_allocation_bytes": 400,
        "average_allocation_size": 200,
        "total_deallocations": 1,
        "total_deallocation_bytes": 150,
        "alert_count": 2,
        "current_memory_allocated": 250,
        "current_memory_reserved": 600,
        "memory_utilization_percent": 25,
    }
    assert {key: statistics[key] for key in expected} == expected


def test_clearing_the_events_resets_the_statistics(fake: FakeMemprof) -> None:
    tracker = track(fake)
    tracker.clear_events()

    keys = ["total_events", "peak_memory", "alert_count", "average_allocation_size"]
    assert [tracker.stats[key] for key in keys] == [0, 0, 0, 0]


def test_events_are_filtered_before_the_last_n_are_taken(fake: FakeMemprof) -> None:
    tracker = track(fake)

    def times(events: list[TrackingEvent]) -> list[float]:
        return [event.timestamp for event in events]

    assert times(tracker.get_events("allocation")) == [10.1, 10.6]
    assert times(tracker.get_events("allocation", last_n=1)) == [10.6]
    assert times(tracker.get_events(since=13.5)) == [13.5, 13.7]
    assert times(tracker.get_alerts()) == [11.2, 13.7]
    assert times(tracker.get_alerts(last_n=1)) == [13.7]


def test_the_timeline_has_the_last_event_of_each_interval(fake: FakeMemprof) -> None:
    assert track(fake).get_memory_timeline(1.0) == {
        "timestamps": [10.6, 11.2, 13.7],
        "allocated": [400, 400, 250],
        "reserved": [600, 600, 600],
    }


def test_a_failing_callback_is_logged_and_the_others_get_every_alert(
    fake: FakeMemprof, caplog: pytest.LogCaptureFixture
) -> None:
    tracker = MemoryTracker(sampling_interval=NEVER)
    received: list[TrackingEvent] = []
    removed: list[TrackingEvent] = []
    tracker.add_alert_callback(lambda _: 1 / 0)
    tracker.add_alert_callback(received.append)
    tracker.add_alert_callback(removed.append)
    tracker.remove_alert_callback(removed.append)
    track(fake, tracker)

    assert ([event.event_type for event in received], removed) == (["warning", "critical"], [])
    assert caplog.messages == ["an alert callback failed"] * 2


def test_disabled_alerts_are_dropped(fake: FakeMemprof) -> None:
    tracker = track(fake, MemoryTracker(sampling_interval=NEVER, enable_alerts=False))

    assert [it.event_type for it in tracker.events] == ["allocation", "allocation", "deallocation"]


def test_the_last_tick_is_marked_and_names_the_gpu_in_use(fake: FakeMemprof) -> None:
    with MemoryTracker(sampling_interval=NEVER) as tracker:
        tracker.start_tracking()
        fake.set_memory("cuda:1", allocated=1)

    ticks = [(it["gpu"], it["is_last"]) for it in fake.requests("tick")]
    assert ticks == [(0, False), (1, True)]
    assert (tracker.device, tracker.is_tracking) == ("cuda:1", False)


def test_the_cpu_tracker_asks_for_the_host(fake: FakeMemprof) -> None:
    with CPUMemoryTracker(NEVER) as tracker:
        fake.emit(telemetry("allocation", device_id=-1))

    assert [it["gpu"] for it in fake.requests("tick")] == [None, None]
    assert tracker.stats["backend"] == "cpu"


def test_a_new_threshold_restarts_the_engine_and_caps_the_warning(fake: FakeMemprof) -> None:
    def thresholds() -> list[float]:
        return [float(fake.flags()[f"{it}-threshold"]) for it in ["warning", "critical"]]

    with MemoryTracker(sampling_interval=NEVER) as tracker:
        assert (thresholds(), fake.flags()["level"]) == ([80, 95], "counters")
        tracker.set_threshold("memory_critical_percent", 60)
        assert (thresholds(), tracker.is_tracking) == ([60, 60], True)


def test_bad_arguments_are_rejected() -> None:
    with pytest.raises(ValueError, match="the interval is 0"):
        MemoryTracker(sampling_interval=0)
    with pytest.raises(ValueError, match="'limit' is none of memory_warning_percent"):
        MemoryTracker().set_threshold("limit", 1)
    with pytest.raises(ValueError, match="'xml' is not a format"):
        MemoryTracker().export_events("events.xml", "xml")
    assert not Path("events.xml").exists()


def test_the_sampling_interval_is_at_least_10_ms() -> None:
    assert MemoryTracker(sampling_interval=1e-6).sampling_interval == 0.01


def test_exports_have_every_field_of_every_record(fake: FakeMemprof) -> None:
    tracker = track(fake)
    tracker.export_events("events.json", "json")
    tracker.export_events("events.csv")

    assert json.loads(Path("events.json").read_text()) == RECORDS
    rows = list(csv.DictReader(Path("events.csv").read_text().splitlines()))
    assert rows == [{k: "" if v is None else str(v) for k, v in it.items()} for it in RECORDS]


class ResourceExhaustedError(Exception):
    """TensorFlow's OOM."""


@pytest.fixture
def bundle(fake: FakeMemprof, tmp_path: Path) -> Path:
    bundle = tmp_path / "bundle"
    bundle.mkdir()
    (bundle / "metadata.json").write_text('{"reason": "oom"}')
    fake.respond("failure", str(bundle))
    return bundle


@pytest.fixture
def recorder() -> MemoryTracker:
    return MemoryTracker(1, NEVER, 500, enable_oom_flight_recorder=True, oom_max_dumps=3)


@pytest.mark.parametrize(
    ("error", "is_oom"),
    [
        (MemoryError(), True),
        (RuntimeError("CUDA out of memory"), True),
        (ResourceExhaustedError(), True),
        (RuntimeError("an illegal memory access"), False),
    ],
)
def test_only_an_oom_gets_a_bundle(
    fake: FakeMemprof, bundle: Path, recorder: MemoryTracker, error: Exception, is_oom: bool
) -> None:
    assert recorder.handle_exception(error) == (str(bundle) if is_oom else None)
    assert fake.requests("failure") == [{"op": "failure", "gpu": 1}] * is_oom
    assert not recorder.is_tracking


def test_without_the_flight_recorder_an_oom_starts_nothing(fake: FakeMemprof) -> None:
    assert MemoryTracker().handle_exception(MemoryError()) is None
    assert fake.commands() == []


def test_the_flight_recorder_gets_probes_and_its_limits(
    fake: FakeMemprof, recorder: MemoryTracker
) -> None:
    track(fake, recorder)

    expected = {
        "level": "driver",
        "oom-flight-recorder": "",
        "oom-dump-dir": str(Path.cwd() / "oom_dumps"),
        "oom-max-dumps": "3",
        "oom-max-total-mb": "256",
        "oom-buffer-size": "500",
    }
    assert {name: fake.flags()[name] for name in expected} == expected


def test_capture_oom_annotates_the_bundle_and_raises_again(
    bundle: Path, recorder: MemoryTracker
) -> None:
    with recorder:
        with pytest.raises(MemoryError), recorder.capture_oom("step 7", {"data": Path("/a")}):
            raise MemoryError("2 GiB")
        assert recorder.is_tracking

    assert recorder.last_oom_dump_path == str(bundle)
    assert json.loads((bundle / "metadata.json").read_text()) == {
        "reason": "oom",
        "exception_type": "MemoryError",
        "exception_module": "builtins",
        "exception_message": "2 GiB",
        "context": "step 7",
        "custom_metadata": {"data": "/a"},
    }


def test_a_dead_engine_does_not_replace_the_jobs_oom(
    fake: FakeMemprof, recorder: MemoryTracker, caplog: pytest.LogCaptureFixture
) -> None:
    with pytest.raises(MemoryError), recorder, recorder.capture_oom():
        fake.fail("killed")
        raise MemoryError

    assert recorder.last_oom_dump_path is None
    assert "no bundle was written: memprof has stopped: killed" in caplog.text
