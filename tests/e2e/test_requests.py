"""A recording has what a replay needs: each request, the allocator's setup and `empty_cache()`."""

import pickle
import signal

import duckdb
import pytest

from support import MIB, bare_torch

SETUP = ["torch_version", "allocator_settings", "set_allocator_settings", "memory_limit"]
# This is longer than a range's name may be.
CONF = (
    "max_split_size_mb:300,garbage_collection_threshold:0.75,"
    "roundup_power2_divisions:[256:2,512:2,1024:4,>:8]"
)


def rows(lab, columns, events):
    lab.memprof("export", lab.recording, "--output", "x.parquet")
    query = f"SELECT {columns} FROM '{lab.dir}/x.parquet' WHERE event IN ? AND after_end = 0"
    on_gpu = " AND device IS DISTINCT FROM 'cpu'"
    return [list(row) for row in duckdb.execute(query + on_gpu, [events]).fetchall()]


def outline(lab):
    """The setup and the calls of `empty_cache()`, with one `alloc` for each run of allocations."""
    found = rows(lab, "event, name, size", [*SETUP, "empty_cache", "alloc"])
    found = [
        (event,) if event == "alloc" else (event, size if name is None else name)
        for event, name, size in found
    ]
    return [it for it, last in zip(found, [None, *found]) if it != last or it != ("alloc",)]


def history(snapshot):
    keys, actions = ["action", "addr", "size", "stream"], ["alloc", "free_requested"]
    entries = snapshot["device_traces"][0]
    return [[entry[key] for key in keys] for entry in entries if entry["action"] in actions]


def live_blocks(snapshot):
    return sorted(
        (block["address"], block["size"], block["requested_size"], segment["stream"])
        for segment in snapshot["segments"]
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    )


@pytest.mark.usefixtures("capture")
def test_requests_and_setup_match_pytorchs_own(lab):
    source = f"""
        import pickle, random, torch
        # The variable counts until the allocator is first used, and the older name comes first.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = {CONF!r}
        torch.cuda.memory._record_memory_history(context=None)
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:999"
        rng, live = random.Random(1), []
        streams = [torch.cuda.current_stream(), torch.cuda.Stream()]
        def work():
            for _ in range(200):
                size = rng.choice([4096, rng.randrange(1, 1 << rng.randrange(9, 23))])
                with torch.cuda.stream(rng.choice(streams)):
                    live.append(torch_bytes(size))
                if rng.random() < 0.5:
                    live.pop(rng.randrange(len(live)))
        work()
        torch.cuda.empty_cache()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.125)
        # The second of these needs a retry, which empties the cache too.
        torch_bytes(500 * MIB)
        torch_bytes(600 * MIB)
        torch.cuda.set_per_process_memory_fraction(1.0)
        work()
        torch._C._accelerator_setAllocatorSettings("max_split_size_mb:64")
        work()
        with open("own.pickle", "wb") as file:
            pickle.dump(torch.cuda.memory._snapshot(), file)
        retries = torch.cuda.memory_stats()["num_alloc_retries"]
        report(version=torch.__version__, total=torch.cuda.mem_get_info()[1], retries=retries)
        """
    trace = lab.run(*lab.torch(source), env={"PYTORCH_ALLOC_CONF": "max_split_size_mb:100"})
    lab.memprof("export", lab.recording, "--output", "x.pickle")
    own, exported = (pickle.loads((lab.dir / f"{it}.pickle").read_bytes()) for it in ["own", "x"])

    requests = [entry[1:] for entry in history(own) if entry[0] == "alloc"]
    assert len(requests) == 602 and len({stream for *_, stream in requests}) == 2
    assert rows(lab, "address, requested_size, stream", ["alloc"]) == requests
    assert history(exported) == history(own)
    assert live_blocks(exported) == live_blocks(own)
    assert exported["allocator_settings"] == {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}
    assert trace.result["retries"] == 1
    assert outline(lab) == [
        ("torch_version", trace.result["version"]),
        ("allocator_settings", CONF),
        ("alloc",),
        ("empty_cache", None),
        ("empty_cache", None),
        ("memory_limit", trace.result["total"] // 8),
        ("alloc",),
        ("memory_limit", None),
        ("alloc",),
        ("set_allocator_settings", "max_split_size_mb:64"),
        ("alloc",),
    ]
    assert all(name.startswith("cu") for name in trace.calls())


def test_a_late_attach_has_the_setup_and_the_requests_from_then_on(lab):
    source = """
        import torch
        os.environ["PYTORCH_ALLOC_CONF"] = "max_split_size_mb:100"
        torch.cuda.set_per_process_memory_fraction(0.25)
        before = torch_bytes(MIB)
        pause()
        after = torch_bytes(1001)
        report(version=torch.__version__, total=torch.cuda.mem_get_info()[1])
        pause()
        """
    job = lab.start_paused(*lab.torch(source))
    tracker = lab.track("--pid", job.pid)
    job.resume()
    truth = job.result()
    tracker.finish(signal.SIGINT)

    *setup, last = outline(lab)
    assert last == ("alloc",) and dict(setup) == {
        "torch_version": truth["version"],
        "allocator_settings": "max_split_size_mb:100",
        "memory_limit": truth["total"] // 4,
    }
    assert rows(lab, "size, requested_size, stream", ["alloc"]) == [[1024, 1001, 0]]


@pytest.mark.parametrize(
    ("version", "conf"), [("2.1.2", CONF), ("2.6.0", None), ("2.6.0", CONF), ("2.11.0", None)]
)
def test_older_wheels_have_requests_and_setup(lab, version, conf):
    bare_torch.prepare(lab, version, ["raw_alloc_with_stream", "emptyCache", "setMemoryFraction"])
    source = """
        import bare_allocator, random
        allocator, rng, requests = bare_allocator.BareAllocator(), random.Random(1), []
        allocator.set_memory_fraction(0.5)
        allocator.empty_cache()
        for _ in range(200):
            size = rng.choice([512, rng.randrange(1, 1 << 22)])
            stream = rng.choice([0, 0x5570_1230])
            requests.append([allocator.allocate_on(stream, size), size, stream])
        if sys.argv[1] != "2.11.0":
            allocator.set_settings(b"max_split_size_mb:64")
        report(requests=requests)
        """
    trace = lab.run(*lab.python(source), version, env={"PYTORCH_CUDA_ALLOC_CONF": conf})

    assert rows(lab, "address, requested_size, stream", ["alloc"]) == trace.result["requests"]
    found = outline(lab)
    assert sorted(found[:3]) == [
        ("allocator_settings", conf or ""),
        ("empty_cache", None),
        ("memory_limit", 4096 * MIB),
    ]
    changes = [("set_allocator_settings", "max_split_size_mb:64")] if version != "2.11.0" else []
    assert found[3:] == [("alloc",), *changes]
