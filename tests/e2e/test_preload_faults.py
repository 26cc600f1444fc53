"""Seeded faults around a job in which the preloaded library runs at full speed."""

import os
import random
import signal
import time
from contextlib import suppress

import pytest

from support import MEMPROF, MIB, TESTS, TORCH_PYTHON
from support.churn import CHURN
from support.lab import pick, stop_process, wait_until

TOTALS = ["allocated_bytes", "reserved_bytes"]


@pytest.fixture(params=["preload", pytest.param("auto", marks=pytest.mark.full)], autouse=True)
def library(request, lab):
    lab.capture = request.param


def start_churn(lab, *flags):
    memprof = lab.start_run(*lab.torch(CHURN), flags=flags)
    allocate(memprof, 0)
    memprof.send_line("churn")
    return memprof


def allocate(memprof, count):
    memprof.send_line(count)
    return memprof.result()


@pytest.mark.parametrize("victim", ["memprof", "collector"])
def test_the_job_goes_on_after_kill_9_with_a_full_ring(lab, victim):
    memprof = start_churn(lab, "--ring-size", "1MiB")
    time.sleep(random.Random(victim).uniform(0, 0.5))
    os.kill(memprof.pid if victim == "memprof" else lab.collector_of(memprof), signal.SIGKILL)

    assert allocate(memprof, 50_000)["allocations"] > 50_000
    assert memprof.finish() == (-9 if victim == "memprof" else 0)
    assert "LD_PRELOAD" not in memprof.errors


@pytest.mark.parametrize("victim", ["memprof", "collector"])
def test_a_stall_is_counted_and_the_totals_recover(lab, victim):
    memprof = start_churn(lab, "--ring-size", "1MiB")
    pid = memprof.pid if victim == "memprof" else lab.collector_of(memprof)
    stop_process(pid)
    allocate(memprof, 100_000)
    os.kill(pid, signal.SIGCONT)
    wait_until(lambda: lab.analyze().summary["lost_events"], "the count of the loss")
    expected = allocate(memprof, 1000)

    assert memprof.finish() == 0 and "events were lost" in memprof.output
    trace = lab.analyze()
    assert pick(trace.device(), TOTALS) == pick(expected, TOTALS)
    assert sum(it["live_bytes"] for it in trace.process()["sites"]) == expected["allocated_bytes"]


def test_a_ring_goes_to_no_other_user_who_takes_a_dead_collectors_place(lab):
    job = lab.python(
        "report(config=os.environ['MEMPROF_PRELOAD'])\npause()\nimport torch", TORCH_PYTHON
    )
    memprof = lab.start_run(*job)
    name = int(memprof.result()["config"].split(",")[0])
    os.kill(lab.collector_of(memprof), signal.SIGKILL)
    memprof.read_until("memprof: warning: The collector died", memprof.stderr)
    source = f"""
        import select, socket
        os.setuid(65534)
        messages = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        identity = socket.socket(socket.AF_UNIX)
        messages.bind("\\0memprof-{name:016x}")
        identity.bind("\\0memprof-{name ^ 2**64 - 1:016x}")
        identity.listen()
        pause()
        report(was_called=[bool(select.select([it], [], [], 0)[0]) for it in [identity, messages]])
        """
    successor = lab.start_paused(*lab.python(source))

    assert memprof.finish() == 0
    successor.resume()
    assert successor.result()["was_called"] == [True, False]


def test_a_ring_that_fills_while_it_is_read_loses_nothing(lab):
    loop = f"{lab.compile_tensor_loop()} 500000 & "
    trace = lab.run("sh", "-c", loop * 8 + "wait", flags=["--ring-size", "1MiB"])

    counts = [trace.device("cpu", it["pid"]) for it in trace.summary["processes"] if it["sites"]]
    assert [(it["allocations"], it["frees"]) for it in counts] == [(500_000, 500_000)] * 8


