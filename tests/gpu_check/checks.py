"""Each check compares memprof's answer with the job's own, and says what it found or raises."""

import json
import re
import statistics
from functools import partial

from evidence import NotRun, line_in_job, require
from scenarios import EXPANDABLE

MIB = 1 << 20
# A context, with the kernels that it has loaded.
MAX_REST_BYTES = 1280 * MIB
# `MAX_CONTEXT_BYTES` of the findings. Their limit for an idle process, 1 GiB, follows from it.
MAX_CONTEXT_BYTES = 768 * MIB
# NVML rounds, and the driver's page tables grow with the pool.
NVML_SLACK_BYTES = 16 * MIB
# A sample's calls must fit well within the default interval of 0.2 s.
MAX_NVML_SECONDS = 0.05
MAX_OVERHEAD = 1.15
TOTALS = ["allocated_bytes", "peak_allocated_bytes"]


def mib(size):
    return f"{size / MIB:.1f} MiB"


def equal(what, found, expected):
    require(found == expected, f"{what}: memprof has {found}, and the job {expected}")


def same_counters(result, process, keys=None):
    for key in keys or result["counters"]:
        equal(key, process.gpu[key], result["counters"][key])
    return f"equal totals, with a peak of {mib(result['counters']['peak_allocated_bytes'])}"


def live_tensors_at(process, line):
    return sum(it["live_bytes"] for it in process.sites_at(line, "gpu") if it["in_allocated"])


def same_lines(result, process):
    """PyTorch's recorder has no stack for what its backward threads allocate."""
    require(result["lines"], "PyTorch's recorder has no line to compare with")
    for line, size in result["lines"].items():
        equal(f"the live bytes of jobs.py:{line}", live_tensors_at(process, int(line)), size)
    return f"equal bytes at {len(result['lines'])} lines"


def same_blocks(result, process):
    live = [it for it in process.gpu["blocks"] or [] if it["state"] == "active_allocated"]
    found, expected = (
        {(it["address"], it["size"]) for it in live},
        set(map(tuple, result["blocks"])),
    )
    require(found == expected, f"{len(found ^ expected)} blocks differ, of {len(expected)}")
    return f"{len(found)} equal blocks"


def holders_of(process):
    walk, reason = process.gpu["heap"], process["heap_error"] or "no walk found any"
    if walk and walk["is_cut"]:
        reason = f"the walk stopped at its limit, after {walk['objects']} objects"
    require(process.gpu["held_by"], f"there are no holders: {reason}")
    return process.gpu["held_by"]


def same_model(result, process):
    holders_of(process)
    roots = [it for it in process.gpu["by_module"]["modules"] if it["depth"] == 0]
    found = {it["path"]: it["parameters_bytes"] for it in roots}
    equal("the parameters", found, {"state.model": result["parameters_bytes"]})
    return f"{mib(result['parameters_bytes'])} of parameters in state.model"


def same_holders(result, process):
    leak, keys = result["leak"], ["bytes", "tensors", "dtype", "shape"]
    found = [
        [it[k] for k in keys] for it in holders_of(process) if it["path"] == "state.history[*]"
    ]
    expected = [leak["steps"] * leak["each"], leak["steps"], "float32", [1024, 1024]]
    equal("state.history[*]", found, [expected])
    return f"{mib(expected[0])} in state.history[*]; {same_model(result, process)}"


def rest_of(result, process):
    """What NVML charges beyond all that memprof can name."""
    used, reading = process.gpu["used_bytes"], result["nvml"]
    if reading["process_bytes"] is None and used is None:
        raise NotRun(reading.get("error", "NVML does not list the job's memory under its PID"))
    require(used is not None, f"used is unknown: {process.gpu['unknown'].get('used')}")
    if (own := reading["process_bytes"]) is not None:
        require(abs(used - own) <= NVML_SLACK_BYTES, f"used is {mib(used)}, and NVML's {mib(own)}")
    rest = process.gpu["breakdown"]["rest_bytes"]
    require(0 < rest <= MAX_REST_BYTES, f"the rest is {mib(rest)}")
    return rest


def tensors(evidence, scenario):
    run = evidence[scenario]
    compared = [same_counters, same_lines, same_blocks]
    return "; ".join(compare(run.result, run.process()) for compare in compared)


