"""The script for real GPUs, as far as the simulated GPU can run it."""

import json
import re
import runpy
import shutil
import zipfile

import pytest

from support import AS_NOBODY, GPU_CHECK, JOBS, MEMPROF, PYTHON, TORCH, TORCH_PYTHON
from support.lab import new_lab

# The script has a limit of its own.
pytestmark = pytest.mark.timeout(540)

NO_KIT = {"PYTHONPATH": None}
NO_GPU = NO_KIT | {"LD_LIBRARY_PATH": None}
SHIFT_LINES = "for it in sites: (it['user_frame'] or {'line': 0})['line'] += 1"
DROP_BLOCK = "gpu['blocks'].remove(next(b for b in gpu['blocks'] if b['state'] != 'inactive'))"
# What the simulated GPU can pass, each with faults in memprof's answer that it must notice.
FAULTS = {
    "tensors": [SHIFT_LINES, DROP_BLOCK, "gpu['reserved_bytes'] += 1", "answer['lost_events'] = 1"],
    "rest": ["gpu['used_bytes'] = None", "gpu['breakdown']['rest_bytes'] = -1"],
    "holders": ["gpu['held_by'][0]['path'] = 'other'", "gpu['held_by'] = None"],
    "leak": ["answer['findings'] = []", "process['ranges'] = []"],
    "cublas": ["sites[:] = [it for it in sites if it['owner'] != 'cuBLAS']"],
    "static-runtime": ["gpu['driver_bytes'] += 778 << 20", "gpu['driver_bytes'] = 0"],
    "shared-runtime": ["for it in sites: it['allocations'] *= 2"],
    "oom": ["answer['findings'][0]['cause'] = 'fragmentation'"],
    "dump": [DROP_BLOCK, "gpu['by_module']['modules'] = []"],
    "context": [],
    "steady-rest": ["gpu['breakdown']['rest_bytes'] += gpu['reserved_bytes'] // 2"],
    "nvml": [],
    "expandable": ["process['calls'] = []"],
    "whatif": ["answer['peak_reserved_bytes'] += 1", "answer['exact'] = False"],
    "preload": ["gpu['driver_bytes'] = 0"],
    "ebpf": [SHIFT_LINES],
    "late-attach": ["for it in sites: it['before_tracing'] = False"],
    "agent": ["text = text.replace('process_reserved_bytes', 'other')"],
    "pinned": [SHIFT_LINES],
    "workers": ["del answer['processes'][1:]"],
    "transformers": [SHIFT_LINES],
    "async": ["gpu['peak_allocated_bytes'] += 512"],
    "dump-expandable": [DROP_BLOCK],
}
NEED_EBPF = ["cublas", "static-runtime", "shared-runtime", "ebpf"]


def outcomes(finished):
    return dict(re.findall(r"^([a-z-]+) +(passed|FAILED|not run) +\d+ s", finished.stdout, re.M))


def check(lab, *arguments, prefix=(), env=None, code=0):
    command = [
        *prefix,
        *TORCH,
        shutil.copy(GPU_CHECK, lab.dir),
        "--output",
        lab.dir / "out",
        *arguments,
    ]
    return lab.call(*command, env=NO_KIT | (env or {}), code=code)


def archive_of(lab):
    (path,) = (lab.dir / "out").iterdir()
    return path


@pytest.fixture(scope="module")
def checked():
    with new_lab() as lab:
        cublas = lab.compile("cublas_handle.c", "-shared", "-fPIC").rename(lab.dir / "libcublas.so")
        preload = ["sh", "-c", f'LD_PRELOAD={cublas}:$LD_PRELOAD exec "$@"', "sh"]
        command = [TORCH[0], *preload, TORCH_PYTHON, GPU_CHECK, "-o", "out", *FAULTS, "jax"]
        yield lab.call(*command, env=NO_KIT), archive_of(lab)


@pytest.mark.full
def test_the_checks_pass_and_one_that_cannot_run_says_so(checked):
    finished, _ = checked

    assert outcomes(finished) == dict.fromkeys(FAULTS, "passed") | {"jax": "not run"}
    assert f"{len(FAULTS)} passed, 0 FAILED, 1 not run" in finished.stdout


@pytest.mark.full
def test_the_archive_is_enough_to_check_again_without_a_gpu_or_pytorch(lab, checked):
    finished, archive = checked
    again = lab.call(PYTHON, GPU_CHECK, "--recheck", archive, *FAULTS, "jax", env=NO_GPU)

    assert outcomes(again) == outcomes(finished)
    with zipfile.ZipFile(archive) as files:
        assert json.loads(files.read("machine/facts.json"))["packages"]["torch"]
        assert "driver 595" in files.read("machine/info.txt").decode()
        assert "Verdict: a leak" in files.read("training/job.txt").decode()
        assert "probes on" in files.read("training/job.log").decode()
        assert json.loads(files.read("training/snapshot.json"))["segments"]
        assert files.read("outcomes.txt").decode() in finished.stdout
    assert archive.stat().st_mode & 0o077 == 0


