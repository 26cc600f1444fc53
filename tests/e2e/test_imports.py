"""Files from real PyTorch, against its own counters and memprof's trace of the same run."""

import gzip
import json
import pickle
import subprocess

import pyarrow.parquet
import pytest

from support import JOBS, MEMPROF, MIB, TORCH
from support.lab import Trace, new_lab, pick, results_in

TRAINING = JOBS / "snapshot_training.py"
LEAK_LINE = next(n for n, it in enumerate(TRAINING.read_text().splitlines(), 1) if "leak." in it)
TOTALS = ["allocated_bytes", "peak_allocated_bytes", "reserved_bytes", "peak_reserved_bytes"]
COUNTS = [*TOTALS, "allocations", "frees", "out_of_memory"]


def train(lab, path, env=(), **options):
    finished = lab.call(*TORCH, TRAINING, path, json.dumps(options), env=dict(env))
    return results_in(finished.stdout)[-1]


def diagnosis(trace):
    def describe(finding):
        rate = finding["evidence"].get("bytes_per_step")
        return finding["kind"], finding["cause"], finding["site"], rate

    return [describe(finding) for finding in trace.summary["findings"]]


def whatif(lab, *arguments):
    return json.loads(lab.memprof("whatif", *arguments, "--format", "json").stdout)


@pytest.fixture(scope="module")
def leaking():
    with new_lab() as lab:
        yield lab, lab.run(*TORCH, TRAINING, "leak.pickle", "{}")


@pytest.fixture(scope="module")
def failed():
    with new_lab() as lab:
        options, env = '{"steps": 500, "stacks": "python"}', {"GPUSIM_CAPACITY_MIB": 1024}
        own = lab.run(*TORCH, TRAINING, "oom.pickle", options, env=env)
        (lab.dir / "job.log").write_text(own.finished.stderr.split("Verdict:")[0])
        yield lab, own


def test_a_snapshot_gives_the_totals_line_and_finding_of_memprofs_own_trace(leaking):
    lab, own = leaking
    snapshot = lab.analyze("leak.pickle")

    assert pick(snapshot.device(), COUNTS) == pick(own.device(), COUNTS) == pick(own.result, COUNTS)
    assert diagnosis(snapshot) == diagnosis(own)
    ((kind, _, site, _),) = diagnosis(snapshot)
    assert (kind, site["line"]) == ("leak_suspected", LEAK_LINE)

    def sites(trace):
        on_gpu = [it for it in trace.process()["sites"] if it["device"] == "gpu:0"]
        return {it["line"]: (it["bytes_at_peak"], it["allocations"]) for it in on_gpu}

    def steps(trace):
        return len(trace.process()["training"][0]["steps"])

    assert (sites(snapshot), steps(snapshot)) == (sites(own), steps(own))


def test_every_file_command_takes_a_snapshot_gzipped_or_piped(leaking):
    lab, own = leaking
    packed = gzip.compress((lab.dir / "leak.pickle").read_bytes())
    (lab.dir / "renamed").write_bytes(packed)
    peak = own.result["peak_allocated_bytes"]

    command = [MEMPROF, "analyze", "--format", "json", "--visualization"]
    piped = subprocess.run(command, input=packed, capture_output=True, check=True, cwd=lab.dir)
    assert Trace(json.loads(piped.stdout)).device()["peak_allocated_bytes"] == peak
    assert "snapshot_training.py" in (lab.dir / "plots/dashboard.html").read_text()
    lab.memprof("compare", lab.recording, "renamed", "--max-increase", "0%", "--plot", "both.svg")
    lab.memprof("export", "renamed", "-o", "events.parquet")
    totals = pyarrow.parquet.read_table(lab.dir / "events.parquet")["allocated_bytes"]
    assert max(totals.drop_null().to_pylist()) == peak

    flags = ["--alloc-conf", "expandable_segments:True", "--capacity", "8GiB"]
    answers = [whatif(lab, path, *flags) for path in ["renamed", lab.recording]]
    figures = ["exact", "fits", "peak_allocated_bytes", "peak_reserved_bytes", "steps"]
    assert pick(answers[0], figures) == pick(answers[1], figures)
    assert answers[0]["exact"]


def test_memprofs_own_export_comes_back_with_the_same_totals(leaking):
    lab, own = leaking
    lab.memprof("export", lab.recording, "-o", "exported.pickle")
    assert pick(lab.analyze("exported.pickle").device(), TOTALS) == pick(own.result, TOTALS)