def one_capture(evidence, capture):
    if capture == "ebpf":
        evidence.need_ebpf()
    # Without eBPF, the default is the library alone.
    scenario = capture if evidence.has_ebpf else "training"
    run = evidence[scenario]
    detail, process = tensors(evidence, scenario), run.process()
    segments = [it for it in process["sites"] if it["owner"] == "pool"]
    require(process.calls.get("cudaMalloc"), f"no cudaMalloc is among {sorted(process.calls)}")
    others = [it for it in process["sites"] if it["owner"] and it not in segments]
    seen = process.gpu["driver_bytes"] - sum(
        it["live_bytes"] for it in others if it["device"] != "cpu"
    )
    equal("the pool's segments", seen, run.result["counters"]["reserved_bytes"])
    return f"{detail}; {process.calls['cudaMalloc']} calls of cudaMalloc"


def holders(evidence):
    run = evidence["training"]
    return same_holders(run.result, run.process())


def rest(evidence, scenario="training"):
    run = evidence[scenario]
    return f"the rest is {mib(rest_of(run.result, run.process()))}"


def leak(evidence):
    run = evidence["training"]
    known = run.result["leak"]
    found = [
        (line_in_job(it), it["held_by"], it["evidence"]["bytes_per_step"])
        for it in run.findings("leak_suspected")
    ]
    equal("the leaks", found, [(known["line"], "state.history[*]", known["each"])])
    steps = [
        it["calls"] for it in run.process()["ranges"] if it["name"].startswith("Optimizer.step")
    ]
    equal("the steps", steps, [known["steps"]])
    return f"{mib(known['each'])} in each of {known['steps']} steps, at its line"


def owned(evidence, scenario, owner, library, may_take_nothing=False):
    evidence.need_ebpf()
    process = evidence[scenario].process()
    outside = [it for it in process["sites"] if it["owner"] != "pool" and not it["in_allocated"]]
    for site in outside:
        place = f"{site['device']} at jobs.py:{line_in_job(site)}"
        require(site["owner"], f"an allocation on {place} has no owner")
        callers = [it["library"].rsplit("/")[-1] for it in site["stack"] if it["library"]]
        caller = next((it for it in callers if not re.match(r"libcuda(rt)?[.-]", it)), "")
        is_right = site["owner"] == owner or not caller.startswith(library)
        require(is_right, f"an allocation of {caller} on {place} is given to {site['owner']}")
    sites = [it for it in outside if it["owner"] == owner and it["device"] != "cpu"]
    if not sites and may_take_nothing:
        raise NotRun(f"{owner} took no GPU memory of its own that memprof saw")
    require(
        sites, f"{owner} owns nothing; the owners are {sorted({it['owner'] for it in outside})}"
    )
    require(any(map(line_in_job, sites)), f"none of {owner}'s allocations has a line of the job")
    return f"{owner} holds {mib(sum(it['live_bytes'] for it in sites))}, from {len(sites)} sites"


def runtime_call(evidence, runtime):
    evidence.need_ebpf()
    run = evidence["runtimes"]
    process, (line, size) = run.process(), run.result[runtime]
    found = [(it["allocations"], it["live_bytes"]) for it in process.sites_at(line, "gpu")]
    equal(f"the allocations and bytes of jobs.py:{line}", found, [(1, size)])
    return run.result, process


def shared_runtime(evidence):
    _, process = runtime_call(evidence, "shared")
    equal("the calls of cudaMalloc", process.calls.get("cudaMalloc"), 1)
    return "a cudaMalloc counts once, at its line"


def static_runtime(evidence):
    result, process = runtime_call(evidence, "static")
    equal("the calls of cuMemAlloc_v2", process.calls.get("cuMemAlloc_v2"), 2)
    equal("the peak", process.gpu["peak_driver_bytes"], result["reset_bytes"])
    equal("the end", process.gpu["driver_bytes"], result["static"][1] + result["shared"][1])
    return "its cudaMalloc and cudaDeviceReset are seen, and its exit erases nothing"


def dumped(evidence, scenario, compare=same_holders):
    run = evidence[scenario]
    process = run.process(run.load("dump.json"))
    return "; ".join(it(run.result, process) for it in [same_counters, same_blocks, compare])


