"""A real training run: its stacks against PyTorch's own history, and its steps and phases."""

import pytest

from support import JOBS, MIB, TORCH, TORCH_PYTHON
from support.events import allocations, line_of, python_frames
from support.lab import Lab, pick

SCRIPT = JOBS / "recorded_training.py"
STEPS, BATCH_BYTES = 6, 2 * MIB


@pytest.fixture(scope="module")
def run(tmp_path_factory, capture):
    lab = Lab(tmp_path_factory.mktemp("training"), capture)
    trace = lab.run(*TORCH, SCRIPT)
    trace.tensors = [
        a for a in allocations(lab) if a["layer"] == "framework" and a["device"] != "Cpu"
    ]
    (trace.training,) = [part for part in trace.process()["training"] if part["device"] == "gpu:0"]
    trace.sites = [site for site in trace.process()["sites"] if site["device"] == "gpu:0"]
    return trace


def test_every_allocations_frames_equal_pytorchs_history(run):
    history = run.result["history"]
    assert [tensor["address"] for tensor in run.tensors] == [address for address, _ in history]

    compared = 0
    for tensor, (_, expected) in zip(run.tensors, history):
        frames = python_frames(tensor["stack"])
        if expected and expected[-1][1] in ["<module>", "_bootstrap"]:
            compared += 1
            assert frames == expected
        else:
            # On the autograd thread, the frames that called backward() lie beneath its own.
            assert frames[: len(expected)] == expected
            assert [str(SCRIPT), "train", line_of(SCRIPT, "# backward call")] in frames[
                len(expected) :
            ]
    assert 100 < compared < len(history) - 50


def test_sites_add_up_at_the_end_and_at_the_peak(run):
    assert sum(site["live_bytes"] for site in run.sites) == run.device()["allocated_bytes"]
    assert sum(site["bytes_at_peak"] for site in run.sites) == run.device()["peak_allocated_bytes"]
    assert line_of(SCRIPT, "# custom backward") in [site["line"] for site in run.sites]


def test_steps_and_phases_come_with_no_change_to_the_job(run):
    steps = run.training["steps"]
    phases = {phase["phase"]: phase for phase in run.training["phases"]}

    assert [step["step"] for step in steps] == list(range(STEPS + 1))
    assert steps[4]["end_total_bytes"] - steps[3]["end_total_bytes"] == 4096
    assert max(step["peak_total_bytes"] for step in steps) == run.device()["peak_allocated_bytes"]
    assert phases["setup"]["allocated_bytes"] == run.result["parameters"]
    assert phases["data_loading"]["allocated_bytes"] == STEPS * BATCH_BYTES
    assert phases["optimizer"]["live_bytes"] == run.result["optimizer_state"]
    assert phases["backward"]["allocated_bytes"] > STEPS * run.result["gradients"]


def test_the_peak_splits_into_roles(run):
    roles = run.training["inferred_peak_bytes"]

    # This model peaks in the optimizer's step, when all its gradients exist.
    expected = pick(run.result, ["parameters", "gradients", "optimizer_state"])
    assert pick(roles, expected) == expected
    assert sum(roles.values()) == run.device()["peak_allocated_bytes"]
    assert "inferred" in run.finished.stdout


def test_functions_and_ranges_have_their_allocated_and_freed_bytes(run):
    ranges = {entry["name"]: entry for entry in run.process()["ranges"]}
    functions = {f["function"]: f for f in run.process()["functions"] if f["device"] == "gpu:0"}

    expected = {
        "allocations": 2 * STEPS,
        "allocated_bytes": STEPS * 5120,
        "freed_bytes": STEPS * 1024,
        "peak_bytes": STEPS * 4096 + 1024,
    }
    assert pick(ranges["logging é"]["devices"][0], expected) == expected
    assert ranges["logging é"]["calls"] == ranges["Optimizer.step#Adam.step"]["calls"] == STEPS
    assert 0 < ranges["logging é"]["seconds"] < run.process()["end_seconds"]
    expected = {
        "allocations": STEPS,
        "freed_bytes": STEPS * BATCH_BYTES,
        "peak_bytes": 2 * BATCH_BYTES,
    }
    assert pick(functions["to_gpu"], expected) == expected


@pytest.mark.usefixtures("slow_capture")
def test_on_the_cpu_with_checkpointing_and_a_backward_that_raises(lab):
    source = """
        import torch
        from torch.utils.checkpoint import checkpoint
        weight = torch.ones(1000, requires_grad=True)
        def block(tensor):
            return tensor.repeat(100).relu()  # block
        checkpoint(block, weight, use_reentrant=True).sum().backward()
        broken = weight * 2
        broken.register_hook(lambda _: 1 / 0)
        try:
            broken.sum().backward()
        except ZeroDivisionError:
            kept = torch.ones(12345, dtype=torch.uint8)
        """
    trace = lab.run(*lab.python(source, TORCH_PYTHON))

    phases = {phase["phase"]: phase for phase in trace.process()["training"][0]["phases"]}
    assert phases["backward"]["allocated_bytes"] > 2 * 400_000, "the block runs again in backward"
    assert phases["other"]["live_bytes"] >= 12345 > phases["backward"]["live_bytes"] >= 4000


@pytest.mark.usefixtures("slow_capture")
def test_a_model_that_is_built_after_a_first_batch_is_still_parameters(lab):
    source = """
        import torch
        width = next(iter(torch.utils.data.DataLoader(torch.zeros(8, 1024)))).shape[1]
        model = torch.nn.Linear(width, 1024, bias=False).cuda()
        for _ in range(3):
            model(torch.ones(8, width, device=0)).sum().backward()
        """
    (training, *_) = lab.run(*lab.torch(source)).process()["training"]

    assert training["inferred_peak_bytes"]["parameters"] == 4 << 20


def steps_and_phases(trace):
    (training,) = [part for part in trace.process()["training"] if part["device"] == "gpu:0"]
    return training["steps"][1:], {phase["phase"]: phase for phase in training["phases"]}


@pytest.mark.usefixtures("slow_capture")
def test_a_no_grad_loop_is_evaluation_and_a_frozen_teacher_is_not(lab):
    source = """
        import torch
        from torch import nn
        student, teacher = nn.Linear(256, 256).cuda(), nn.Linear(256, 4096).cuda()
        optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
        for epoch in range(2):
            for _ in range(3):
                batch = torch.ones(2048, 256, device=0)
                with torch.no_grad():
                    target = teacher(batch)[:, :256].clone()
                nn.functional.mse_loss(student(batch), target).backward()
                optimizer.step()
            with torch.no_grad():
                for _ in range(2):
                    student(torch.ones(1, 256, device=0).expand(200 * 1024, 256))
        """
    trace = lab.run(*lab.torch(source))
    steps, phases = steps_and_phases(trace)

    assert [32 * MIB < step["peak_total_bytes"] < 100 * MIB for step in steps] == [True] * 6
    assert phases["evaluation"]["peak_total_bytes"] == trace.device()["peak_allocated_bytes"]
    assert phases["forward"]["peak_total_bytes"] < 100 * MIB
    assert "\n  evaluation " in lab.memprof("analyze", "--full", lab.recording).stdout