def test_a_snapshot_has_the_post_mortem_and_the_replay_of_an_oom(failed):
    lab, own = failed
    snapshot = lab.analyze("oom.pickle")
    ours, theirs = (it.summary["findings"][0] for it in (snapshot, own))

    assert diagnosis(snapshot) == diagnosis(own) and ours["kind"] == "out_of_memory"
    figures = ["requested_bytes", "requested_at", "free_bytes", "allocated_bytes", "sites"]
    figures += ["idle_cache_bytes", "largest_free_block_bytes"]
    assert pick(ours["post_mortem"], figures) == pick(theirs["post_mortem"], figures)
    assert ours["post_mortem"]["total_bytes"] is None
    assert ours["evidence"]["over_by_bytes"] == theirs["evidence"]["over_by_bytes"]


def test_the_jobs_log_gives_the_figures_of_the_oom_as_far_as_they_are_printed(failed):
    lab, own = failed
    log = (lab.dir / "job.log").read_text()
    logged = Trace(json.loads(lab.memprof("analyze", "-", "--format", "json", input=log).stdout))
    (ours,), theirs = logged.summary["findings"], own.summary["findings"][0]["post_mortem"]

    assert (ours["kind"], ours["cause"]) == ("out_of_memory", "live_tensors")
    for name in ["total_bytes", "free_bytes", "allocated_bytes", "idle_cache_bytes"]:
        assert ours["post_mortem"][name] == pytest.approx(theirs[name], abs=MIB / 100)
    assert ours["post_mortem"]["requested_at"] == theirs["requested_at"]
    peak = logged.device()["peak_allocated_bytes"]
    assert 0 <= own.result["peak_allocated_bytes"] - peak < MIB
    assert "memprof run -- COMMAND" in logged.summary["recordings"][0]["caveats"][0]


def test_the_profilers_trace_and_timelines(lab):
    result = train(lab, "profile", profile=True)
    trace = lab.analyze("profile.trace.json.gz")

    assert pick(trace.device(), TOTALS) == pick(result, TOTALS)
    ((kind, _, site, _),) = diagnosis(trace)
    assert (kind, site["line"], site["function"]) == ("leak_suspected", LEAK_LINE, "train")
    assert whatif(lab, "profile.trace.json.gz")["fits"]
    _, sizes = json.loads((lab.dir / "profile.json").read_text())
    for name in ["profile.json", "profile.raw.json.gz"]:
        timeline = lab.analyze(name)
        # The raw form also has what happens within a microsecond.
        excess = timeline.device()["peak_allocated_bytes"] - max(map(sum, sizes))
        assert 0 <= excess <= (MIB if "raw" in name else 0)
        assert [it[0] for it in diagnosis(timeline)] == ["high_memory_growth"]


@pytest.mark.full
@pytest.mark.parametrize("steps", [1, 2, 12])
def test_a_healthy_jobs_files_have_no_finding(lab, steps):
    train(lab, "profile", profile=True, leaks=False, steps=steps)
    train(lab, "snapshot", leaks=False, steps=steps, max_entries=150)
    for name in ["profile.trace.json.gz", "profile.json", "profile.raw.json.gz", "snapshot"]:
        assert diagnosis(lab.analyze(name)) == [], name


@pytest.mark.full
def test_a_leak_that_is_freed_just_before_the_dump_is_found_and_a_private_pool_is_named(lab):
    source = """
        import torch, traceback
        def main(model, kept):
            for _ in range(30):
                kept.append(model(torch.ones(2048, 1024, device=0)).detach())
        torch.cuda.memory._record_memory_history()
        main(torch.nn.Linear(1024, 1024).cuda(), [])
        torch.cuda.memory._dump_snapshot("returned")
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            torch_bytes(5000 * MIB)
            small = torch_bytes(2 * MIB)
        try:
            torch_bytes(4000 * MIB)
        except torch.OutOfMemoryError:
            traceback.print_exc(file=open("job.log", "w"))
        torch.cuda.memory._dump_snapshot("private")
        report(**torch_counters())
        """
    (result,) = results_in(lab.call(*lab.torch(source)).stdout)

    assert [it[0] for it in diagnosis(lab.analyze("returned"))] == ["leak_suspected"]
    for name in ["private", "job.log"]:
        trace = lab.analyze(name)
        assert "idle in private pools" in trace.summary["findings"][0]["summary"]
        for figure in TOTALS[::2]:
            assert trace.device()[figure] == pytest.approx(result[figure], abs=11 * MIB)


