"""Heap walks in a trace: the holders of leaks and OOMs, the tree of modules, and notebooks."""

import json
import signal

import pytest

from support import CPU_TORCHES, JOBS, MIB, TORCH, TORCH_PYTHON
from support.dashboard import unpacked
from support.lab import wait_until

LEAK = """
    import time, torch

    def serve():
        sessions, weights = {}, torch_bytes(200 * MIB)
        pause()
        for request in range(100_000):
            sessions[f"user {request}@example.org"] = torch.empty(256, 1024, device="cuda")
            time.sleep(0.01)

    serve()
    """
OOM = """
    import torch

    def fill():
        replies = {"my password": torch_bytes(3000 * MIB), "ready": torch_bytes(2000 * MIB)}
        pause()
        torch_bytes(4000 * MIB)

    fill()
    """


def finding(trace, kind):
    return next(it for it in trace.summary["findings"] if it["kind"] == kind)


def wait_for_walk(lab, condition):
    def has_walk():
        devices = [
            it for process in lab.analyze().summary["processes"] for it in process["devices"]
        ]
        return any(it["heap"] and condition(it) for it in devices)

    wait_until(has_walk, "a heap walk")


def sizes(tree, ending):
    """The parameters and the state under the outermost module whose path has this ending."""
    module = next(it for it in tree["modules"] if it["path"].endswith(ending))
    return [module["parameters_bytes"], module["optimizer_state_bytes"]]


@pytest.mark.parametrize("mode", ["plain", "lora", "resumed"])
def test_the_module_tree_has_the_exact_parameters_and_optimizer_state(lab, mode):
    run = lab.start_run(*TORCH, JOBS / "language_model.py", mode)
    job = run.result()
    wait_for_walk(lab, lambda device: device["by_module"] and not device["heap"]["is_cut"])
    dumped = lab.dump("--pid", job["pid"]).device()["by_module"]
    run.resume()
    assert run.finish() == 0
    trace = lab.analyze()
    device, expected = trace.device(), job["sizes"]

    endings = {
        "": "main → model",
        "layers": "layers[*]",
        "mlp.up_proj": "[*].mlp.up_proj",
        "q_proj": ".q_proj",
    }
    for tree in [dumped, device["by_module"]]:
        assert {part: sizes(tree, ending) for part, ending in endings.items()} == expected
    (roles,) = [
        it["inferred_peak_bytes"] for it in trace.process()["training"] if it["device"] == "gpu:0"
    ]
    assert [roles["parameters"], roles["optimizer_state"]] == expected[""]
    roots = [it for it in device["by_module"]["modules"] if it["depth"] == 0]
    parts = [*roots, device["by_module"]["outside"]]
    total = sum(size for it in parts for name, size in it.items() if name.endswith("_bytes"))
    assert total == device["peak_allocated_bytes"]
    assert (
        "layers[*] (8 × LlamaDecoderLayer)"
        in lab.memprof("analyze", "--full", lab.recording).stdout
    )


@pytest.mark.usefixtures("slow_capture")
@pytest.mark.parametrize(
    "python", [TORCH_PYTHON, *CPU_TORCHES.values()], ids=["3.11", *CPU_TORCHES]
)
def test_activations_and_gradients_at_the_peak_belong_to_their_modules(lab, python):
    """The layers share their source lines, and each has activations of a size of its own."""
    source = """
        import torch
        from torch import nn

        class Widen(nn.Module):
            def __init__(self, times):
                super().__init__()
                self.times, self.gain = times, nn.Parameter(torch.ones(256))

            def forward(self, x):
                return (x.repeat(self.times, 1) * self.gain)[:len(x)].clone()

        model = nn.ModuleDict({"small": Widen(4), "large": Widen(16)})
        teacher = nn.Linear(512, 512, bias=False)
        for step in range(3):
            loss = model["large"](model["small"](torch.ones(1024, 256))).sum()
            if step == 2:
                torch.empty(100 * MIB, dtype=torch.uint8)
            loss.backward()
        """
    tree = lab.run(*lab.python(source, python)).device("cpu")["by_module"]
    columns = ["parameters_bytes", "gradients_bytes", "activations_bytes"]
    assert {it["path"]: [it[column] for column in columns] for it in tree["modules"]} == {
        "model": [2048, 2048, 20 * MIB],
        "model.large": [1024, 1024, 16 * MIB],
        "model.small": [1024, 1024, 4 * MIB],
        "teacher": [MIB, 0, 0],
    }


