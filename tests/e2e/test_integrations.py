"""The callbacks, the pytest plugin and the magics: from the wheel, and as an ordinary user."""

import base64
import io
import json
import re
import shutil
from xml.etree import ElementTree

import pytest
from PIL import Image

from support import AS_NOBODY, CACHE, INTERPRETERS, JOBS, MIB, TORCH, TORCH_PYTHON
from support.events import line_of
from support.lab import new_lab, results_in
from support.wheel import install

SCRIPTS = JOBS / "integrations"
LIBRARIES = [CACHE / "libraries/lightning", CACHE / "libraries/integrations"]
FIGURES = ["peak_allocated_mib", "reserved_mib", "used_mib"]
TRAINERS = {
    "transformers": [SCRIPTS / "hugging_face.py"],
    "lightning": [SCRIPTS / "lightning_trainer.py"],
    "pytorch_lightning": [SCRIPTS / "lightning_trainer.py", "--package", "pytorch_lightning"],
}
# The steps of the logs and of the evaluations. Lightning counts from 0.
STEPS = {"transformers": ([3, 6, 7], [4, 7]), "lightning": ([2, 5, 6], [3])}
PREFIXES = {"transformers": ("train/", "eval/"), "lightning": ("", "val_")}
both_trainers = pytest.mark.parametrize("trainer", ["transformers", "lightning"])


def add_libraries(lab, *more):
    lab.env["PYTHONPATH"] = ":".join(map(str, [JOBS, *LIBRARIES, *more]))


@pytest.fixture(scope="module")
def installed():
    with new_lab() as lab:
        add_libraries(lab)
        yield install(lab, TORCH_PYTHON, "[dev,test]") / "python"


@pytest.fixture
def python(lab, installed):
    """The command for the wheel's interpreter, as an ordinary user on the simulated GPU."""
    add_libraries(lab)
    return [*AS_NOBODY, TORCH[0], installed]


def train(lab, python, trainer, *arguments, **options):
    """Returns each rank's result."""
    finished = lab.call(*python, *TRAINERS[trainer], *arguments, **options)
    return sorted(results_in(finished.stdout), key=lambda result: result["rank"])


def stored(lab, python, logger="tensorboard"):
    series = results_in(lab.call(*python, SCRIPTS / "scalars.py", logger).stdout)[0]["series"]
    return {name: points for name, points in series.items() if "memprof" in name}


def expected(result, trainer, prefixes=None, label=""):
    """The series by PyTorch's counters: the peak since the last log, and the latest levels."""
    trainer, series = trainer.removeprefix("pytorch_"), {}
    for phase, steps, prefix in zip(
        ["train", "eval"], STEPS[trainer], prefixes or PREFIXES[trainer]
    ):
        for first, last in zip([-1, *steps], steps):
            rows = [it[2:] for it in result["counters"] if it[0] == phase and first < it[1] <= last]
            for figure, value in zip(FIGURES, [max(it[0] for it in rows), *rows[-1][1:]]):
                series.setdefault(f"{prefix}memprof/{label}{figure}", []).append([last, value])
    return series


@pytest.mark.parametrize(
    "trainer",
    ["transformers", "lightning", pytest.param("pytorch_lightning", marks=pytest.mark.full)],
)
def test_tensorboard_gets_pytorchs_own_figures(lab, python, trainer):
    (result,) = train(lab, python, trainer)
    series = stored(lab, python)

    assert series == expected(result, trainer)
    (peaks,) = [it for name, it in series.items() if re.match("(train/)?memprof/peak", name)]
    assert peaks[0][1] > 500 > peaks[1][1], "the spike shows once, and the evaluation's does not"
    assert (result["warnings"], result["engine"]) == ([], None)
    if trainer == "transformers":
        assert result["history"][0]["memprof/peak_allocated_mib"] == peaks[0][1]
        assert "eval_loss" in result["returned"] and "memprof" not in str(result["returned"])


@pytest.mark.full
@both_trainers
def test_wandb_and_mlflow_get_them_too(lab, python, trainer):
    add_libraries(lab, CACHE / "libraries/trackers")
    lab.env |= {"WANDB_MODE": "offline", "WANDB_DIR": "out", "WANDB_ERROR_REPORTING": "false"}
    lab.env |= {"MLFLOW_TRACKING_URI": (lab.dir / "mlruns").as_uri(), "DO_NOT_TRACK": "true"}
    lab.env |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    # The job has only a loopback device, so nothing can leave it.
    offline = ["unshare", "--net", "sh", "-c", 'busybox ip link set lo up && exec "$@"', "sh"]
    python = [*offline, *python]
    (result,) = train(lab, python, trainer, "--logger", "wandb", "mlflow")

    assert stored(lab, python, "wandb") == expected(result, trainer)
    prefixes = ("", "eval_") if trainer == "transformers" else None
    assert stored(lab, python, "mlflow") == expected(result, trainer, prefixes)


