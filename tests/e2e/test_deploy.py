"""The systemd unit and the DaemonSet, and the agent with only what they give it."""

import os
import signal
from pathlib import Path

import pytest

from support import AS_NOBODY, CACHE, MEMPROF, MIB
from support.agent import Agent
from support.deploy import DEPLOY, daemon_pod, share_gpus, with_least_privilege
from support.lab import wait_until

OOM = """
    cuda = Cuda()
    pause()
    cuda.library.cuMemAlloc_v2(byref(c_uint64()), c_uint64(9000 * MIB))  # too much
    """
# A container that is not privileged cannot open /dev/kmsg.
NO_KMSG = 'mount --bind -o nodev /dev/kmsg /dev/kmsg && ! true < /dev/kmsg && exec "$@"'


def test_systemd_accepts_the_unit(lab):
    unit = (DEPLOY / "memprof-agent.service").read_text()
    path = lab.script(unit.replace("/usr/local/bin/memprof", str(MEMPROF)), "memprof-agent.service")

    # A misspelt setting is only a warning.
    assert path.name not in lab.call("systemd-analyze", "verify", path).stderr


@pytest.mark.full
def test_the_daemonset_fits_the_kubernetes_schema_and_asks_for_nvml(lab):
    validate = [CACHE / "venvs/kubernetes/bin/kubernetes-validate", "--strict"]
    manifest = (DEPLOY / "daemonset.yaml").read_text()
    misspelt = lab.script(manifest.replace("runtimeClassName", "runtimeClass"), "misspelt.yaml")

    lab.call(*validate, DEPLOY / "daemonset.yaml")
    lab.call(*validate, misspelt, code=1)
    assert daemon_pod()["runtimeClassName"] == "nvidia"


@pytest.mark.parametrize(
    "without",
    [[], pytest.param(["SETUID"], marks=pytest.mark.full)],
    ids=["as shipped", "no SETUID"],
)
def test_another_users_private_script_has_its_source_text_or_the_report_says_why(lab, without):
    share_gpus(lab)
    command = lab.python(OOM)
    os.chown(command[1], 65534, 65534)
    command[1].chmod(0o600)
    job = lab.start_paused(*AS_NOBODY, *command)
    agent = Agent(lab, "--interval", 0.1, prefix=with_least_privilege(without))
    job.finish()

    reports = f"oom_dumps/*_{job.pid}_*/postmortem.txt"
    (report,) = wait_until(lambda: list(agent.dir.glob(reports)), "a post-mortem")
    assert ("# too much" in report.read_text()) == (not without)
    assert agent.process.finish(signal.SIGTERM) == 0
    info = lab.call(*with_least_privilege(without), MEMPROF, "info").stdout
    for text in [info, lab.memprof("analyze", agent.dir).stdout]:
        assert ("CAP_SETUID" in text) == bool(without)


@pytest.fixture
def small_cgroup(lab):
    """The `cgroup.procs` of a new control group with 200 MiB."""
    own = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    root, limits = Path("/sys/fs/cgroup"), {"memory.max": 200 * MIB, "memory.swap.max": 0}
    if "memory" in own:
        root, limits = root / f"memory{own['memory']}", {"memory.limit_in_bytes": 200 * MIB}
    group = root / f"memprof-test-{os.getpid()}"
    group.mkdir()
    for name, value in limits.items():
        (group / name).write_text(str(value))
    yield group / "cgroup.procs"
    lab.close()
    group.rmdir()


def test_in_a_pods_namespaces_only_the_oom_killers_victim_is_reported(lab, small_cgroup):
    endings = ["b'x' * (900 * MIB)", "os.kill(os.getpid(), 9)"]
    jobs = [lab.start_paused(*lab.python(f"Cuda()\npause()\n{it}")) for it in endings]
    for job in jobs:
        small_cgroup.write_text(str(job.pid))
    prefix = ["unshare", "--mount", "--cgroup", "sh", "-c", NO_KMSG, "sh", *with_least_privilege()]
    tracker = lab.track(*(flag for job in jobs for flag in ["--pid", job.pid]), prefix=prefix)
    # The cgroup's count of kills would blame both.
    assert [job.finish() for job in jobs] == [-9, -9]
    tracker.finish()

    ooms = [it for it in lab.analyze().summary["findings"] if it["kind"] == "out_of_memory"]
    assert [it["pid"] for it in ooms] == [jobs[0].pid]
    assert ooms[0]["post_mortem"]["total_bytes"] == 200 * MIB