def test_a_second_model_is_parameters_and_a_bucket_is_not(lab):
    source = """
        import torch
        from torch import distributed, nn
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        ddp = nn.parallel.DistributedDataParallel(nn.Linear(1024, 1024, bias=False))
        for step in range(4):
            ddp(torch.ones(8, 1024)).sum().backward()
        average = nn.Linear(1024, 2048, bias=False)
        torch.empty(100 * MIB, dtype=torch.uint8)
        """
    trace = lab.run(*lab.python(source, TORCH_PYTHON), env={"GLOO_SOCKET_IFNAME": "lo"})
    assert trace.process()["training"][0]["inferred_peak_bytes"]["parameters"] == 12 * MIB
    holders = {it["path"]: it["bytes"] for it in trace.device("cpu")["held_by"]}
    assert holders["ddp.reducer"] // MIB == 4


@pytest.mark.usefixtures("slow_capture")
def test_a_leak_names_its_holder_and_its_site_shows_the_shape(lab):
    source = """
        import torch
        kept, unrelated = [], torch_bytes(900 * MIB)
        for step in range(200):
            kept.append(torch.empty(512, 1024, dtype=torch.float16, device="cuda"))
        """
    trace = lab.run(*lab.torch(source))
    leak = finding(trace, "leak_suspected")
    (site,) = [it for it in trace.process()["sites"] if it["line"] == leak["site"]["line"]]
    assert (leak["held_by"], site["held_by"]) == ("kept[*]", "kept[*]")
    assert site["shapes"] == [{"dtype": "float16", "shape": [512, 1024], "blocks": 200}]
    assert "Verdict: a leak in `kept[*]`" in trace.finished.stdout
    tensors = lab.analyze(flags=["--tensors"]).device()["tensors"]
    assert [it["name"] for it in tensors[:2]] == ["unrelated", "kept[0]"]
    assert tensors[1]["site"]["line"] == site["line"]
    assert lab.run(*lab.torch(source), flags=["--no-heap"]).device()["held_by"] is None


def test_a_leak_that_is_gone_by_the_end_was_named_as_it_grew(lab):
    run = lab.start_run(*lab.torch(LEAK.replace("100_000", "400")))
    run.wait_for_pause()
    run.resume()
    assert run.finish() == 0
    assert finding(lab.analyze(), "leak_suspected")["held_by"] == "serve → sessions[*]"


def test_tracking_counters_names_the_holder_that_grew(lab):
    job = lab.start_paused(*lab.torch(LEAK))
    job.resume()
    tracker = lab.track("--pid", job.pid, "--level", "counters", "--interval", "0.1")
    wait_until(lambda: lab.analyze().summary["findings"], "the growth")
    assert tracker.finish(signal.SIGINT) == 0
    trace = lab.analyze()
    assert finding(trace, "high_memory_growth")["held_by"] == "serve → sessions[*]"
    assert trace.device()["heap"]["reason"] == "end"


@pytest.mark.usefixtures("slow_capture")
def test_an_oom_names_the_models_that_a_cache_has_kept(lab):
    source = """
        import functools, torch

        @functools.lru_cache
        def biases(network):
            return [layer.bias for layer in network]

        def run_fold():
            layers = [torch.nn.Linear(8192, 8192, device="cuda") for _ in range(7)]
            torch.optim.SGD(biases(torch.nn.Sequential(*layers)), lr=1)

        while True:
            run_fold()
        """
    oom = finding(lab.run(*lab.torch(source), code=1), "out_of_memory")
    assert oom["held_by"] == "biases → lru_cache.keys()[*][0]"
    assert oom["post_mortem"]["held_by"][0]["tensors"] == 4 * 14


