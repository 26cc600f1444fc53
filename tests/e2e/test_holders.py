"""`dump` names the variable that holds each tensor. The job's own account is the oracle."""

import json
import random
import signal
from pathlib import Path

import pytest

from support import CACHE, CPU_TORCHES, JOBS, MIB, TORCH
from support.lab import wait_until

CYCLE = "a reference cycle that awaits gc: Tree.trunk → Tree.branches[*]"
# How to delete each owner that is not just a variable or an attribute.
STATEMENTS = {
    "adam.state[*]['exp_avg']": "for it in adam.state.values(): del it['exp_avg']",
    "adam.state[*]['exp_avg_sq']": "for it in adam.state.values(): del it['exp_avg_sq']",
    "adam.state[*]['step']": "for it in adam.state.values(): del it['step']",
    "mask → lru_cache": "mask.cache_clear()",
    "positions → lru_cache[77]": "positions.cache_clear()",
    "bound.args": "bound.__setstate__((print, (), bound.keywords, None))",
    "frozen['table']": "global frozen; del frozen",
    "objects[2]": "objects[2] = None",
    "<context> → variable": "variable.set(None)",
    "serve → held[0]": "held.clear()",
}
TORCH_3_15 = [TORCH[0], CACHE / "venvs/torch-3.15/bin/python"]
BUILDS = {
    "gpu": (TORCH, "cuda"),
    "gpu-jemalloc": (TORCH, "cuda"),
    "gpu-3.15": (TORCH_3_15, "cuda"),
    "3.11": (TORCH, "cpu"),
    "3.15": (TORCH_3_15, "cpu"),
} | {version: ([python], "cpu") for version, python in CPU_TORCHES.items()}
QUICK_BUILDS = ["gpu", "3.9", "3.12", "3.14"]


def run_line(job, line):
    job.send_line(line)
    return job.result()["freed"]


def deletion(owner):
    plain = f"global {owner}; del {owner}" if owner.isidentifier() else f"del {owner}"
    return STATEMENTS.get(owner, plain)


def held_by(lab, job, device="gpu:0"):
    return {it["path"]: it for it in lab.dump("--pid", job.pid).device(device)["held_by"]}


@pytest.mark.parametrize(
    "build",
    [pytest.param(it, marks=[] if it in QUICK_BUILDS else pytest.mark.full) for it in BUILDS],
)
def test_each_kind_of_holder_is_named_and_deleting_it_frees_what_was_said(lab, build):
    command, device = BUILDS[build]
    name, env = "gpu:0" if device == "cuda" else "cpu", {}
    if device == "cpu":
        lab.call("cc", "-O2", "-shared", "-fPIC", "-o", "host_bytes.so", JOBS / "host_bytes.c")
        env["LD_PRELOAD"] = lab.dir / "host_bytes.so"
    elif build == "gpu-jemalloc":
        env["LD_PRELOAD"] = "libjemalloc.so.2"
    job = lab.start(*command, JOBS / "holders.py", device, env=env)
    account = job.result()
    wait_until(lambda: Path(f"/proc/{job.pid}/syscall").read_text().startswith("0 0x0 "), "a read")
    holders = held_by(lab, job, name)

    found = {path: [it["tensors"], it["dtype"], it["shape"]] for path, it in holders.items()}
    assert {path: found.get(path) for path in account["expected"]} == account["expected"], found
    explained = sum(it["bytes"] for it in holders.values())
    assert 0.99 * account["allocated"] <= explained <= account["allocated"]
    kept_by = [holders[it]["kept_by"] for it in ["logger.losses[*]", "corner", CYCLE, "strong"]]
    assert (kept_by, holders["corner"]["view_bytes"]) == (["graph", "view", "cycle", None], 4)

    assert run_line(job, "pass") == holders.pop(CYCLE)["freed_bytes"]
    model = holders["network.stages[*].mix.weight"]
    assert (model["owner"], sorted(model["also_held_by"])) == (
        "network",
        ["adam", "logger", "stage"],
    )
    promised = {
        it["owner"]: it["freed_bytes"] for it in holders.values() if it["owner"] != "network"
    }
    assert {owner: run_line(job, deletion(owner)) for owner in promised} == promised

    model = held_by(lab, job, name)["network.stages[*].mix.weight"]
    assert run_line(job, deletion("network")) == model["freed_bytes"]
    others = sum(run_line(job, deletion(other)) for other in model["also_held_by"])
    own = sum(it["bytes"] for it in holders.values() if it["owner"] == "network")
    assert model["freed_bytes"] + others == own


