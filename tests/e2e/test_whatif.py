"""Every prediction of a replay is compared with a real rerun, by PyTorch's own counters."""

import json
import math

import pytest

from support import CACHE, JOBS, MEMPROF, MIB, TESTS, TORCH
from support.lab import new_lab
from support.replay import in_parallel, measured, mebibytes, predicted, record, rerun, whatif

MODELS_JOB, RANDOM_JOB = "replayed_models.py", "random_requests.py"
EXPANDABLE = "expandable_segments:True"
# The two batches at which each model is recorded.
BATCHES = {
    "gpt": (4, 7),
    "mlp": (16, 28),
    "autocast": (4, 7),
    # From 10 on, even the shortest batch has the scratch buffers that larger ones will have.
    "ragged": (10, 17),
    "side_stream": (4, 7),
}
CONFS = [
    "",
    EXPANDABLE,
    "max_split_size_mb:32",
    "roundup_power2_divisions:4",
    "max_split_size_mb:64,max_non_split_rounding_mb:40",
    "roundup_power2_divisions:[4:8,16:2,>:1]",
    "garbage_collection_threshold:0.6",
    "large_segment_size_mb:12,max_split_size_mb:24",
    f"{EXPANDABLE},max_split_size_mb:40",
    f"{EXPANDABLE},garbage_collection_threshold:0.5",
    f"{EXPANDABLE},large_segment_size_mb:40,roundup_power2_divisions:2",
]


@pytest.fixture(scope="module")
def models():
    """A lab with a recording of each model at each of its batches."""
    with new_lab() as lab:
        runs = [(name, batch) for name, batches in BATCHES.items() for batch in batches]

        def recorded(run):
            return record(lab, MODELS_JOB, {"name": run[0], "batch": run[1]}, f"{run[0]}{run[1]}")

        lab.runs = dict(zip(runs, in_parallel(recorded, runs), strict=True))
        yield lab


def check_predictions(lab, job, cases):
    """Each case is a recording and a run. Returns the reruns' results."""
    results = rerun(lab, job, [run for _, run in cases])
    for (path, run), result in zip(cases, results, strict=True):
        answer = whatif(lab, path, conf=run["conf"], capacity_mib=run["capacity_mib"])
        assert answer["exact"], answer["inexact_because"]
        assert predicted(answer) == measured(result), run
    return results


def test_five_models_rerun_as_predicted_under_other_settings_and_cards(models):
    cases, smallest = [], []
    for name, (_, batch) in BATCHES.items():
        path, result = models.runs[name, batch]
        answer = whatif(models, path)
        assert predicted(answer) == measured(result)
        need = mebibytes(answer["smallest_capacity_bytes"])
        best = answer["best_settings"] or {"alloc_conf": "", "smallest_capacity_bytes": need * MIB}
        cards = [("", need), (best["alloc_conf"], mebibytes(best["smallest_capacity_bytes"]))]
        smallest += [len(cases), len(cases) + 1]
        cards += [("", need - 1)] + [(it, card) for it in CONFS[1:4] for card in (need, 4096)]
        run = {"name": name, "batch": batch}
        cases += [(path, run | {"conf": conf, "capacity_mib": card}) for conf, card in cards]

    results = check_predictions(models, MODELS_JOB, cases)
    assert all(results[index]["fits"] for index in smallest)
    assert not any(results[index + 2]["fits"] for index in smallest[::2])
    assert any(it["fits"] and it["retries"] for it in results)


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 20), marks=pytest.mark.full)], ids=["2", "18"]
)
def test_the_model_agrees_with_the_real_allocator_on_random_requests(lab, seeds):
    def cases_of(seed):
        run = {"seed": seed, "fraction": 0.85 if seed % 2 else None}
        conf = CONFS[seed % len(CONFS)]
        path, _ = record(lab, RANDOM_JOB, run, f"seed{seed}", PYTORCH_CUDA_ALLOC_CONF=conf)
        need = mebibytes(whatif(lab, path)["smallest_capacity_bytes"])
        cards = [int(need * share) for share in (0.9, 1.05, 4)]
        return [(path, run | {"conf": it, "capacity_mib": card}) for it in CONFS for card in cards]

    cases = [case for cases in in_parallel(cases_of, seeds) for case in cases]
    results = check_predictions(lab, RANDOM_JOB, cases)
    assert {(it["fits"], it["retries"] > 0) for it in results} >= {(False, True), (True, True)}


