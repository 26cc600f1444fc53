"""gpu-memory-profiler's files and commands, and what spreadsheets and editors make of them."""

import csv
import io
import json
import signal

import pytest

from support import CONTEXT, MEMPROF, MIB

GPUMEMPROF, TFMEMPROF = (MEMPROF.with_name(name) for name in ["gpumemprof", "tfmemprof"])
COLUMNS = """schema_version timestamp_ns event_type collector sampling_interval_ms pid host
    device_id allocator_allocated_bytes allocator_reserved_bytes allocator_active_bytes
    allocator_inactive_bytes allocator_change_bytes device_used_bytes device_free_bytes
    device_total_bytes context metadata""".split()  # noqa: SIM905
LEVELS = [(1000 + 64 * step + spike) * MIB for step in range(10) for spike in [1000, 0]]
EVENTS = [
    dict(
        zip(
            COLUMNS,
            [
                2,
                1_700_000_000 * 10**9 + index * 10**9,
                "allocation",
                "gpumemprof.cuda_tracker",
                100,
                7,
                "h",
                0,
            ],
        )
    )
    | dict(
        zip(
            COLUMNS[8:], [level, level, None, None, 0, level, None, 8 << 30, "a, b; c", {"x": True}]
        )
    )
    for index, level in enumerate(LEVELS)
]


def table(rows, delimiter=",", number=str, newline="\n"):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(number(it) if isinstance(it, (int, float)) else it for it in row.values())
    return text.getvalue()


SNAPSHOTS = [
    {
        "timestamp": 1.7e9 + index + 0.5,
        "operation": "monitor",
        "allocated_memory": level,
        "device_id": 0,
    }
    for index, level in enumerate(LEVELS)
]
EQUIVALENT = {
    "json": json.dumps(EVENTS),
    "json with a BOM": "\ufeff" + json.dumps(EVENTS, indent=1).replace("\n", "\r\n"),
    "json lines": "\n".join(map(json.dumps, EVENTS)),
    "csv": table(EVENTS),
    "BOM and CRLF": "\ufeff" + table(EVENTS, newline="\r\n"),
    "upper case": table(EVENTS).upper(),
    "blank rows and a title": "My run,,\n\n" + table(EVENTS, newline="\n,,\n\n"),
    "tabs": table(EVENTS, "\t"),
    "floats": table(EVENTS, number=lambda it: f"{it}.0"),
    "snapshots": table(SNAPSHOTS),
    "decimal commas": table(SNAPSHOTS, ";", lambda it: str(float(it)).replace(".", ",")),
    "tfmemprof": json.dumps(
        {
            "memory_usage": [it / MIB for it in LEVELS],
            "timestamps": [it["timestamp"] for it in SNAPSHOTS],
        }
    ),
}
REFUSED = {
    "": "empty",
    "[]": "no data",
    "[" * 100_000: "deep",
    '{"memory_usage": [0.0, 0.0], "timestamps": [1, 2]}': "no data",
    '{"memory_usage": [1], "timestamps": [1, 2]}': "2 timestamps",
    table(EVENTS, number=lambda it: f"{it:.2E}" if it > 1e6 else it): "spreadsheet",
    table(EVENTS).replace(str(LEVELS[2]), "lots", 1): "row 3",
    table(EVENTS)[:-40]: "cut",
    "a,b\n1,2\n": "header",
}


@pytest.mark.parametrize("name", EQUIVALENT)
def test_each_encoding_gives_the_same_report(lab, name):
    (lab.dir / "x").write_text(EQUIVALENT[name], newline="")
    trace = lab.analyze("x")

    assert (trace.device()["peak_allocated_bytes"], trace.device()["allocated_bytes"]) == (
        max(LEVELS),
        LEVELS[-1],
    )
    assert [finding["kind"] for finding in trace.summary["findings"]] == ["high_memory_growth"]