@pytest.mark.full
def test_the_layers_of_one_forward_pass_are_no_leak(lab):
    source = """
        import torch
        from torch import nn
        layers = [nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(40)]
        model, batch = nn.Sequential(*layers).cuda(), torch.ones(8000, 1024, device=0)
        torch.cuda.memory._record_memory_history()
        output = model(batch)
        torch.cuda.memory._dump_snapshot("snapshot")
        """
    lab.call(*lab.torch(source))
    assert diagnosis(lab.analyze("snapshot")) == []


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({"max_entries": 800}, LEAK_LINE),
        ({"context": "alloc", "stacks": "python"}, LEAK_LINE),
        ({"skip_actions": ["free_requested"]}, LEAK_LINE),
        ({"skip_actions": ["free_completed"]}, LEAK_LINE),
        ({"context": None}, None),
    ],
)
def test_each_way_to_record_shows_the_leak(lab, options, line):
    result = train(lab, "snapshot", steps=20, **options)
    snapshot = lab.analyze("snapshot")

    assert pick(snapshot.device(), TOTALS) == pick(result, TOTALS)
    ((kind, _, site, _),) = diagnosis(snapshot)
    assert (kind, site and site["line"]) == ("leak_suspected", line)
    assert "Detach" not in snapshot.summary["findings"][0]["advice"]


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [
        {"enabled": None},
        {"enabled": "state"},
        {"skip_actions": ["free_requested", "free_completed"]},
    ],
)
def test_without_a_usable_history_the_final_state_stands(lab, options):
    result = train(lab, "snapshot", **options)
    snapshot = lab.analyze("snapshot")

    assert pick(snapshot.device(), TOTALS[::2]) == pick(result, TOTALS[::2])
    (recording,) = snapshot.summary["recordings"]
    assert recording["imported_from"].endswith("without history") and not recording["has_history"]
    assert bool(recording["notes"]) == ("skip_actions" in options)
    assert "without history" in lab.memprof("whatif", "snapshot", code=1).stderr


CONFS = ["", "expandable_segments:True", "max_split_size_mb:32", "roundup_power2_divisions:4"]


@pytest.mark.parametrize("seed", [1, *(pytest.param(it, marks=pytest.mark.full) for it in (2, 3))])
def test_the_totals_after_each_random_request_are_pytorchs(lab, seed):
    ways = [{}, {"start": 300}, {"max_entries": 700}, {"devices": 2}]
    runs = [{"conf": conf, "seed": seed, **way} for conf in CONFS for way in ways]
    runs = [run | {"path": f"{number}.pickle"} for number, run in enumerate(runs)]
    env = {"GPUSIM_DEVICES": 2, "GPUSIM_CAPACITY_MIB": 1400}
    finished = lab.call(*TORCH, JOBS / "snapshot_requests.py", json.dumps(runs), env=env)

    for run, result in zip(runs, results_in(finished.stdout), strict=True):
        lab.memprof("export", run["path"], "-o", "events.parquet")
        rows = pyarrow.parquet.read_table(lab.dir / "events.parquet").to_pylist()
        rows = [it for it in rows if it["event"] == "alloc" and it["thread"]]
        is_whole = "start" not in run and "max_entries" not in run
        for device, counters in enumerate(result["counters"]):
            ours = [it for it in rows if it["device"] == f"gpu:{device}"]
            theirs = [it for it in result["totals"] if it[0] == device][-len(ours) :]
            assert len(ours) > 150
            assert [it["reserved_bytes"] for it in ours] == [it[2] for it in theirs], run
            # The size of a block that is older than the history may be unknown by 1 MiB.
            errors = [it[1] - row["allocated_bytes"] for row, it in zip(ours, theirs)]
            assert 0 <= min(errors) <= max(errors) <= (0 if is_whole else 2 * MIB), run
            figures = COUNTS if is_whole else TOTALS[::2]
            found = lab.analyze(run["path"]).device(f"gpu:{device}")
            assert pick(found, figures) == pick(counters, figures), run


class Harmful:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_would_run_code_is_refused_by_name(lab, protocol):
    (lab.dir / "a.pickle").write_bytes(pickle.dumps({"segments": [Harmful()]}, protocol))
    assert "io.open`" in lab.memprof("analyze", "a.pickle", code=1).stderr
    assert not (lab.dir / "ran").exists()


def test_a_directory_of_ranks_is_one_job_unless_it_has_a_recording(leaking):
    lab, _ = leaking
    (lab.dir / "ranks").mkdir()
    for rank in range(3):
        (lab.dir / f"ranks/rank{rank}_snapshot.pickle").hardlink_to(lab.dir / "leak.pickle")
    (job,) = lab.analyze("ranks").summary["jobs"]
    assert [it["rank"] for it in job["ranks"]] == [0, 1, 2]

    (lab.dir / "ranks/trace.memprof").write_bytes(lab.recording.read_bytes())
    assert [it["imported_from"] for it in lab.analyze("ranks").summary["recordings"]] == [None]


def test_a_recording_opens_gzipped(leaking):
    lab, own = leaking
    (lab.dir / "trace.gz").write_bytes(gzip.compress(lab.recording.read_bytes()))
    assert diagnosis(lab.analyze("trace.gz")) == diagnosis(own)