def test_the_batch_from_two_runs_fits_and_three_percent_more_does_not(models):
    runs, card = [], 2048
    for name, batches in BATCHES.items():
        paths = [models.runs[name, batch][0] for batch in batches]
        answer = whatif(models, *paths, "--batch", "{},{}".format(*batches), capacity_mib=card)
        assert answer["batch"]["basis"] == "two_runs"
        largest = answer["largest_batch"]
        guess = whatif(models, paths[1], "--batch", batches[1], capacity_mib=card)
        assert guess["batch"]["basis"] == "estimate"
        assert guess["largest_batch"] == pytest.approx(largest, rel=0.1), name
        for batch in (largest, math.ceil(1.03 * largest)):
            runs.append({"name": name, "batch": batch, "capacity_mib": card})
    assert [it["fits"] for it in rerun(models, MODELS_JOB, runs)] == [True, False] * len(BATCHES)


def test_a_run_that_died_in_its_first_forward_pass_gives_an_upper_bound(models):
    run = {"name": "autocast", "batch": 400}
    path, result = record(models, MODELS_JOB, run, GPUSIM_CAPACITY_MIB=2048)
    answer = whatif(models, path, "--batch", 400)
    assert answer["exact"] and predicted(answer) == measured(result)
    paths = [models.runs["autocast", batch][0] for batch in (4, 7)]
    real = whatif(models, *paths, "--batch", "4,7", capacity_mib=2048)["largest_batch"]
    assert answer["batch"]["basis"] == "upper_bound" and real <= answer["largest_batch"] < 400
    assert whatif(models, path, capacity_mib=80_000)["fits"] is None

    (finding,) = models.analyze(path).summary["findings"]
    assert finding["evidence"]["over_by_bytes"] == answer["failure"]["over_by_bytes"]
    assert "Halve" not in finding["advice"]


def test_an_ooms_first_fix_is_printed_by_run_and_cures_it(models):
    run = {"name": "ragged", "batch": 17}
    answer = whatif(models, models.runs["ragged", 17][0])
    card = mebibytes(answer["smallest_capacity_bytes"]) - 2
    command = ["-fo", models.recording, "--", *TORCH, JOBS / MODELS_JOB, json.dumps(run)]
    env = {"GPUSIM_CAPACITY_MIB": card, "GPUSIM_LEDGER": models.dir / "small"}
    printed = " ".join(models.call(MEMPROF, "run", *command, env=env).stdout.split())
    assert "The job was 2.0 MiB over" in printed and "through the rest of the step" in printed
    fix = printed.partition("Fix: ")[2].partition(" With that")[0]
    conf = fix.partition("ALLOC_CONF=")[2].rstrip(".")
    assert conf or "before backward()" in fix, fix
    change = {"conf": conf} if conf else {"change": "free_stale"}
    assert rerun(models, MODELS_JOB, [run | change | {"capacity_mib": card}])[0]["fits"]


def recommendations(lab, path):
    summary = lab.analyze(path, flags=["--optimize"]).summary
    return summary["optimization"]["recommendations"]


def check_savings(lab, job, cases):
    """Each case is a recommendation, the recorded result, and the run that follows it."""
    results = rerun(lab, job, [run for *_, run in cases])
    for (advice, before, run), after in zip(cases, results, strict=True):
        peak = "peak_reserved_bytes" if "conf" in run else "peak_allocated_bytes"
        promise, tolerance = advice["saves_bytes"], 0.1 if advice["is_measured"] else 0.25
        assert abs(before[peak] - after[peak] - promise) <= tolerance * promise, (advice, after)