@pytest.mark.usefixtures("slow_capture")
def test_an_oom_names_the_traceback_that_kept_the_first_try(lab):
    source = """
        import code, torch

        def attempt(width):
            layers = [torch.nn.Linear(8192, 8192, device="cuda") for _ in range(20)]
            network = torch.nn.Sequential(*layers)
            del layers
            network(torch.zeros(1, width, device="cuda"))

        code.InteractiveInterpreter(globals()).runsource("attempt(7)")
        attempt(8192)
        """
    trace = lab.run(*lab.torch(source), flags=["--full"], code=1)
    oom = finding(trace, "out_of_memory")
    assert oom["held_by"] == "sys.last_traceback → attempt → network"
    assert "Also held by sys.last_value" in " ".join(trace.finished.stdout.split())


@pytest.mark.parametrize("verb", ["run", "track"])
def test_a_bundle_names_the_holders_without_their_keys(lab, verb):
    if verb == "run":
        job = tracer = lab.start_run(*lab.torch(OOM), flags=["--oom-flight-recorder"])
        job.wait_for_pause()
    else:
        job = lab.start_paused(
            *lab.torch(
                OOM.replace("    fill()\n", "    try: fill()\n    except Exception: pause()\n")
            )
        )
        tracer = lab.track("--pid", job.pid, "--oom-flight-recorder")
    job.resume()
    (bundle,) = wait_until(lambda: list(lab.dir.glob("oom_dumps/oom_dump_*")), "the bundle")
    tracer.finish(signal.SIGINT if verb == "track" else None)

    def paths(failure):
        return [it["path"].split("→ ")[-1] for it in failure["post_mortem"]["held_by"]]

    stored = json.loads((bundle / "postmortem.json").read_text())["failure"]
    replayed = finding(lab.analyze(bundle), "out_of_memory")
    assert paths(stored) == paths(replayed) == ["replies[*]", "replies['ready']"]
    assert paths(finding(lab.analyze(), "out_of_memory"))[0] == "replies['my password']"
    files = [(bundle / name).read_bytes() for name in ["postmortem.txt", "recording.memprof"]]
    for contents in [*files, unpacked(bundle / "dashboard.html")]:
        assert b"replies[*]" in contents and b"replies['my" not in contents


@pytest.mark.usefixtures("slow_capture")
def test_a_notebook_has_its_outputs_and_its_traceback_named_and_its_cells_as_sites(lab):
    cells = [
        "import gc, torch",
        "network = torch.nn.Linear(4096, 4096, bias=False, device='cuda')\nnetwork",
        "def fail():\n    scratch = torch.empty(2**23, device='cuda')\n    1 / 0\nfail()",
        "del network; gc.collect(); print(torch.cuda.memory_allocated())",
    ]
    run = lab.start_run(*TORCH, JOBS / "notebook.py", *cells)
    job = run.result()
    holders = lab.dump("--pid", job["kernel"]).device(pid=job["kernel"])["held_by"]
    run.resume()
    assert run.finish() == 0

    sizes = {it["path"]: it["bytes"] for it in holders}
    assert sizes == {"Out[2].weight": 64 * MIB, "sys.last_traceback → fail → scratch": 32 * MIB}
    assert sum(sizes.values()) == int(job["output"])
    assert "_2" in holders[0]["also_held_by"]
    sites = lab.analyze().process(job["kernel"])["sites"]
    assert [(it["file"], it["line"], it["source"]) for it in sites if it["live_bytes"] > MIB] == [
        ("Cell In[2]", 1, cells[1].splitlines()[0]),
        ("Cell In[3]", 2, "scratch = torch.empty(2**23, device='cuda')"),
    ]