@pytest.mark.full
@both_trainers
def test_every_rank_is_in_the_log(lab, python, trainer):
    lab.env["GPUSIM_DEVICES"] = 2
    if trainer == "transformers":
        flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        ranks = train(lab, [*python, "-m", "torch.distributed.run", *flags], trainer)
    else:
        ranks = train(lab, python, trainer, "--strategy", "spawn")

    first, second = (expected(result, trainer) for result in ranks)
    highest = {name: list(map(max, first[name], second[name])) for name in first}
    own = [expected(result, trainer, label=f"rank{result['rank']}/") for result in ranks]
    assert first != second and stored(lab, python) == highest | own[0] | own[1]
    assert [result["warnings"] for result in ranks] == [[], []]


@pytest.mark.full
@both_trainers
def test_a_leak_is_named_while_the_job_runs(lab, python, trainer):
    # The job stops at the first warning. Without one, it would run out of memory.
    (result,) = train(lab, python, trainer, "--fault", "leak")

    (warning,) = result["warnings"]
    assert "leak_suspected" in warning and "`workload.history[*]` gains" in warning
    assert "8.0 MiB a step" in warning, "a step has two batches"


@pytest.mark.full
@pytest.mark.parametrize("batches", [1, 2])
def test_an_evaluation_outside_training_logs_no_exact_peak(lab, python, batches):
    lab.env["TENSORBOARD_LOGGING_DIR"] = "out"
    (result,) = train(lab, python, "transformers", "--evaluate", batches)

    ((_, step, peak, reserved, used),) = result["counters"]
    figures = {"reserved": reserved, "used": used}
    figures |= {"sampled_peak_allocated": peak} if batches > 1 else {}
    assert stored(lab, python) == {f"eval/memprof/{k}_mib": [[step, v]] for k, v in figures.items()}
    assert "eval_loss" in result["returned"] and "memprof" not in str(result["returned"])
    assert (result["warnings"], result["engine"]) == ([], None)


@pytest.mark.full
@both_trainers
def test_an_oom_leaves_its_post_mortem_in_the_output_directory(lab, python, trainer):
    errors = lab.call(*python, *TRAINERS[trainer], "--fault", "oom", code=1).stderr
    (bundle,) = lab.dir.glob("out/oom_dump_*")

    assert "torch.OutOfMemoryError" in errors and f"The post-mortem is in {bundle}" in errors
    assert "Variables that held the most" in errors
    written = json.loads((bundle / "postmortem.json").read_text())["failure"]
    for failure in [written, lab.analyze(bundle).summary["findings"][0]]:
        holder = failure["post_mortem"]["held_by"][0]
        assert holder["path"].endswith("misbehave → scores") and holder["bytes"] == 5000 * MIB


@pytest.mark.full
@pytest.mark.parametrize(
    ("trainer", "signal"), [("transformers", "SIGKILL"), ("lightning", "SIGSTOP")]
)
def test_an_engine_that_dies_or_hangs_costs_one_warning(lab, python, trainer, signal):
    (result,) = train(lab, python, trainer, "--fault", signal)

    (warning,) = result["warnings"]
    assert result["steps"] == 7 and "memprof has stopped" in warning
    series, whole = stored(lab, python), expected(result, trainer)
    assert series == {name: points[:1] for name, points in whole.items()}


@pytest.mark.full
@both_trainers
def test_a_job_with_no_gpu_logs_nothing(lab, python, trainer):
    (result,) = train(lab, python, trainer, env={"CUDA_VISIBLE_DEVICES": ""})

    assert result["steps"] == 7 and stored(lab, python) == {}
    assert result["warnings"] == ["memprof: the trainer is not on a GPU, so no memory is logged"]


def run_pytest(lab, python, *flags, **env):
    """Returns the output, and each test's outcome, message and properties."""
    shutil.copy(SCRIPTS / "user_tests.py", lab.dir)
    # PyTorch used to keep cuBLAS's workspace in any case.
    env["TORCH_CUBLAS_WORKSPACE_CACHE"] = 1
    command = [*python, "-m", "pytest", "user_tests.py", "--junitxml=junit.xml", *flags]
    output, tests = lab.call(*command, code=1, env=env).stdout, {}
    for case in ElementTree.parse(lab.dir / "junit.xml").iter("testcase"):
        ends = [it for it in case if it.tag != "properties"]
        tests[case.get("name")] = {
            "outcome": "".join(it.tag for it in ends).replace("failure", "failed") or "passed",
            "message": "".join(it.text or "" for it in ends),
        } | {it.get("name"): int(it.get("value")) for it in case.iter("property")}
    return output, tests


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["-n2"], marks=pytest.mark.full)], ids=["serial", "xdist"]
)
def test_pytest_fails_the_tests_that_leak_or_peak(lab, python, flags):
    output, tests = run_pytest(lab, python, "--memprof", *flags)

    assert len(tests) == 13
    assert {name: it["outcome"] for name, it in tests.items()} == {
        name: name.split("_")[1] for name in tests
    }
    assert re.search(r"48\.0 MiB  user_tests\.cache\[\S\]", tests["test_failed_leak"]["message"])
    assert "4.0 MiB  <fixture shared>.grad" in tests["test_failed_gradient"]["message"]
    assert "2.0 MiB  self.batch" in tests["test_failed_attribute"]["message"]
    spike = f"80.0 MiB  user_tests.py:{line_of(SCRIPTS / 'user_tests.py', '# Spikes.')} in"
    assert spike in tests["test_failed_spike"]["message"]
    assert "GPU memory" not in tests["test_failed_by_itself"]["message"]
    assert tests["test_failed_spike"]["memprof_peak_bytes"] == 120 * MIB
    assert "30.0 MiB    30.0 MiB  user_tests.py::test_passed_unmarked" in output
    assert re.search("test_passed_first_matmul left .* that no Python object holds", output)