def test_each_edit_saves_what_its_replay_promised(models):
    def advice(name, batch, words, **options):
        run = {"name": name, "batch": batch}
        known = None if options else models.runs.get((name, batch))
        path, result = known or record(models, MODELS_JOB, run | options, f"edit{batch}")
        (found,) = [it for it in recommendations(models, path) if words in it["action"].lower()]
        return found, result

    edits = [
        ("mlp", 28, "foreach=false", {}, {"change": "no_foreach"}),
        ("autocast", 7, "checkpoint", {}, {"change": "checkpointing"}),
        ("ragged", 17, "before backward()", {}, {"change": "free_stale"}),
        ("wide", 64, "zero_grad()", {}, {"change": "zero_grad_first"}),
        ("encoder", 9, "store", {"change": "leak", "steps": 40}, {"steps": 40}),
    ]
    found = in_parallel(lambda it: advice(*it[:3], **it[3]), edits)
    runs = [{"name": name, "batch": batch} | change for name, batch, *_, change in edits]
    check_savings(models, MODELS_JOB, [(*it, run) for it, run in zip(found, runs, strict=True)])


@pytest.mark.full
def test_each_saving_under_the_trainer_is_real_and_none_is_in_force_already(lab):
    job = "replayed_trainer.py"
    lab.env["PYTHONPATH"] += f":{CACHE / 'libraries/bitsandbytes'}"
    changes = {
        "bfloat16": {"bfloat16": True},
        "Checkpoint": {"gradient_checkpointing": True},
        "Halve": {"batch": 2, "accumulation": 4},
        "8-bit": {"optim": "adamw_bnb_8bit"},
    }
    in_force = {"bfloat16": True, "gradient_checkpointing": True, "optim": "adamw_bnb_8bit"}
    runs = {"plain": {}, "lora": {"lora": True}, "tuned": in_force}

    def recorded(name):
        conf = EXPANDABLE if name == "tuned" else None
        return record(lab, job, runs[name], name, PYTORCH_CUDA_ALLOC_CONF=conf)

    recordings, cases = dict(zip(runs, in_parallel(recorded, runs), strict=True)), []
    for name in ["plain", "lora"]:
        path, result = recordings[name]
        # Liger's kernels need Triton, which the simulator cannot run.
        for advice in [it for it in recommendations(lab, path) if "liger" not in it["action"]]:
            conf = advice["action"].partition("ALLOC_CONF=")[2].partition(". ")[0]
            (change,) = [it for words, it in changes.items() if words in advice["action"]] or [
                {"conf": conf}
            ]
            cases.append((advice, result, runs[name] | change))
    assert len(cases) >= 7
    check_savings(lab, job, cases)

    actions = " ".join(it["action"] for it in recommendations(lab, recordings["tuned"][0]))
    assert not any(it in actions for it in ["bfloat16", "Checkpoint", "8-bit", "expandable"])


def test_no_saving_is_promised_from_activations_where_the_optimizer_sets_the_peak(lab):
    job, small = "replayed_trainer.py", {"batch": 2, "accumulation": 1, "optim": "adamw_torch"}
    path, before = record(lab, job, small, "small")
    advice = recommendations(lab, path)
    changes = {
        "Halve": {"batch": 1, "accumulation": 2},
        "Checkpoint": {"gradient_checkpointing": True},
    }
    peak = before["peak_allocated_bytes"]

    for words, after in zip(changes, rerun(lab, job, [small | it for it in changes.values()])):
        promise = sum(it["saves_bytes"] for it in advice if words in it["action"])
        assert abs(peak - after["peak_allocated_bytes"] - promise) <= peak / 10, (words, advice)


def test_a_late_attach_another_allocator_and_format_1_are_estimates(lab):
    source = """
        import models
        step = models.mlp()
        step(), pause(), step(), step(), report(**torch_counters())
        """
    job = lab.start_paused(*lab.torch(source))
    tracker = lab.track("--pid", job.pid, "--level", "tensor")
    job.resume()
    counters = job.result()
    assert job.finish() == tracker.finish() == 0
    late = whatif(lab, lab.recording)
    assert late["peak_allocated_bytes"] == pytest.approx(counters["peak_allocated_bytes"], rel=0.1)

    run, backend = {"name": "mlp", "batch": 8}, "backend:cudaMallocAsync"
    other = record(lab, MODELS_JOB, run, "async", PYTORCH_CUDA_ALLOC_CONF=backend)[0]
    format_1 = TESTS.parent / "memprof/tests/format-1.memprof"
    for path, cause in [
        (lab.recording, "late"),
        (other, "another allocator"),
        (format_1, "format 1"),
    ]:
        answer = whatif(lab, path)
        assert not answer["exact"] and cause in answer["inexact_because"]
        assert "This is an estimate, because" in lab.memprof("whatif", path).stdout
