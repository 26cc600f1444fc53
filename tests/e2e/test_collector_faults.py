"""A collector that dies, stops or meets a hung or hostile file is never a silent one."""

import json
import os
import shutil
import signal
import subprocess
import urllib.error
from contextlib import contextmanager

import pytest

from support import CONTEXT, MIB, SIMULATOR
from support.agent import Agent
from support.lab import children, status_field, wait_until

GIB = 1024 * MIB
ALLOCATE_ON_REQUEST = """
    cuda = Cuda({library!r})
    report()
    while True:
        pause()
        cuda.allocate(100 * MIB)
    """


def allocating_job(lab, library="libcuda.so.1"):
    return lab.python(ALLOCATE_ON_REQUEST.format(library=str(library)))


def step(job):
    job.resume()
    job.wait_for_pause()


def wait_for_gauge(agent, name, job, value):
    def has_value():
        return agent.value(f"process_{name}_bytes", pid=job.pid, device="gpu:0") == value

    wait_until(has_value, f"{name} of {value}")


def start_under(agent, lab):
    """A job whose probes are attached: its first sample is published only after that."""
    job = lab.start_paused(*allocating_job(lab))
    wait_for_gauge(agent, "used", job, CONTEXT)
    return job


def health(agent):
    try:
        return 200, json.loads(agent.get("/healthz"))
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


def vendor_library(lab, *flags):
    """A library whose `grab(size)` allocates on the GPU."""
    source = """
        int cuMemAlloc_v2(unsigned long *, unsigned long);
        unsigned long grab(unsigned long size) {
            unsigned long pointer = 0;
        #ifdef LOOP
            /* DW_CFA_def_cfa_expression of DW_OP_skip -3, which never ends. */
            asm(".cfi_escape 0x0f, 3, 0x2f, 0xfd, 0xff");
        #endif
            cuMemAlloc_v2(&pointer, size);
            return pointer;
        }
        """
    library, source = lab.dir / "libvendor.so", lab.script(source, "vendor.c")
    link = [f"-L{SIMULATOR}", "-l:libcuda.so.1"]
    subprocess.run(
        ["cc", "-g", "-shared", "-fPIC", *flags, "-o", library, source, *link], check=True
    )
    return library


def test_a_budget_cannot_pass_after_the_collector_died(lab):
    job = lab.start_paused(*allocating_job(lab))
    tracker = lab.track("--pid", job.pid)
    step(job)
    lab.wait_for_sample(CONTEXT + 100 * MIB)
    os.kill(lab.collector_of(tracker), signal.SIGKILL)
    step(job)
    lab.wait_for_sample(CONTEXT + 200 * MIB)

    assert tracker.finish(signal.SIGINT) == 0
    assert "killed by SIGKILL" in tracker.output and "none lost" not in tracker.output
    unknown = lab.memprof("analyze", lab.recording, "--max-peak", "150MiB", code=1)
    assert "cannot be checked, as the collector died" in unknown.stderr
    lab.memprof("analyze", lab.recording, "--max-peak", "50MiB", code=2)


def test_pytorchs_counters_and_its_oom_are_read_without_the_collector(lab):
    source = """
        import torch
        kept = [torch_bytes(100 * MIB)]
        pause()
        kept.append(torch_bytes(200 * MIB))
        pause()
        try:
            torch_bytes(1 << 40)
        except torch.OutOfMemoryError:
            pause()
        """
    memprof = lab.start_run(*lab.torch(source), flags=["--max-peak", "1GiB"])
    memprof.wait_for_pause()
    os.kill(lab.collector_of(memprof), signal.SIGKILL)
    step(memprof)
    wait_until(
        lambda: lab.analyze().devices().get("gpu:0", {}).get("allocated_bytes") == 300 * MIB,
        "a poll",
    )
    step(memprof)
    wait_until(lambda: lab.analyze().summary["findings"], "the OOM")

    assert memprof.finish() == 1 and "--max-peak cannot be checked" in memprof.errors
    assert lab.analyze().summary["findings"][0]["kind"] == "out_of_memory"


def test_a_stopped_collector_does_not_hold_the_job_for_ever(lab):
    memprof = lab.start_run(*lab.python("pause()\nCuda().allocate(MIB)"))
    memprof.wait_for_pause()
    os.kill(lab.collector_of(memprof), signal.SIGSTOP)

    assert memprof.finish() == 0
    assert lab.analyze().device()["allocated_bytes"] == MIB


