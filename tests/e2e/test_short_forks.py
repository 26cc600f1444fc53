"""Without eBPF, a fork that has exited before the collector looks at it."""

import pytest

from support import TORCH_PYTHON

SOURCE = """
    import signal, torch
    def is_collector(pid):
        try:
            with open(f"/proc/{pid}/cmdline") as command, open(f"/proc/{pid}/stat") as stat:
                parent = int(stat.read().rsplit(")", 1)[1].split()[1])
                return parent == os.getppid() and command.read().startswith("memprof\\0collect")
        except OSError:
            return False
    (collector,) = filter(is_collector, filter(str.isdigit, os.listdir("/proc")))
    os.kill(int(collector), signal.SIGSTOP)
    if not (fork := os.fork()):
        kept = [torch.empty(1000) for _ in range(20)]
        os._exit(0)
    os.waitpid(fork, 0)
    os.kill(int(collector), signal.SIGCONT)
    report(fork=fork)
    """


@pytest.mark.full
@pytest.mark.parametrize("kernel", ["linux", "gvisor"])
def test_it_has_its_tensors_and_its_parents_command(lab, kernel):
    flags = ["--network=none", "--ignore-cgroups", "--root", lab.dir / "runsc"]
    gvisor = ["runsc", *flags, "do", "--force-overlay=false", "--cwd", lab.dir]
    run = lab.run_command(["--capture", "preload", "--no-heap"])
    finished = lab.call(*gvisor * (kernel == "gvisor"), *run, *lab.python(SOURCE, TORCH_PYTHON))
    trace = lab.analyze(finished=finished)

    # The sampler may have seen it too, with no start time in common.
    entries = [it for it in trace.summary["processes"] if it["pid"] == trace.result["fork"]]
    (fork,) = [it for it in entries if it["sites"]]
    assert fork["devices"][0]["allocations"] == 20
    assert fork["command"] == trace.process()["command"]
