"""The script for real GPUs, as far as the simulated GPU can run it."""

import re

import pytest

from support import GPU_CHECK, TORCH, TORCH_PYTHON

SIMULATED = [
    "malloc",
    "native",
    "expandable",
    "async",
    "dump",
    "dump-expandable",
    "ledger",
    "oom",
    "whatif",
]


def outcomes(finished):
    return dict(re.findall(r"^([a-z-]+) +(passed|FAILED|not run)", finished.stdout, re.M))


@pytest.mark.full
def test_the_checks_pass_and_one_that_cannot_run_says_so(lab):
    finished = lab.call(*TORCH, GPU_CHECK, *SIMULATED, "jax", env={"PYTHONPATH": None})

    assert outcomes(finished) == dict.fromkeys(SIMULATED, "passed") | {"jax": "not run"}


@pytest.mark.full
def test_overhead_is_measured_and_a_job_that_dies_is_a_failure(lab):
    """The simulated GPU has no graphs, and the ratio of its host-bound steps means nothing."""
    finished = lab.call(*TORCH, GPU_CHECK, "overhead", "graphs", code=1)

    assert re.search(r"^overhead .* times a step", finished.stdout, re.M)
    assert outcomes(finished)["graphs"] == "FAILED"


def test_with_no_gpu_nothing_passes(lab):
    finished = lab.call(TORCH_PYTHON, GPU_CHECK, "dump", env={"LD_LIBRARY_PATH": None}, code=1)

    assert outcomes(finished) == {"dump": "not run"}