def test_the_agent_replaces_a_dead_collector(lab):
    agent = Agent(lab, "--interval", "0.2")
    job = start_under(agent, lab)
    step(job)
    wait_for_gauge(agent, "allocated", job, 100 * MIB)
    os.kill(lab.collector_of(agent.process), signal.SIGKILL)

    wait_until(lambda: agent.value("agent_collector_restarts_total") == 1, "the restart")
    wait_until(lambda: agent.health() == "ok", "health")
    step(job)
    wait_for_gauge(agent, "allocated", job, 200 * MIB)
    assert agent.process.finish(signal.SIGTERM) == 0
    trace = lab.analyze(agent.recordings()[-1])
    assert any("collector died" in it for it in trace.summary["recordings"][0]["caveats"])
    assert trace.device(pid=job.pid)["partial"]
    sites = trace.process(job.pid)["sites"]
    assert [(it["function"], it["live_bytes"]) for it in sites] == [("status", 100 * MIB)] * 2


@pytest.mark.full
def test_counters_go_on_and_health_fails_while_the_collector_is_stopped(lab):
    agent = Agent(lab, "--interval", "0.2")
    job = start_under(agent, lab)
    collector = lab.collector_of(agent.process)
    os.kill(collector, signal.SIGSTOP)
    try:
        step(job)
        wait_for_gauge(agent, "used", job, CONTEXT + 100 * MIB)
        assert "collector" in health(agent)[1]["reason"]
        wait_until(lambda: health(agent)[0] == 503, "a failed health check")
        assert agent.value("agent_event_lag_seconds") > 25
    finally:
        os.kill(collector, signal.SIGCONT)

    wait_until(lambda: health(agent) == (200, {"status": "ok", "reason": None}), "recovery")
    wait_for_gauge(agent, "allocated", job, 100 * MIB)


@pytest.mark.parametrize("forks", [False, True])
def test_a_process_that_comes_and_goes_during_a_stall_keeps_a_budget_from_passing(lab, forks):
    source = f"""
        import time
        if {forks}:
            Cuda().allocate(MIB)
        pause()
        if not os.fork():
            Cuda().allocate(2048 * MIB)
            os._exit(0)
        os.wait()
        time.sleep(3)
        pause()
        """
    job = lab.start_paused(*lab.python(source))
    tracker = lab.track("--pid", job.pid)
    collector = lab.collector_of(tracker)
    os.kill(collector, signal.SIGSTOP)
    try:
        step(job)
    finally:
        os.kill(collector, signal.SIGCONT)

    assert tracker.finish(signal.SIGINT) == 0
    unknown = lab.memprof("analyze", lab.recording, "--fail-on", "out_of_memory", code=1)
    assert "attached probes late" in unknown.stderr


def test_a_trace_ends_though_its_collector_is_stopped(lab):
    job = lab.start_paused(*allocating_job(lab))
    tracker = lab.track("--pid", job.pid)
    collector = lab.collector_of(tracker)
    os.kill(collector, signal.SIGSTOP)
    try:
        tracker.send_signal(signal.SIGINT)
        assert tracker.wait(60) == 0
    finally:
        os.kill(collector, signal.SIGCONT)

    unknown = lab.memprof("analyze", lab.recording, "--max-peak", "1GiB", code=1)
    assert "the collector stopped answering" in unknown.stderr


def test_a_job_that_truncates_its_library_kills_no_collector(lab):
    library = vendor_library(lab)
    source = f"""
        cuda, vendor = Cuda(), Api({str(library)!r})
        for _ in range(200):
            vendor.library.grab(c_uint64(4096))
        pause()
        os.truncate({str(library)!r}, 0)
        cuda.allocate(1024 * MIB)
        pause()
        os._exit(0)
        """
    memprof = lab.start_run(*lab.python(source), flags=["--max-peak", "500MiB"])
    memprof.wait_for_pause()
    collector = lab.collector_of(memprof)
    wait_until(lambda: lab.analyze().process()["sites"], "the first stacks")
    (symbolizer, *_) = children(collector)

    def maps_library(pid):
        with open(f"/proc/{pid}/maps") as maps:
            return str(library) in maps.read()

    assert (maps_library(collector), maps_library(symbolizer)) == (False, True)
    assert (
        status_field(symbolizer, "Uid") != "0" and int(status_field(symbolizer, "CapPrm"), 16) == 0
    )
    step(memprof)
    assert memprof.finish() == 2 and "collector died" not in memprof.errors
    assert lab.analyze().device()["allocated_bytes"] == GIB + 200 * 4096


def test_truncating_a_library_again_and_again_loses_no_allocation(lab):
    original = vendor_library(lab)
    source = f"""
        import shutil, time
        cuda = Cuda()
        for index in range(60):
            copy = shutil.copy({str(original)!r}, f"./libvendor{{index}}.so")
            Api(copy).library.grab(c_uint64(MIB))
            time.sleep(index / 2000)
            os.truncate(copy, 0)
        os._exit(0)
        """
    trace = lab.run(*lab.python(source))

    assert trace.device()["allocated_bytes"] == 60 * MIB
    assert "collector died" not in trace.finished.stdout


