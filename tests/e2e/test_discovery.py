"""Finding processes and their libraries, wherever and whenever they are."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from support import MEMPROF, MIB, PYTHON, SIMULATOR, TORCH_PYTHON
from support.lab import has_breakpoint, stop_process, wait_until

PAUSE_THEN_ALLOCATE = """
    cuda = Cuda({library!r})
    report(probe=cuda.address("cuMemAlloc_v2"))
    pause()
    cuda.allocate(3 * MIB)
    """


def copy_driver(lab, name):
    (lab.dir / name).mkdir()
    return str(shutil.copy(SIMULATOR / "libcuda.so.1", lab.dir / name))


def start_job(lab, library="libcuda.so.1", prefix=(), **options):
    job = lab.start(*prefix, *lab.python(PAUSE_THEN_ALLOCATE.format(library=library)), **options)
    job.probe = job.result()["probe"]
    job.wait_for_pause()
    return job


def finish_and_analyze(lab, tracker, *jobs):
    for job in jobs:
        job.resume()
        assert job.finish() == 0
    assert tracker.finish(signal.SIGINT) == 0
    return lab.analyze()


def test_run_sees_children_that_allocate_at_once(lab):
    churn = lab.compile("churn.c")
    trace = lab.run("sh", "-c", f"for n in 1 2 3 4 5 6; do setsid -w {churn} $n & done; wait")

    counts = [
        (p["command"], p["devices"][0]["allocations"])
        for p in trace.summary["processes"]
        if p["calls"]
    ]
    assert sorted(counts) == [(f"{churn} {n}", n) for n in range(1, 7)]


def test_run_never_misses_a_dlopen(lab):
    source = """
        for _ in range(100):
            if os.fork() == 0:
                Cuda().allocate(4096)
                os._exit(0)
            os.wait()
        """
    processes = lab.run(*lab.python(source)).summary["processes"]

    assert [process["devices"][0]["allocations"] for process in processes[1:]] == [1] * 100


def test_run_sees_libraries_loaded_on_a_thread_and_in_several_copies(lab):
    source = f"""
        import threading
        def load(path, size):
            Cuda(path).allocate(size)
        load({copy_driver(lab, "one")!r}, 1000)
        thread = threading.Thread(target=load, args=({copy_driver(lab, "twö b")!r}, 20_000))
        thread.start()
        thread.join()
        """
    trace = lab.run(*lab.python(source))

    assert trace.device()["allocated_bytes"] == 21_000
    assert len(trace.process()["libraries"]) == 2


@pytest.mark.parametrize("disabled", ["", "uprobe_multi"])
@pytest.mark.parametrize("on_thread", [False, True])
def test_exec_frees_the_old_memory_and_tracing_continues(lab, on_thread, disabled):
    churn = str(lab.compile("churn.c"))
    source = f"""
        import threading
        Cuda().allocate(5 * MIB)
        thread = threading.Thread(target=os.execv, args=({churn!r}, ["churn", "2"]))
        thread.start() if {on_thread} else thread.run()
        threading.Event().wait()
        """
    trace = lab.run(*lab.python(source), env={"MEMPROF_DISABLE": disabled})

    device = trace.device()
    assert trace.process()["command"] == "churn 2"
    assert (device["allocated_bytes"], device["peak_allocated_bytes"], device["allocations"]) == (
        4096,
        5 * MIB,
        3,
    )


def test_a_reused_pid_is_another_process(lab):
    source = """
        import time
        def spawn(size):
            pid = os.fork()
            if pid == 0:
                Cuda().allocate(size)
                os._exit(0)
            return os.waitpid(pid, 0)[0]
        first = spawn(1000)
        # Start times are in hundredths of a second.
        time.sleep(0.05)
        with open("/proc/sys/kernel/ns_last_pid", "w") as last:
            last.write(str(first - 1))
        report(pids=[first, spawn(2000)])
        """
    # In a PID namespace of its own, nothing else can take the number.
    namespace = ["unshare", "--pid", "--fork", "--mount-proc"]
    finished = lab.call(*namespace, MEMPROF, "run", "-o", lab.recording, "--", *lab.python(source))
    trace = lab.analyze(finished=finished)

    first, second = trace.result["pids"]
    same_pid = [p for p in trace.summary["processes"] if p["pid"] == first]
    assert first == second
    assert [p["devices"][0]["allocated_bytes"] for p in same_pid] == [1000, 2000]


@pytest.mark.parametrize("mode", ["preload", "auto"])
def test_a_fork_that_is_gone_before_the_collector_sees_it_is_one_process(lab, mode):
    source = """
        import time, torch
        torch_bytes(64, "cpu")
        pause()
        if (child := os.fork()) == 0:
            # The ring opens in a later clock tick than the process starts in.
            time.sleep(0.02)
            kept = torch_bytes(777, "cpu")
            time.sleep(0.4)
            os._exit(0)
        os.waitpid(child, 0)
        report(child=child)
        pause()
        """
    # After a suspend, start times are ahead of the clock of the kernel's records.
    suspended = ["unshare", "--time", "--boottime", 1000]
    run = lab.run_command(["--capture", mode, "--interval", 0.05])
    memprof = lab.start_paused(*suspended, *run, *lab.python(source, TORCH_PYTHON))
    collector = lab.collector_of(memprof)
    stop_process(collector)
    memprof.resume()
    child = memprof.result()["child"]
    os.kill(collector, signal.SIGCONT)

    assert memprof.finish() == 0
    trace = lab.analyze()
    assert trace.pids.count(child) == 1
    assert trace.device("cpu", child)["peak_allocated_bytes"] == 777
    assert trace.process(child)["end_seconds"] is not None


def test_track_probes_a_library_deleted_from_disk(lab):
    library = copy_driver(lab, "gone")
    job = start_job(lab, library)
    Path(library).unlink()
    Path(library).write_text("not a library")

    device = finish_and_analyze(lab, lab.track("--pid", job.pid), job).device()
    assert (device["allocated_bytes"], device["partial"]) == (3 * MIB, True)


def in_container(lab, mount):
    """Returns a prefix for new mount and PID namespaces. `mount` fills the directory `inside`."""
    (lab.dir / "inside").mkdir(exist_ok=True)
    return [
        "unshare",
        "--mount",
        "--pid",
        "--fork",
        "--kill-child",
        "sh",
        "-c",
        f'{mount} && exec "$@"',
        "sh",
    ]


def test_track_probes_a_library_that_only_a_container_sees(lab):
    prefix = in_container(lab, f"mount -t tmpfs none inside && cp {SIMULATOR}/libcuda.so.1 inside")
    job = start_job(lab, "inside/libcuda.so.1", prefix)

    trace = finish_and_analyze(lab, lab.track("--pid", job.pid), job)
    assert not (lab.dir / "inside/libcuda.so.1").exists()
    assert trace.device(pid=trace.pids[1])["allocated_bytes"] == 3 * MIB


def test_node_wide_containers_of_one_image_count_once(lab):
    copy_driver(lab, "image")
    (lab.dir / "empty").mkdir()
    prefix = in_container(lab, "mount -t overlay -o lowerdir=image:empty none inside")
    jobs = [start_job(lab, "inside/libcuda.so.1", prefix) for _ in range(2)]

    trace = finish_and_analyze(lab, lab.track(), *jobs)
    parents = [job.pid for job in jobs]
    ours = [p for p in trace.summary["processes"] if p["parent_pid"] in parents]
    assert [p["calls"][0]["count"] for p in ours] == [1, 1]


def test_node_wide_tracking_picks_up_new_processes_and_libraries(lab):
    before = start_job(lab)
    tracker = lab.track()
    after = start_job(lab, copy_driver(lab, "new"))
    wait_until(lambda: has_breakpoint(after.pid, after.probe), "the new library's probes")
    brief = lab.start(lab.compile("churn.c"), 7)
    brief.finish()

    trace = finish_and_analyze(lab, tracker, before, after)
    assert trace.summary["recordings"][0]["level"] == "driver"
    assert [trace.device(pid=job.pid)["allocated_bytes"] for job in [before, after]] == [
        3 * MIB
    ] * 2
    assert trace.device(pid=brief.pid)["allocations"] == 7


def test_track_follows_a_later_dlopen_and_fork(lab):
    source = """
        pause()
        if os.fork() == 0:
            cuda = Api("libcuda.so.1")
            report(probe=cuda.address("cuMemAlloc_v2"))
            pause()
            Cuda().allocate(MIB)
            os._exit(0)
        os.wait()
        """
    job = lab.start_paused(*lab.python(source))
    tracker = lab.track("--pid", job.pid)
    job.resume()
    child = job.result()
    wait_until(lambda: has_breakpoint(child["pid"], child["probe"]), "the child's probes")

    trace = finish_and_analyze(lab, tracker, job)
    assert trace.device(pid=child["pid"])["allocated_bytes"] == MIB
    assert trace.process(child["pid"])["parent_pid"] == job.pid


@pytest.mark.parametrize("disabled", ["", "uprobe_multi"])
def test_only_the_traced_process_has_probes_and_only_while_traced(lab, disabled):
    traced, bystander = start_job(lab), start_job(lab)
    tracker = lab.track("--pid", traced.pid, env={"MEMPROF_DISABLE": disabled})

    assert has_breakpoint(traced.pid, traced.probe)
    assert not has_breakpoint(bystander.pid, bystander.probe)
    assert finish_and_analyze(lab, tracker, bystander).pids == [traced.pid]
    wait_until(lambda: not has_breakpoint(traced.pid, traced.probe), "the probes to go")


def test_a_library_rewritten_in_place_loses_its_old_probes(lab):
    library = copy_driver(lab, "rewritten")
    first = start_job(lab, library)
    tracker = lab.track()
    Path(library).touch()

    wait_until(lambda: not has_breakpoint(first.pid, first.probe), "the old probes to go")
    second = start_job(lab, library)
    wait_until(lambda: has_breakpoint(second.pid, second.probe), "the new probes")
    assert finish_and_analyze(lab, tracker, second).device(pid=second.pid)["allocations"] == 1


def test_a_file_that_only_looks_like_a_library_gets_a_note(lab):
    (lab.dir / "libc10.so").write_bytes(b"\x7fELF" + b"\xff" * 5000)
    source = """
        import mmap
        with open("libc10.so", "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ | mmap.PROT_EXEC)
        Cuda().allocate(MIB)
        """
    trace = lab.run(*lab.python(source, PYTHON))

    assert trace.process()["notes"][0].startswith(f"Cannot probe {lab.dir}/libc10.so")
    assert trace.device()["allocated_bytes"] == MIB