@pytest.mark.parametrize(
    "build", ["3.11", *[pytest.param(it, marks=pytest.mark.full) for it in [*CPU_TORCHES, "3.15"]]]
)
def test_a_stale_pointer_in_uninitialized_memory_holds_nothing(lab, build):
    lab.call("cc", "-O2", "-shared", "-fPIC", "-o", "stale.so", JOBS / "stale_pointers.c")
    env = {"LD_PRELOAD": lab.dir / "stale.so", "PYTHONMALLOC": "malloc", "GLOO_SOCKET_IFNAME": "lo"}
    job = lab.start_paused(*BUILDS[build][0], JOBS / "stale_pointers.py", env=env)
    holders = held_by(lab, job, "cpu")
    for decoy in ["tensor", "wrapper", "node", "neighbor"]:
        holder = holders[decoy]
        assert (holder["freed_bytes"], holder["also_held_by"]) == (4096, []), decoy


def test_a_torchscript_module_holds_its_weights(lab):
    source = """
        import torch
        scripted = torch.jit.script(torch.nn.Linear(512, 512, bias=False))
        pause()
        """
    job = lab.start_paused(*lab.python(source, CPU_TORCHES["3.14"]))
    assert held_by(lab, job, "cpu")["scripted._c"]["bytes"] == MIB


# A faster job has more tensors for each later dump to walk.
@pytest.mark.full
@pytest.mark.parametrize("pause", ["0.04", "0.01"])
def test_every_dump_of_a_running_job_names_the_containers_that_grow(lab, pause):
    job = lab.start_paused(
        *lab.torch("""
        import collections, itertools, os, time, torch
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        outputs, by_step, queue = [], {}, collections.deque()

        def train():
            for step in itertools.count():
                output = model(torch.zeros(4, 64, device="cuda"))
                output.sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                outputs.append(output.detach()[:1].clone())
                by_step[f"step {step}"] = output.detach()[:2].clone()
                queue.append(output.detach()[:3].clone())
                if step == 20:
                    os.write(1, b"PAUSED\\n")
                time.sleep(float(os.environ["PAUSE"]))

        train()
        """),
        env={"PAUSE": pause},
    )
    shapes = {"outputs[*]": [1, 64], "by_step[*]": [2, 64], "queue[*]": [3, 64]}
    counts = dict.fromkeys(shapes, 0)
    for _ in range(100):
        dump = lab.dump("--pid", job.pid)
        holders = {it["path"]: it for it in dump.device()["held_by"]}
        # On the host there are only Adam's step counts, and a step's own scalars.
        assert 8 <= dump.device("cpu")["heap"]["explained_bytes"] < 1000
        assert {path: holders.get(path, {}).get("shape") for path in shapes} == shapes, holders
        assert all(holders[path]["tensors"] > count for path, count in counts.items())
        counts = {path: holders[path]["tensors"] for path in shapes}
        assert max(counts.values()) - min(counts.values()) <= 0.1 * max(counts.values())
        assert holders["model[0].weight"]["shape"] == [64, 64]


def test_the_text_has_holders_modules_and_tensors(lab):
    job = lab.start(*TORCH, JOBS / "holders.py", "cuda")
    job.result()
    text = " ".join(lab.memprof("dump", "--pid", job.pid, "--tensors").stdout.split())
    for expected in [
        "logger.losses[*] 20 × float32 [], and what their graphs saved",
        "corner a view that uses 4 B of it",
        "Deleting sys.last_traceback frees 1.3 MiB.",
        "stages[*] (3 × Stage)",
        "float32 [900, 384] sys.last_traceback → evaluate → scores",
        "custom → saved by CustomBackward",
    ]:
        assert expected in text
    assert lab.dump("--pid", job.pid, "--no-heap").device()["held_by"] is None


def test_a_process_without_pytorch_has_no_holders_and_says_why(lab):
    job = lab.start_paused(*lab.python("Cuda().allocate(MIB); pause()"))
    dump = lab.dump("--pid", job.pid)
    assert dump.device()["held_by"] is None
    assert dump.process()["heap_error"] == "the process has not imported PyTorch"