def test_unwind_tables_that_loop_cost_only_that_librarys_stacks(lab):
    library = vendor_library(lab, "-DLOOP")
    trace = lab.run(
        *lab.python(
            f"cuda = Cuda()\nApi({str(library)!r}).library.grab(c_uint64(MIB))\ncuda.allocate(MIB)"
        )
    )

    assert trace.device()["allocated_bytes"] == 2 * MIB
    (note,) = [it for it in trace.process()["notes"] if str(library) in it]
    assert "parsing it took more than" in note


def test_a_private_library_is_symbolized_as_its_owner(lab):
    library = vendor_library(lab)
    os.chown(library, 1234, 1234)
    library.chmod(0o700)
    trace = lab.run(
        *lab.python(f"cuda = Cuda()\nApi({str(library)!r}).library.grab(c_uint64(MIB))")
    )

    (site,) = trace.process()["sites"]
    assert "grab" in [frame["function"] for frame in site["stack"]]


@contextmanager
def file_server(lab):
    """Mounts a directory through a FUSE server. Stopped, that hangs as a dead NFS server does."""
    exported, mount = lab.dir / "exported", lab.dir / "mount"
    exported.mkdir()
    mount.mkdir()
    server = lab.start("bindfs", "-f", "-o", "kernel_cache", exported, mount)
    wait_until(lambda: os.path.ismount(mount), "the mount")
    try:
        yield server, mount
    finally:
        server.kill()
        subprocess.run(["umount", "--lazy", mount], check=True)


def test_a_library_on_a_hung_mount_delays_no_other_job_and_is_probed_afterwards(lab):
    with file_server(lab) as (server, mount):
        library = shutil.copy(SIMULATOR / "libcuda.so.1", mount)
        hung = lab.start_paused(*allocating_job(lab, library))
        server.send_signal(signal.SIGSTOP)
        agent = Agent(lab, "--interval", "0.2")
        other = start_under(agent, lab)
        step(other)
        wait_for_gauge(agent, "allocated", other, 100 * MIB)
        assert agent.health() == "ok"

        server.send_signal(signal.SIGCONT)

        def is_traced():
            step(hung)
            return agent.value("process_allocated_bytes", pid=hung.pid, device="gpu:0")

        wait_until(is_traced, "probes on the library")
        # A file that is probed must not be checked through its server either.
        server.send_signal(signal.SIGSTOP)
        for count in (2, 3):
            step(other)
            wait_for_gauge(agent, "allocated", other, count * 100 * MIB)
        server.send_signal(signal.SIGCONT)
        assert agent.process.finish(signal.SIGTERM) == 0

    notes = lab.analyze(agent.recordings()[-1]).process(hung.pid)["notes"]
    assert any("file system that hangs" in note for note in notes)


def test_the_ring_is_drained_while_a_source_file_hangs(lab):
    source = """
        import fcntl, signal, time
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        cuda = Cuda()
        pause()
        # A write lease makes every other open of the file wait.
        lease = os.open(__file__, os.O_RDONLY)
        fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        for _ in range(300):
            cuda.free(cuda.allocate(4096))
            time.sleep(0.005)
        pause()
        """
    job = lab.start_paused(*lab.python(source))
    tracker = lab.track("--pid", job.pid, "--ring-size", "2MiB")
    step(job)

    assert tracker.finish(signal.SIGINT) == 0
    trace = lab.analyze()
    assert (trace.summary["lost_events"], trace.device()["allocations"]) == (0, 300)
    assert any("source files could not be read" in note for note in trace.process()["notes"])


@pytest.mark.parametrize("is_elf", [True, False])
def test_an_unreadable_allocator_gives_its_true_cause(lab, is_elf):
    impostor = shutil.copy(
        vendor_library(lab) if is_elf else "/etc/passwd", lab.dir / "libc10_cuda.so"
    )
    source = f"""
        import mmap
        Cuda().allocate(MIB)
        with open({str(impostor)!r}, "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
        pause()
        """
    job = lab.start_paused(*lab.python(source))
    dumped = lab.memprof("dump", "--verbose", "--pid", job.pid, "--format", "json")

    reason = json.loads(dumped.stdout)["processes"][0]["devices"][0]["unknown"]["allocated"]
    assert (
        "lacks the allocator's symbols" if is_elf else "could not be opened or parsed"
    ) in reason
    assert (f"{impostor}: " in dumped.stderr) != is_elf