def test_threads_that_fork_exec_and_die_at_random_moments_leave_the_parent_exact(lab):
    source = """
        import random, signal, threading, time, torch
        torch.set_num_threads(1)
        # A fork during PyTorch's first call inherits a held lock, and hangs even if untraced.
        torch_bytes(64, "cpu")
        is_over, counts, rng, statuses = False, [1], random.Random(1), []
        def churn():
            count = 0
            while not is_over:
                count += len([torch_bytes(64, "cpu") for _ in range(100)])
            counts.append(count)
        # A handler may run in the middle of a hook.
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        threads = [threading.Thread(target=churn) for _ in range(3)]
        [it.start() for it in threads]
        for ending in ["exit", "exec", "kill"] * 6:
            delay = rng.uniform(0, 0.05)
            if (child := os.fork()) == 0:
                [threading.Thread(target=churn).start() for _ in range(2)]
                kept = torch_bytes(777, "cpu")
                report()
                time.sleep(delay)
                if ending == "exec":
                    os.execv("/bin/true", ["true"])
                if ending == "kill":
                    Api("libc.so.6").call("raise", 9)
                os._exit(0)
            statuses.append(os.waitpid(child, 0)[1])
        signal.setitimer(signal.ITIMER_REAL, 0)
        is_over = True
        [it.join() for it in threads]
        report(count=sum(counts), statuses=statuses)
        """
    trace = lab.run(*lab.python(source, TORCH_PYTHON))
    *forks, parent = trace.results

    assert parent["statuses"] == [0, 0, 9] * 6
    expected = {"allocations": parent["count"], "frees": parent["count"], "allocated_bytes": 0}
    assert pick(trace.device("cpu"), expected) == expected
    for fork in forks:
        assert trace.device("cpu", fork["pid"])["peak_allocated_bytes"] >= 777
        assert trace.process(fork["pid"])["missing_stacks"] == 0


def test_a_fork_is_traced_though_the_thread_that_opens_its_ring_stalls(lab):
    job = lab.compile_with_c10("stalled_thread.cc", "-rdynamic")
    for arguments, kept in [([], 700), (["resume"], 64 + 700 + 13)]:
        trace = lab.run(job, *arguments, flags=["-q"])

        assert trace.device("cpu", int(trace.finished.stdout))["allocated_bytes"] == kept


def test_a_job_that_is_killed_at_any_moment_loses_nothing_before_it(lab):
    rng, loop = random.Random(2), lab.compile_tensor_loop()
    for _ in range(5):
        memprof = lab.start_run("sh", "-c", f"echo $$; exec {loop} {10**12}", flags=["-q"])
        pid = int(memprof.stdout.readline())
        wait_until(lambda it=pid: "memfd:memprof" in open(f"/proc/{it}/maps").read(), "the ring")  # noqa: SIM115
        time.sleep(rng.uniform(0.1, 0.3))
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

        assert memprof.finish() == 137
        trace = lab.analyze()
        host = trace.device("cpu")
        assert trace.summary["lost_events"] == 0 < host["frees"] >= host["allocations"] - 1


def test_exceptions_pass_through_the_hooks(lab):
    source = """
        import torch
        def fail(_):
            raise KeyError
        caught = 0
        for _ in range(3):
            loss = torch.ones(8, device=0, requires_grad=True).sum()
            for work in [
                lambda: torch_bytes(1 << 40),
                lambda: torch_bytes(1 << 60, "cpu"),
                lambda: torch.cuda.memory._set_allocator_settings("no_such_key:1"),
                lambda: (loss.register_hook(fail), loss.backward()),
            ]:
                try:
                    with torch.profiler.record_function("work"):
                        work()
                except (RuntimeError, ValueError, KeyError):
                    caught += 1
        report(**torch_counters(), caught=caught)
        """
    trace = lab.run(*lab.torch(source))

    assert trace.result["caught"] == 12
    keys = [*TOTALS, "out_of_memory"]
    assert pick(trace.device(), keys) == pick(trace.result, keys)


