"""Each export, read by the tool that it is for, has PyTorch's own totals."""

import json
import pickle
import re
from collections import defaultdict

import duckdb
import pandas
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

from support import CACHE, EXAMPLES, JOBS, MIB, TORCH_PYTHON
from support.events import line_of

LEAK = line_of(JOBS / "leaky_training.py", "# The leak.")
LEAKED = 40 * 8 * 128 * 1000 * 4
VIEW_SNAPSHOT = """
    import pickle
    from torch.cuda import _memory_viz as viz
    snapshot = pickle.load(open("x.pickle", "rb"))
    assert "base64" in viz.trace_plot(snapshot) and "base64" in viz.segment_plot(snapshot)
    segments, history = snapshot["segments"], snapshot["device_traces"][0]
    live = [b for s in segments for b in s["blocks"] if b["state"] == "active_allocated"]
    report(
        reserved=sum(segment["total_size"] for segment in segments),
        allocated=sum(block["size"] for block in live),
        allocations=sum(entry["action"] == "alloc" for entry in history),
        lines=[frame["line"] for block in live for frame in block["frames"]],
        summary=viz.segsum(snapshot) + viz.trace(snapshot)[:100],
    )
    """


def export(lab, recording, name, *flags):
    lab.memprof("export", recording, "--output", name, *flags)
    return lab.dir / name


def leaked(trace):
    (site,) = [
        it for it in trace.process()["sites"] if it["line"] == LEAK and it["device"] != "cpu"
    ]
    assert site["live_bytes"] >= LEAKED
    return site["live_bytes"]


def test_csv_and_json_in_pandas(lab, leak):
    samples = pandas.read_csv(export(lab, leak.path, "x.csv")).query("device == 'gpu:0'")
    sites = pandas.read_csv(export(lab, leak.path, "sites.csv", "--table", "sites"))
    tables = json.loads(export(lab, leak.path, "x.json").read_text())

    assert samples.peak_allocated_bytes.max() == leak.result["peak_allocated_bytes"]
    assert samples.allocated_bytes.iloc[-1] == leak.result["allocated_bytes"]
    assert sites.query("device == 'gpu:0'").live_bytes.sum() == leak.result["allocated_bytes"]
    functions = pandas.DataFrame(tables["functions"]).query("device == 'gpu:0'")
    assert functions.query("kind == 'range' and name == 'evaluate'").calls.item() == 40
    assert len(pandas.DataFrame(tables["samples"]).query("device == 'gpu:0'")) == len(samples)


def test_a_cell_is_never_a_formula(lab, hostile_names):
    names = pandas.read_csv(export(lab, hostile_names, "x.csv", "--table", "functions")).name

    assert "'=1+1" in list(names)


def test_a_cell_cannot_drive_the_terminal(lab, hostile_names):
    text = export(lab, hostile_names, "x.csv", "--table", "sites").read_text()

    assert "\x1b" not in text and r"\u{1b}[2J" in text


def test_parquet_in_duckdb_and_pandas(lab, leak):
    path = export(lab, leak.path, "x.parquet")
    totals = duckdb.sql(f"""
        SELECT count(*) FILTER (event = 'alloc'), count(*) FILTER (event = 'free'),
               sum(CASE event WHEN 'alloc' THEN size WHEN 'free' THEN -size END),
               max(allocated_bytes)
        FROM '{path}' WHERE device = 'gpu:0' AND after_end = 0""").fetchall()[0]

    keys = ["allocations", "frees", "allocated_bytes", "peak_allocated_bytes"]
    assert list(totals) == [leak.result[key] for key in keys]
    events = pandas.read_parquet(path)
    assert len(events.query(f"event == 'alloc' and line == {LEAK}")) >= 40


def test_perfetto_by_its_published_schema(lab, leak):
    trace = Trace.FromString(export(lab, leak.path, "x.pftrace").read_bytes())

    tracks = {it.track_descriptor.uuid: it.track_descriptor for it in trace.packet}
    events = defaultdict(list)
    for packet in trace.packet:
        if packet.HasField("track_event"):
            events[tracks[packet.track_event.track_uuid].name].append(packet.track_event)
    for metric in ["allocated", "reserved"]:
        values = [event.counter_value for event in events[f"gpu:0 {metric}"]]
        assert max(values) == leak.result[f"peak_{metric}_bytes"]
    ranges = events[f"ranges of thread {leak.result['pid']}"]
    assert sum(event.name == "evaluate" for event in ranges) == 40
    assert 2 * sum(event.type == TrackEvent.TYPE_SLICE_END for event in ranges) == len(ranges)
    assert leak.result["pid"] in [track.process.pid for track in tracks.values()]


def test_pprof_in_go_tool_pprof(lab, leak):
    path = export(lab, leak.path, "x.pb.gz")
    flags = ["-top", "-lines", "-unit=B", "-nodefraction=0", "-tagfocus=device=gpu:0"]
    env = {"GOCACHE": CACHE / "go", "GOPROXY": "off"}
    top = lab.call("go", "tool", "pprof", *flags, "-sample_index=inuse_space", path, env=env).stdout

    assert f"accounting for {leak.result['allocated_bytes']}B" in top
    assert re.search(rf" {leaked(leak)}B .* evaluate .*leaky_training.py:{LEAK}", top), top


def test_the_snapshot_in_pytorchs_viewer(lab, leak):
    export(lab, leak.path, "x.pickle", "--format", "torch-snapshot")
    seen = lab.start(*lab.python(VIEW_SNAPSHOT, TORCH_PYTHON), stderr=None).result()

    assert seen["allocated"] == leak.result["allocated_bytes"]
    assert seen["reserved"] == leak.result["reserved_bytes"]
    assert seen["allocations"] == leak.result["allocations"]
    assert seen["lines"].count(LEAK) == 40 and "total_reserved" in seen["summary"]


def test_a_large_snapshot_has_every_block_and_says_that_its_history_is_cut(lab):
    lab.call(EXAMPLES / "synthetic", "blocks", 30_000, lab.recording)
    warning = lab.memprof("export", lab.recording, "--output", "x.pickle").stderr
    stored = (lab.dir / "x.pickle").read_bytes()
    blocks = [block for it in pickle.loads(stored)["segments"] for block in it["blocks"]]

    assert [(block["size"], len(block["frames"])) for block in blocks] == [(512, 20)] * 30_000
    assert stored.count(b"layer_19") == 1
    assert "last 50,000 events, and lacks 40,000" in warning


def test_dump_writes_a_snapshot_too(lab):
    job = lab.start_paused(*lab.torch("kept = torch_bytes(30 * MIB)\npause()"))
    lab.memprof("dump", "--pid", job.pid, "--format", "torch-snapshot", "--output", "x.pickle")
    seen = lab.start(*lab.python(VIEW_SNAPSHOT, TORCH_PYTHON), stderr=None).result()

    assert seen["allocated"] == seen["reserved"] == 30 * MIB


def test_an_unknown_format_lists_the_valid_ones(lab, leak):
    for flags in [["-o", "x.xls"], ["--format", "xls", "-o", "x"]]:
        assert "torch-snapshot" in lab.memprof("export", leak.path, *flags, code=1).stderr