@pytest.mark.full
@pytest.mark.parametrize(("name", "fault"), [(k, it) for k in FAULTS for it in FAULTS[k]])
def test_a_check_fails_on_a_wrong_answer(lab, checked, name, fault):
    damaged = runpy.run_path(JOBS / "wrong_memprof.py")["damaged"]
    wrong = lab.script(f'#!/bin/sh\nexec {PYTHON} {JOBS}/wrong_memprof.py "$@"', "wrong")
    wrong.chmod(0o755)
    # The answers of `dump` and the agent cannot be asked for again.
    with zipfile.ZipFile(checked[1]) as source, zipfile.ZipFile(lab.dir / "copy.zip", "w") as copy:
        for path in source.namelist():
            names = {"text": source.read(path)}
            if path.startswith(f"{name}/dump.json") or name == "steady-rest":
                is_answer = path.endswith(("/dump.json", "/small.json", "/large.json"))
                names["text"] = damaged(names["text"], fault) if is_answer else names["text"]
            elif name == "agent" and path == "agent/metrics.txt":
                exec(fault, names := {"text": names["text"].decode()})
            copy.writestr(path, names["text"])

    command = [PYTHON, GPU_CHECK, "--recheck", "copy.zip", "--memprof", wrong, name]
    finished = lab.call(*command, env=NO_GPU | {"REAL_MEMPROF": MEMPROF, "FAULT": fault}, code=1)

    assert outcomes(finished) == {name: "FAILED"}
    assert not re.search("Error|ended with", finished.stdout), "a comparison failed, not the script"


@pytest.mark.full
def test_a_large_context_and_a_slow_nvml_fail(lab):
    env = {"GPUSIM_CONTEXT_MIB": 1500, "GPUSIM_NVML_LATENCY_MS": 60}
    finished = check(lab, "context", "steady-rest", "nvml", env=env, code=1)

    assert outcomes(finished) == dict.fromkeys(["context", "steady-rest", "nvml"], "FAILED")
    assert "a context takes 1500.0 MiB" in finished.stdout
    assert "the rest is 1500.0 MiB" in finished.stdout


@pytest.mark.full
def test_without_root_the_checks_use_the_preloaded_library(lab):
    names = ["tensors", "rest", "holders", "oom", "dump", "preload", "late-attach", "agent"]
    finished = check(lab, *names, *NEED_EBPF, prefix=AS_NOBODY)

    expected = dict.fromkeys(names, "passed") | dict.fromkeys(NEED_EBPF, "not run")
    assert outcomes(finished) == expected


@pytest.mark.full
def test_the_checks_run_in_gvisor(lab):
    flags = ["--network=none", "--ignore-cgroups", "--root", lab.dir / "runsc"]
    gvisor = ["runsc", *flags, "do", "--force-overlay=false", "--cwd", lab.dir]
    finished = check(lab, "tensors", "dump", "cublas", prefix=gvisor)

    assert outcomes(finished) == {"tensors": "passed", "dump": "passed", "cublas": "not run"}


@pytest.mark.full
def test_overhead_is_measured_and_a_job_that_dies_is_a_failure(lab):
    """The simulated GPU has no graphs, and the ratio of its steps is not judged here."""
    finished = check(lab, "overhead", "graphs", code=1)

    assert re.search(r"^overhead .* times a step", finished.stdout, re.M)
    assert re.search(r"^graphs +FAILED .*not supported", finished.stdout, re.M)
    with zipfile.ZipFile(archive_of(lab)) as files:
        assert "in graphs" in files.read("graphs/job.log").decode()
        assert files.getinfo("graphs/trace.memprof").file_size > 0


@pytest.mark.full
def test_a_job_that_hangs_fails_and_its_log_says_where(lab):
    """The job reads NVML before it imports PyTorch."""
    env = {"GPUSIM_NVML_HANG_FILE": lab.script("", "hang")}
    finished = check(lab, "--timeout", 5, "context", env=env, code=1)

    assert re.search(r"^context +FAILED .*did not end in 5 s", finished.stdout, re.M)
    with zipfile.ZipFile(archive_of(lab)) as files:
        assert "in reading" in files.read("context/job.log").decode()


@pytest.mark.full
def test_the_checks_go_on_after_memprof_hangs(lab, checked):
    hanging = lab.script("#!/bin/sh\nexec sleep 1000", "hanging")
    hanging.chmod(0o755)
    flags = ["--recheck", checked[1], "--memprof", hanging, "--timeout", 1]
    finished = lab.call(PYTHON, GPU_CHECK, *flags, "tensors", "dump", env=NO_GPU, code=1)

    assert outcomes(finished) == {"tensors": "FAILED", "dump": "passed"}


@pytest.mark.full
def test_a_run_that_the_time_limit_cuts_short_is_no_success(lab, checked):
    hanging = lab.script("#!/bin/sh\nexec sleep 100", "hanging")
    hanging.chmod(0o755)
    flags = ["--recheck", checked[1], "--memprof", hanging, "--time-limit", 25]
    finished = lab.call(PYTHON, GPU_CHECK, *flags, "dump", "tensors", env=NO_GPU, code=1)

    assert outcomes(finished) == {"dump": "passed", "tensors": "not run"}


def test_past_the_time_limit_nothing_passes(lab):
    finished = check(lab, "--time-limit", 0, "tensors", code=1)

    assert outcomes(finished) == {"tensors": "not run"}
    assert "the time limit was reached" in finished.stdout


def test_without_pytorch_nothing_passes(lab):
    finished = lab.call(PYTHON, GPU_CHECK, "-o", "out", env=NO_GPU, code=1)

    assert set(outcomes(finished).values()) == {"not run"}
    assert "torch is not installed" in finished.stdout


@pytest.mark.full
def test_with_no_gpu_nothing_passes(lab):
    finished = lab.call(TORCH_PYTHON, GPU_CHECK, "-o", "out", env=NO_GPU, code=1)

    assert set(outcomes(finished).values()) == {"not run"}