@pytest.mark.full
def test_a_flaky_test_is_rerun_and_one_over_its_budget_is_not(lab, python):
    source = """
        import functools, pytest
        from kit import MIB, torch_bytes

        pytestmark = pytest.mark.memprof_no_leaks
        table, attempts = functools.cache(torch_bytes), []

        def test_flaky():
            attempts.append(torch_bytes(MIB).shape)
            assert len(attempts) == 2

        def test_leaks_only_once():
            table(MIB)
        """
    command = [*python, "-m", "pytest", lab.script(source, "test_it.py"), "--reruns=2", "--memprof"]
    output = lab.call(*command, code=1).stdout

    assert "1 failed, 1 passed, 1 rerun" in output and "left 1.0 MiB of GPU memory" in output
    assert output.count("0 B  test_it.py::test_flaky") == 1


@pytest.mark.full
@pytest.mark.parametrize(
    "env",
    [{"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, {"PYTORCH_NO_CUDA_MEMORY_CACHING": 1}],
    ids=["async", "uncached"],
)
def test_a_test_that_cannot_be_measured_is_not_within_its_budget(lab, python, env):
    _, tests = run_pytest(lab, python, "-k", "at_its_limit", **env)

    (test,) = tests.values()
    assert test["outcome"] == "failed" and "not using its caching allocator" in test["message"]


def test_a_notebook_names_out_4_and_draws_a_cell(lab, python):
    cells = [
        "import gc, torch",
        "weights = torch.empty(2**24, device='cuda')",
        "%load_ext memprof",
        "torch.nn.Linear(4096, 8192, bias=False, device='cuda')",
        "%memprof",
        "%%memprof -o cell.memprof\nkept = torch.empty(2**23, device='cuda')\n"
        "torch.empty(2**27, device='cuda').numel()",
        "%%memprof\n\nimport asyncio\nawait asyncio.sleep(0)\n1 / 0",
        "import json, memprof\nheld = memprof.holders()\n"
        "print(json.dumps([torch.cuda.memory_allocated(), [[it.path, it.bytes] for it in held]]))",
        "del weights, kept; print(torch.cuda.memory_allocated())",
    ]
    notebook = lab.start(*python, JOBS / "notebook.py", *cells)
    *_, now, traced, failed, listed, freed = notebook.result()["outputs"]
    notebook.finish()

    def text(outputs):
        return "".join(it.get("text", "") for it in outputs)

    assert re.search(r"128\.0 MiB  Out\[4\] ", text(now)) and "64.0 MiB  weights" in text(now)
    allocated, held = json.loads(text(listed))
    assert held == [["Out[4].weight", 128 * MIB], ["weights", 64 * MIB], ["kept", 32 * MIB]]
    assert allocated == 224 * MIB and int(text(freed)) == 128 * MIB

    value, picture = (it["data"] for it in traced if "data" in it)
    assert value["text/plain"] == str(2**27) and "allocated  736.0 MiB   224.0 MiB" in text(traced)
    assert Image.open(io.BytesIO(base64.b64decode(picture["image/png"]))).size == (900, 400)
    site = max(lab.analyze("cell.memprof").process()["sites"], key=lambda it: it["peak_bytes"])
    assert (site["file"], site["line"], site["peak_bytes"]) == ("Cell In[6]", 3, 512 * MIB)
    assert failed[0]["ename"] == "ZeroDivisionError" and "line 5" in str(failed[0]["traceback"])
    assert "allocated  224.0 MiB   224.0 MiB" in text(failed), "an earlier peak is not the cell's"


@pytest.mark.full
def test_on_python_3_9_every_module_that_needs_no_framework_loads(lab):
    source = """
        import memprof._lightning, memprof._training
        try:
            memprof.holders()
        except memprof.MemprofError as error:
            report(error=str(error))
        """
    python = install(lab, INTERPRETERS["3.9"]) / "python"
    (result,) = results_in(lab.call(*AS_NOBODY, *lab.python(source, python)).stdout)

    assert result["error"] == "no holders can be named: the process has not imported PyTorch"