def test_unusual_holders_get_short_true_paths(lab):
    job = lab.start_paused(
        *lab.torch("""
        import ctypes, threading, torch, types
        new = lambda: torch_bytes(MIB)
        chain = None
        for _ in range(20_000):
            chain = types.SimpleNamespace(next=chain, data=torch_bytes(512))
        prompts = {"It's a secret\\x1b[2J" + "!" * 100: new()}
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([new()]))

        def work(batch, started):
            started.set()
            threading.Event().wait()

        def last():
            pause()

        started = threading.Event()
        threading.Thread(target=lambda: work(new(), started), daemon=True).start()
        started.wait()
        [new() if index < 3 else last() for index in range(4)]
        """)
    )
    holders = held_by(lab, job)
    assert {path: it["tensors"] for path, it in holders.items()} == {
        "chain.data": 1,
        "chain.next.data": 1,
        "chain.next.next.data": 1,
        "chain.next.next….data": 19_997,
        "prompts['It\\'s a secret\x1b[2J" + "!" * 14 + "…']": 1,
        "<list held by native code>[0]": 1,
        "work → batch": 1,
        "<listcomp> → <temporary>[*]": 3,
    }
    assert "\x1b" not in lab.memprof("dump", "--pid", job.pid, "--tensors").stdout


def test_records_chunks_tasks_and_shared_models_get_the_names_that_their_user_would(lab):
    job = lab.start_paused(
        *lab.torch("""
        import asyncio, torch
        from transformers.modeling_outputs import CausalLMOutput
        replies = [CausalLMOutput(logits=torch_bytes(MIB)) for _ in range(2)]
        chunks = list(torch_bytes(4 * MIB).chunk(4))
        model = torch.nn.Linear(512, 512, bias=False, device="cuda")
        model.weight.main_grad = torch_bytes(MIB)
        first, second = (model(torch.zeros(512, device="cuda")).sum() for _ in range(2))

        async def handle():
            cache = torch_bytes(MIB)
            await asyncio.sleep(1000)

        async def serve():
            for _ in range(3):
                asyncio.create_task(handle())
            await asyncio.sleep(0)
            pause()

        asyncio.run(serve())
        """)
    )
    device = lab.dump("--pid", job.pid).device()
    columns = ["tensors", "owner", "freed_bytes", "also_held_by"]
    holders = {it["path"]: [it[column] for column in columns] for it in device["held_by"]}
    assert holders["replies[*].logits"] == [2, "replies", 2 * MIB, []]
    assert holders["chunks[*]"] == [4, "chunks", 4 * MIB, []]
    assert holders["model.weight"] == [1, "model", 0, ["first", "second"]]
    assert holders["<task> → handle → cache"][0] == 3
    assert device["by_module"]["modules"][0]["parameters_bytes"] == MIB


@pytest.mark.full
def test_a_walk_of_a_damaged_heap_ends_with_an_answer_or_a_reason(lab):
    """Each round overwrites more words of a stopped job, with numbers and with its own pointers."""
    job = lab.start(*TORCH, JOBS / "holders.py", "cuda")
    job.result()
    job.send_signal(signal.SIGSTOP)
    maps = [line.split() for line in Path(f"/proc/{job.pid}/maps").read_text().splitlines()]
    spans = [it[0].split("-") for it in maps if it[1] == "rw-p" and it[5:] in ([], ["[heap]"])]
    spans = [range(int(start, 16), int(end, 16), 8) for start, end in spans]
    spans = [span for span in spans if len(span) < 64 * MIB]
    generator, explained = random.Random(1), []
    with open(f"/proc/{job.pid}/mem", "r+b", buffering=0) as memory:
        for damage in [0, 1_000, 3_000, 10_000, 30_000, 100_000]:
            places = generator.choices(spans, map(len, spans), k=2 * damage)
            addresses = [generator.choice(span) for span in places]
            for target, source in zip(addresses[::2], addresses[1::2], strict=True):
                memory.seek(source)
                values = [memory.read(8), generator.randbytes(8), source.to_bytes(8, "little")]
                memory.seek(target)
                memory.write(generator.choice(values))
            output = lab.memprof("dump", "--pid", job.pid, "--format", "json", timeout=60).stdout
            (process,) = json.loads(output)["processes"]
            heaps = [device["heap"] for device in process["devices"] if device["heap"]]
            assert heaps or process["heap_error"]
            explained.append(sum(heap["explained_bytes"] for heap in heaps))
    # Where the block table is lost too, a storage's damaged size can raise the figure.
    assert explained[0] != explained[-1], "the damage must reach what the walk reads"
