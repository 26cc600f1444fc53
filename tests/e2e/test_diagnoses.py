"""Faults as users write them: each gets its answer, and the advice as printed cures it.

The jobs run two at a time, so every answer is also one that a busy machine gives.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import CACHE, JOBS, MIB, TORCH
from support.faults import FAULTS, RARE_FAULTS
from support.lab import new_lab

pytestmark = pytest.mark.usefixtures("slow_capture")
SCRIPTS = JOBS / "diagnosed"
OOM = "out_of_memory"
HEALTHY = ["decoding", "replay_memory", "lightning_module", "curriculum", "sweep", "embeddings"]


def run(lab, source, *arguments, **options):
    lab.env["PYTHONPATH"] += f":{CACHE / 'libraries/lightning'}"
    return lab.run(*TORCH, lab.script(source), *arguments, **options)


def script(name):
    return (SCRIPTS / f"{name.split()[0]}.py").read_text()


def diagnose_and_cure(capture, name):
    """Returns the fault's trace, and that of the script with the first finding's fix applied."""
    fault, source = (FAULTS | RARE_FAULTS)[name], script(name)
    with new_lab(capture) as lab:
        faulty = run(lab, source, code=int(fault.is_fatal), env=fault.env)
        assert faulty.summary["findings"], "the fault was missed"
        advice = faulty.summary["findings"][0]["advice"]
        for pattern, (old, new) in fault.cure.items():
            match = re.search(pattern, advice)
            assert match and source.count(old) == 1, advice
            source = source.replace(old, match.expand(new))
        return faulty, run(lab, source, env=fault.env)


def run_healthy(capture, name):
    with new_lab(capture) as lab:
        return run(lab, script(name), flags=["--fail-on", "info"])


def run_trainer(lab, code=0, env=(), **arguments):
    return run(lab, script("trainer"), json.dumps(arguments), code=code, env=dict(env))


def trainer_batch(capture):
    with new_lab(capture) as lab:
        failed = run_trainer(lab, code=1, per_device_train_batch_size=48, max_steps=2)
        command = re.search(r"`memprof (whatif .*?)`", failed.summary["findings"][0]["advice"])
        *_, first, second, _, batches = whatif = command[1].split()
        for path, batch in zip([first, second], batches.split(",")):
            run_trainer(lab, per_device_train_batch_size=int(batch), max_steps=2)
            lab.recording.rename(lab.dir / path)
        batch = json.loads(lab.memprof(*whatif, "--format", "json").stdout)["largest_batch"]
        return failed, run_trainer(lab, per_device_train_batch_size=batch, max_steps=2)


def trainer_checkpointed(capture):
    with new_lab(capture) as lab:
        return run_trainer(lab, code=1, per_device_train_batch_size=48, gradient_checkpointing=True)


def trainer_fragmented(capture):
    arguments = {"per_device_train_batch_size": 22, "max_steps": 2}
    with new_lab(capture) as lab:
        failed = run_trainer(lab, code=1, **arguments)
        setting = re.match(r"Set (\w+)=(\S+)\.", failed.summary["findings"][0]["advice"])
        return failed, setting and run_trainer(lab, env=[setting.groups()], **arguments)


def trainer_metrics(capture):
    with new_lab(capture) as lab:
        failed = run_trainer(lab, code=1, max_steps=1, evaluates="logits")
        return failed, run_trainer(lab, max_steps=1, evaluates="argmax")


def arguments(parameters):
    return [parameters[it] for it in ["slow_capture", "name"] if it in parameters]


@pytest.fixture(scope="module")
def started(request):
    """Starts the jobs of all the selected tests."""
    marks = [(it, it.get_closest_marker("job")) for it in request.session.items]
    with ThreadPoolExecutor(2) as pool:
        yield {
            item.nodeid: pool.submit(mark.args[0], *arguments(item.callspec.params))
            for item, mark in marks
            if mark
        }
        pool.shutdown(cancel_futures=True)


@pytest.fixture
def result(started, request):
    return started[request.node.nodeid].result()


job = pytest.mark.job.with_args


def kinds(trace):
    return [finding["kind"] for finding in trace.summary["findings"]]


def risks(trace):
    return [it["kind"] for it in trace.summary["findings"] if it["severity"] != "info"]


@job(diagnose_and_cure)
@pytest.mark.parametrize(
    "name", [*FAULTS, *(pytest.param(it, marks=pytest.mark.full) for it in RARE_FAULTS)]
)
def test_a_fault_gets_its_answer_and_the_advice_cures_it(result, name):
    fault, (faulty, cured) = (FAULTS | RARE_FAULTS)[name], result

    assert kinds(faulty) == [OOM] * fault.is_fatal + [fault.kind]
    first, finding = faulty.summary["findings"][0], faulty.summary["findings"][-1]
    assert (finding["cause"], finding["held_by"]) == (fault.cause, fault.held_by)
    assert finding["site"]["source"].endswith("# here")
    assert fault.says in finding["summary"] and fault.says in first["summary"]
    assert (finding["severity"] == "info") == (fault.severity == "info")
    size = finding["evidence"].get("bytes_per_step", finding["wasted_bytes"])
    assert fault.mebibytes is None or size == pytest.approx(fault.mebibytes * MIB, rel=0.02)
    report = faulty.finished.stdout.strip().splitlines()
    assert len(report) <= 40 and any(fault.kind in line for line in report[:8])
    assert cured.device()["allocations"] > 0 and fault.kind not in kinds(cured)
    assert risks(cured) == []


@job(run_healthy)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_has_no_finding(result, name):
    assert result.device()["peak_allocated_bytes"] == result.result["peak"] > 0
    assert kinds(result) == []


@pytest.mark.full
@job(trainer_batch)
def test_the_trainers_advice_leads_to_a_batch_that_fits(result):
    failed, cured = result
    advice = failed.summary["findings"][0]["advice"]

    assert "per_device_train_batch_size" in advice and "gradient_accumulation_steps" in advice
    assert "no_grad" not in advice and "inference_mode" not in advice
    assert cured.device()["peak_reserved_bytes"] > 7000 * MIB and OOM not in kinds(cured)


@job(trainer_checkpointed)
def test_checkpointing_is_not_advised_where_it_is_on(result):
    assert kinds(result)[0] == OOM
    assert "checkpoint" not in json.dumps([it["evidence"] for it in result.summary["findings"]])
    assert "heckpoint" not in result.summary["findings"][0]["advice"]


@job(trainer_fragmented)
def test_a_setting_alone_cures_a_trainer_that_nearly_fits(result):
    failed, cured = result

    assert "expandable_segments:True" in failed.summary["findings"][0]["advice"]
    assert OOM not in kinds(cured)


@job(trainer_metrics)
def test_the_trainers_joined_logits_explain_its_oom(result):
    failed, cured = result
    oom = failed.summary["findings"][0]

    assert kinds(failed) == [OOM, "leak_suspected"] and oom["cause"] == "live_tensors"
    assert "The Trainer is joining" in oom["summary"]
    assert "preprocess_logits_for_metrics" in oom["advice"] and "argmax(-1)" in oom["advice"]
    assert risks(cured) == []


def test_a_notebooks_leftovers_are_retained_until_the_advice_is_run(lab):
    cells = [
        "import gc, sys, torch",
        "torch.nn.Linear(8192, 10240, bias=False, device=0)",
        "def check(batch): raise ValueError\ncheck(torch.empty(2**26, device=0))",
    ]
    ending = "gc.collect(); print(torch.cuda.memory_allocated())"

    def findings(*more):
        notebook = lab.start(*TORCH, JOBS / "notebook.py", *cells, *more, ending)
        result = notebook.result()
        found = lab.dump("--pid", result["kernel"]).summary["findings"]
        notebook.finish()
        return int(result["output"]), found

    allocated, (finding,) = findings()
    assert (finding["kind"], finding["severity"]) == ("retained_memory", "info")
    assert finding["wasted_bytes"] == allocated == 576 * MIB
    assert "`Out[2]` and `sys.last_traceback` hold" in finding["summary"]
    commands = [it for it in re.findall("`(.*?)`", finding["advice"]) if "=" in it or "%" in it]
    assert findings(*commands) == (0, [])


def test_children_that_never_overlap_waste_nothing(lab):
    source = """
        import time
        words = [f"word {index}" for index in range(1_500_000)]
        for _ in range(4):
            if (child := os.fork()) == 0:
                for part in range(6):
                    time.sleep(0.12)
                    sum(map(len, words[part * 250_000 : (part + 1) * 250_000]))
                os._exit(0)
            os.waitpid(child, 0)
        """
    trace = lab.run(*lab.python(source))

    assert len(trace.pids) == 5 and kinds(trace) == []


def test_lightnings_own_settings_are_named(lab):
    source = script("lightning_module").replace("BATCH = 2048", "BATCH = 200_000")
    oom = run(lab, source, code=1).summary["findings"][0]

    assert "batch_size" in oom["advice"] and "accumulate_grad_batches" in oom["advice"]