def out_of_memory(evidence):
    run = evidence["oom"]
    result, process = run.result, run.process()
    found = [(it["cause"], line_in_job(it)) for it in run.findings("out_of_memory")]
    equal("the OOMs", found, [("live_tensors", result["line"])])
    largest = [
        it["path"] for it in run.findings("out_of_memory")[0]["post_mortem"]["held_by"] or []
    ]
    equal("the largest holder", largest[:1], ["state.kept[*]"])
    refused = process.gpu["last_refused_bytes"]
    require(0 <= refused - result["size"] < 2 * MIB, f"the refused request is {refused} bytes")
    return f"live_tensors, with its line and holder; {same_counters(result, process)}"


def whatif(evidence):
    """Replays a trace under expandable segments, and compares that with a run under them."""
    answer = evidence["training"].ask("whatif", "--alloc-conf", EXPANDABLE)
    require(answer["exact"], f"the replay is not exact: {answer['inexact_because']}")
    real = evidence["expandable"].result["counters"]
    for key in ["peak_allocated_bytes", "peak_reserved_bytes"]:
        equal(f"{key} under {EXPANDABLE}", answer[key], real[key])
    return f"it predicts both peaks under {EXPANDABLE}"


def context_size(evidence):
    result = evidence["context"].results[0]
    reading, before = result["nvml"], result["before"]["device_bytes"]
    used = reading["process_bytes"]
    if used is None and None not in (before, reading["device_bytes"]):
        used = reading["device_bytes"] - before
    if used is None:
        raise NotRun(reading.get("error", "NVML gives no used memory"))
    size = used - result["counters"]["reserved_bytes"]
    detail = f"a context takes {mib(size)}; the findings assume up to {mib(MAX_CONTEXT_BYTES)}"
    require(0 < size <= MAX_CONTEXT_BYTES, detail)
    return detail


def steady_rest(evidence):
    run = evidence["context"]
    dumps = [run.process(run.load(name)) for name in ["small.json", "large.json"]]
    before, after = map(rest_of, run.results, dumps)
    detail = f"the rest is {mib(before)}, and {mib(after)} after 1 GiB more"
    require(abs(after - before) <= NVML_SLACK_BYTES, detail)
    return detail


def nvml_times(evidence):
    result = evidence["context"].load("nvml.jsonl")
    if "error" in result:
        raise NotRun(result["error"])
    medians = {name: statistics.median(times) for name, times in result["seconds"].items()}
    detail = ", ".join(f"{name} {seconds * 1e3:.2f} ms" for name, seconds in medians.items())
    is_quick = medians["used"] + medians["processes"] <= MAX_NVML_SECONDS
    require(is_quick, f"{detail}; a sample may take {MAX_NVML_SECONDS * 1e3:g} ms")
    return detail


def late_attach(evidence):
    run = evidence["late"]
    (before, after), process = run.results, run.process()
    detail = same_counters(after, process)
    if not evidence.has_ebpf:
        return f"{detail}, at level counters"
    leak = after["leak"]
    steps = leak["steps"] - before["leak"]["steps"]
    equal(
        "the bytes since the attach", live_tensors_at(process, leak["line"]), steps * leak["each"]
    )
    older = sum(it["live_bytes"] for it in process["sites"] if it["before_tracing"])
    require(older >= before["leak"]["steps"] * leak["each"], f"only {mib(older)} are from before")
    return f"{detail}; {mib(older)} from before, and the later blocks at their line"


def agent(evidence):
    run = evidence["agent"]
    metrics, result = (run.dir / "metrics.txt").read_text(), run.result

    def value(name):
        pattern = rf'^memprof_process_{name}{{(?=.*\bpid="{result["pid"]}")(?=.*"gpu:).*}} (\S+)$'
        return next((int(float(it)) for it in re.findall(pattern, metrics, re.M)), None)

    health = run.load("healthz.txt")
    require(health["status"] == "ok", f"its health is {json.dumps(health)}")
    for name in ["allocated_bytes", "reserved_bytes"]:
        equal(name, value(name), result["counters"][name])
    if (own := result["nvml"]["process_bytes"]) is None:
        return "its metrics have the job's allocated and reserved; NVML does not list the job"
    used = value("used_bytes")
    require(used and abs(used - own) <= NVML_SLACK_BYTES, f"used is {used}, and NVML's {own}")
    return "its metrics have the job's allocated, reserved and used"


def pinned(evidence):
    run = evidence["loader"]
    line, size = run.result["pinned"]
    found = [it["live_bytes"] for it in run.process().sites_at(line, "cpu") if it["owner"]]
    equal(f"the pinned bytes of jobs.py:{line}", found, [size])
    return f"{mib(size)} at its line"


