"""memprof inside gVisor, and beside it. `test_captures.py` has `run` there."""

import json
from pathlib import Path

import pytest

from support import CONTEXT, MEMPROF, MIB, TENSORFLOW_PYTHON, TORCH, TORCH_PYTHON
from support.lab import children, pick, results_in

# Runs in the sandbox, which has a loopback interface of its own.
OBSERVER = """
    import re, subprocess, urllib.request
    memprof, *command = sys.argv[1:]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    job = subprocess.Popen(command, **pipes)
    expected = json.loads(job.stdout.readline().removeprefix("RESULT "))
    def call(*arguments):
        return subprocess.check_output([memprof, *map(str, arguments)], text=True)
    dump = json.loads(call("dump", "--pid", job.pid, "--format", "json"))
    text = call("track", "--pid", job.pid, "--duration", 1, "-o", "trace.memprof")
    agent = subprocess.Popen([memprof, "agent", "--listen=127.0.0.1:0", "--dir=agent"], **pipes)
    address = next(filter(None, (re.search(r"127.0.0.1:\\d+", it) for it in agent.stderr)))[0]
    for _ in range(600):
        metrics = urllib.request.urlopen(f"http://{address}/metrics").read().decode()
        if series := re.search(rf'allocated_bytes{{pid="{job.pid}".*}} (.*)', metrics):
            break
        time.sleep(0.1)
    report(expected=expected, dump=dump, text=text, scraped=series and float(series[1]))
    """


def in_gvisor(lab):
    flags = ["--network=none", "--ignore-cgroups", "--root", lab.dir / "runsc"]
    return ["runsc", *flags, "do", "--force-overlay=false", "--cwd", lab.dir]


def observe(lab, *job, **options):
    finished = lab.call(*in_gvisor(lab), *lab.python(OBSERVER), MEMPROF, *job, **options)
    return results_in(finished.stdout)[0]


def test_info_names_gvisor_as_the_cause_and_gives_the_fix(lab):
    info = json.loads(lab.call(*in_gvisor(lab), MEMPROF, "info", "--format", "json").stdout)

    assert [level["available"] for level in info["levels"]] == [True, False, False]
    reason, notes = info["levels"][2]["reason"], " ".join(info["notes"])
    assert "gVisor" in reason and "memprof run" in reason and "kernel" not in reason
    assert "gVisor" in notes and "private host memory" in notes and "hostPID" not in notes


def test_from_outside_a_sandbox_is_named_as_the_cause(lab):
    runsc = lab.start_paused(*in_gvisor(lab), *lab.python("pause()"))
    (sandbox,) = [
        pid
        for pid in children(runsc.pid)
        if Path(f"/proc/{pid}/cmdline").read_text().startswith("runsc-sandbox")
    ]
    try:
        text = " ".join(lab.memprof("dump", "--pid", sandbox).stdout.split())
    finally:
        runsc.finish()

    assert "gVisor sandbox" in text and "run memprof inside it" in text


@pytest.mark.full
def test_dump_track_and_the_agent_read_a_running_pytorch_job(lab):
    source = "kept = [torch_bytes(30 * MIB)]\nreport(**torch_counters())\nsys.stdin.read()  # here"
    seen = observe(lab, TORCH[0], *lab.python(source, TORCH_PYTHON))
    expected = pick(seen["expected"], ["allocated_bytes", "reserved_bytes", "allocations"])

    (process,) = seen["dump"]["processes"]
    (device,) = [it for it in process["devices"] if it["device"] == "gpu:0"]
    assert pick(device, expected) == expected and device["held_by"][0]["path"] == "kept[0]"
    assert device["used_bytes"] == CONTEXT + 30 * MIB and "# here" in str(process["threads"])
    assert lab.analyze().device()["allocated_bytes"] == seen["scraped"] == 30 * MIB
    assert "this is gVisor" in " ".join(seen["text"].split())


@pytest.mark.full
def test_tensorflows_pool_is_found_without_a_page_map(lab):
    source = """
        import tensorflow as tf
        Cuda()
        kept = tf.ones(3_000_000) + 1
        report(current=tf.config.experimental.get_memory_info("CPU:0")["current"])
        sys.stdin.read()
        """
    env = {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": 256}
    seen = observe(lab, *lab.python(source, TENSORFLOW_PYTHON), env=env)

    assert seen["scraped"] == seen["expected"]["current"] > 11 * MIB