def test_a_job_that_scribbles_over_its_ring_harms_only_its_own_trace(lab):
    source = """
        import random, time, torch
        kept, rng = torch_bytes(MIB, "cpu"), random.Random(3)
        (line,) = [it for it in open("/proc/self/maps") if "memfd:memprof" in it]
        start, end = (int(it, 16) for it in line.split()[0].split("-"))
        words = (c_uint64 * ((end - start) // 8)).from_address(start)
        for _ in range(200):
            [torch_bytes(64, "cpu") for _ in range(20)]
            # The records follow 16 KiB of control words, and the newest are near the start.
            for index in rng.sample(range(2048, 2048 + 50_000), 2000):
                if words[index]:
                    words[index] = rng.getrandbits(rng.choice([4, 20, 64]))
            time.sleep(0.002)
        report()
        """
    finished = lab.call(*lab.run_command(), *lab.python(source, TORCH_PYTHON))

    assert "RESULT" in finished.stdout and "collector died" not in finished.stderr
    assert lab.analyze().summary["recordings"][0]["closed"]


def test_a_daemon_thread_may_allocate_while_python_exits(lab):
    source = """
        import threading, time, torch
        def churn():
            while True:
                torch_bytes(64, "cpu")
        threading.Thread(target=churn, daemon=True).start()
        time.sleep(0.1)
        """
    plain = lab.start(*lab.python(source, TORCH_PYTHON)).finish()
    traced = lab.start_run(*lab.python(source, TORCH_PYTHON)).finish()

    # PyTorch itself may abort when Python ends such a thread.
    assert {plain, traced} <= {0, -signal.SIGABRT, 128 + signal.SIGABRT}
    assert lab.analyze().device("cpu")["allocations"] > 100


def test_dlopens_that_fail_change_nothing_even_beside_the_python_package(lab):
    for index in range(4):
        lab.script("void missing(void); void call(void) { missing(); }", "broken.c")
        lab.call("cc", "-shared", "-fPIC", "-o", f"libbroken{index}.so", "broken.c")
    source = """
        import contextlib, memprof, torch
        profiler = memprof.GPUMemoryProfiler("cpu")
        for index in range(1000):
            with contextlib.suppress(OSError):
                ctypes.CDLL(f"./libbroken{index % 4}.so")
        Api("libnvidia-ml.so.1"), Api("libamdhip64.so.6")
        result = profiler.profile_function(torch_bytes, MIB, "cpu")
        report(seen=[result.tensors_created, result.peak_is_exact])
        """
    lab.env["PYTHONPATH"] += f":{TESTS.parent / 'python'}"
    lab.env["PATH"] += f":{MEMPROF.parent}"
    trace = lab.run(*lab.python(source, TORCH_PYTHON))

    assert trace.result["seen"] == [1, True] and trace.device("cpu")["allocations"] == 1


def test_a_new_network_namespace_costs_a_fork_its_trace_and_its_parent_nothing(lab):
    source = """
        import torch
        Api("libc.so.6").call("unshare", 0x40000000)
        if os.fork() == 0:
            torch_bytes(1, "cpu")
            os._exit(0)
        os.wait()
        kept = [torch_bytes(MIB, "cpu")]
        """
    lab.call(*lab.run_command(), *lab.python(source, TORCH_PYTHON))
    trace = lab.analyze()

    assert trace.summary["lost_events"] == 1
    assert trace.device("cpu")["held_by"][0]["bytes"] == MIB


def test_a_limit_on_file_size_does_not_kill_the_job(lab):
    job = lab.python("kept = torch_bytes(MIB, 'cpu')", TORCH_PYTHON)
    trace = lab.run("prlimit", f"--fsize={4 * MIB}", *job)

    assert trace.device("cpu")["allocated_bytes"] == MIB