@pytest.mark.parametrize("text", REFUSED, ids=REFUSED.values())
def test_what_cannot_be_read_is_refused_with_the_cause(lab, text):
    assert REFUSED[text] in lab.memprof("analyze", lab.script(text, "x"), code=1).stderr


def test_plot_and_compare_read_legacy_files(lab):
    before, after = lab.script(EQUIVALENT["csv"], "a"), lab.script(json.dumps(EVENTS[:4]), "b")
    lab.memprof("plot", before, "-o", "x.png")

    assert "-512.0 MiB" in lab.memprof("compare", before, after).stdout


def test_sigterm_finishes_the_file_and_the_sum_is_of_all_processes(lab):
    lab.start_paused(*lab.python("Cuda().allocate(10 * MIB)\npause()"))
    lab.start_paused(*lab.python("Cuda().allocate(20 * MIB)\npause()"))
    tracker = lab.start(GPUMEMPROF, "track", "--output", "x.csv")
    tracker.read_until("Tracking", tracker.stderr)

    assert tracker.finish(signal.SIGTERM) == 0
    *_, last = csv.DictReader((lab.dir / "x.csv").read_text().splitlines())
    assert list(last) == COLUMNS and last["event_type"] == "stop"
    assert int(last["allocator_allocated_bytes"]) == 2 * CONTEXT + 30 * MIB, (
        "used bytes replace allocated"
    )


def test_with_no_gpu_host_memory_is_reported(lab):
    flags = ["--duration", 0.3, "--output", "x.json"]
    lab.call(TFMEMPROF, "monitor", *flags, env={"LD_LIBRARY_PATH": None})

    assert json.loads((lab.dir / "x.json").read_text())["peak_memory"] > 10
    assert "gpu:0" in lab.call(TFMEMPROF, "monitor", "--device", "/GPU:5", *flags, code=1).stderr


def test_a_job_that_has_yet_to_touch_the_gpu_holds_nothing_there(lab):
    job = lab.start_paused(*lab.python("big = b'x' * 900 * MIB\npause()\nCuda()\npause()"))
    tracker = lab.start(GPUMEMPROF, "track", "--pid", job.pid, "--output", "x.json")
    tracker.read_until("Tracking", tracker.stderr)
    job.resume()
    job.wait_for_pause()

    assert tracker.finish(signal.SIGTERM) == 0
    events = json.loads((lab.dir / "x.json").read_text())
    assert {event["device_id"] for event in events} == {0}
    assert max(event["allocator_allocated_bytes"] for event in events) == CONTEXT


def test_files_in_a_directory_are_read_or_named_and_an_input_is_never_replaced(lab):
    (lab.dir / "runs").mkdir()
    for name, text in [
        ("a.csv", EQUIVALENT["csv"]),
        ("b.json", EQUIVALENT["json"]),
        ("c.json", "{}"),
    ]:
        (lab.dir / "runs" / name).write_text(text)

    assert len(lab.analyze("runs").pids) == 2 and "c.json" in lab.memprof("analyze", "runs").stderr
    lab.memprof("export", "runs/a.csv", "--output", "runs/../runs/a.csv", code=1)
    lab.call(GPUMEMPROF, "analyze", "runs/b.json", "--output", "runs/b.json", code=1)
    assert [(lab.dir / "runs" / it).read_text() for it in ["a.csv", "b.json"]] == [
        EQUIVALENT["csv"],
        EQUIVALENT["json"],
    ]


def test_a_peak_between_samples_counts_and_a_row_of_totals_does_not(lab):
    samples = {"peak_memory": 9, "memory_usage": [1, 2, 1], "timestamps": [1, 2, 3]}
    results = (
        "function_name,execution_time,memory_allocated,peak_memory\na,1,5,7\nb,2,5,9\nSum,3,10,16"
    )

    assert lab.analyze(lab.script(json.dumps(samples))).device()["peak_allocated_bytes"] == 9 * MIB
    assert {it["name"] for it in lab.analyze(lab.script(results)).process()["ranges"]} == {"a", "b"}