def workers(evidence):
    run = evidence["loader"]
    require(len(run.result["samples"]) == 2, "the job did not have two workers")
    for pid, line, count in run.result["samples"]:
        worker = run.process(pid=pid)
        equal("a worker's parent", worker["parent_pid"], run.result["pid"])
        found = [it["allocations"] for it in worker.sites_at(line, "cpu")]
        equal(f"a worker's tensors from jobs.py:{line}", found, [count])
        require(not any(it["allocated_bytes"] for it in worker.gpus), "a worker has GPU tensors")
    return f"each worker's samples are at their line; {tensors(evidence, 'loader')}"


def malloc_async(evidence):
    """The driver's pool reports neither its size nor its blocks."""
    run = evidence["async"]
    leak = run.result["leak"]
    found = live_tensors_at(run.process(), leak["line"])
    equal(f"the live bytes of jobs.py:{leak['line']}", found, leak["steps"] * leak["each"])
    return f"{same_counters(run.result, run.process(), TOTALS)}; the leak is at its line"


def expandable(evidence):
    calls = evidence["expandable"].process().calls
    require(calls.get("cuMemCreate"), f"no cuMemCreate is among {sorted(calls)}")
    return tensors(evidence, "expandable")


def transformers(evidence):
    run = evidence["transformers"]
    return f"{tensors(evidence, 'transformers')}; {same_model(run.result, run.process())}"


def jax(evidence):
    run = evidence["jax"]
    detail, reserved = same_counters(run.result, run.process()), run.process().gpu["reserved_bytes"]
    equal("the pool", reserved, run.result["stats"]["pool_bytes"])
    require(run.findings("unused_preallocation"), f"its pool of {mib(reserved)} is no finding")
    return f"{detail}; its preallocation of {mib(reserved)} is a finding"


def jax_async(evidence):
    evidence.need_ebpf()
    run = evidence["jax-async"]
    notes = run.process()["notes"]
    require(
        any("XLA preallocated" in it for it in notes), f"no note has the preallocation: {notes}"
    )
    return same_counters(run.result, run.process())


def overhead(evidence):
    run = evidence["timed"]
    equal("the allocations", run.process().gpu["allocations"], run.result["allocations"])
    plain = map(json.loads, (run.dir / "plain.jsonl").read_text().splitlines())
    # In their first turns, the jobs warm up at the same time.
    turns = [(it["seconds"], other["seconds"]) for it, other in zip(run.results, plain)][2:]
    ratio = statistics.median(traced / untraced for traced, untraced in turns)
    detail = f"{ratio:.3f} times a step of {turns[-1][1] * 1e3:.1f} ms; the limit is {MAX_OVERHEAD}"
    require(ratio <= MAX_OVERHEAD, detail)
    return detail


# The most telling come first, since the time may run out.
CHECKS = {
    "tensors": partial(tensors, scenario="training"),
    "rest": rest,
    "holders": holders,
    "leak": leak,
    "cublas": partial(owned, scenario="training", owner="cuBLAS", library="libcublas"),
    "static-runtime": static_runtime,
    "shared-runtime": shared_runtime,
    "oom": out_of_memory,
    "dump": partial(dumped, scenario="dump"),
    "context": context_size,
    "steady-rest": steady_rest,
    "nvml": nvml_times,
    "nccl": partial(owned, scenario="nccl", owner="NCCL", library="libnccl"),
    "ddp": partial(tensors, scenario="nccl"),
    "expandable": expandable,
    "whatif": whatif,
    "preload": partial(one_capture, capture="preload"),
    "ebpf": partial(one_capture, capture="ebpf"),
    "late-attach": late_attach,
    "agent": agent,
    "pinned": pinned,
    "workers": workers,
    "convolution": partial(tensors, scenario="cudnn"),
    "convolution-rest": partial(rest, scenario="cudnn"),
    "cudnn": partial(
        owned, scenario="cudnn", owner="cuDNN", library="libcudnn", may_take_nothing=True
    ),
    "graphs": partial(tensors, scenario="graphs"),
    "transformers": transformers,
    "overhead": overhead,
    "async": malloc_async,
    "jax": jax,
    "jax-async": jax_async,
    "dump-expandable": partial(dumped, scenario="dump-expandable"),
    "dump-graphs": partial(dumped, scenario="dump-graphs", compare=same_model),
    "compile": partial(tensors, scenario="compile"),
}
