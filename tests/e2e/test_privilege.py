"""memprof as an ordinary user, with and without the real sudo."""

import json
import pwd
import shutil

import pytest

from support import JOBS, MEMPROF, MIB, SIMULATOR

NOBODY = pwd.getpwnam("nobody")
WHO_AM_I = """
    Cuda("./libcuda.so.1").allocate(MIB)
    report(uid=os.geteuid(), groups=os.getgroups(), visible=os.environ.get("CUDA_VISIBLE_DEVICES"))
    """


@pytest.fixture
def nobody(lab):
    """A prefix to run as `nobody`, who may use sudo in that command's mount namespace alone."""
    for file in [
        MEMPROF,
        JOBS / "kit.py",
        SIMULATOR / "libcuda.so.1",
        SIMULATOR / "libnvidia-ml.so.1",
    ]:
        shutil.copy(file, lab.dir)
    lab.env |= {"LD_LIBRARY_PATH": lab.dir, "PYTHONPATH": None, "GPUSIM_DEVICES": 2}
    sudoers = lab.script(
        "Defaults use_pty, env_keep+=GPUSIM_LEDGER\nnobody ALL=(root) NOPASSWD: ALL\n", "sudoers"
    )
    sudoers.chmod(0o440)
    drop = f"setpriv --reuid {NOBODY.pw_uid} --regid {NOBODY.pw_gid} --clear-groups"
    return [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount --bind sudoers /etc/sudoers && exec {drop} "$@"',
        "sh",
    ]


@pytest.fixture
def as_nobody(lab, nobody):
    return lambda *command, **options: lab.call(*nobody, *command, **options)


def test_sudo_runs_only_the_collector_as_root(lab, as_nobody):
    command = ["./memprof", "run", "--sudo", "-o", lab.recording, "--", *lab.python(WHO_AM_I)]
    trace = lab.analyze(finished=as_nobody(*command, env={"CUDA_VISIBLE_DEVICES": 1}))

    assert (trace.result["uid"], trace.result["visible"]) == (NOBODY.pw_uid, "1")
    assert (trace.device("gpu:1")["allocated_bytes"], trace.device("gpu:1")["used_bytes"]) == (
        MIB,
        301 * MIB,
    )
    assert lab.recording.stat().st_uid == NOBODY.pw_uid


def test_under_plain_sudo_the_command_is_still_the_users(lab, as_nobody):
    finished = as_nobody(
        "sudo", "./memprof", "run", "-o", lab.recording, "--", *lab.python(WHO_AM_I)
    )
    trace = lab.analyze(finished=finished)

    assert (trace.result["uid"], trace.result["groups"]) == (NOBODY.pw_uid, [NOBODY.pw_gid])
    assert "sudo has dropped variables" in finished.stderr
    assert trace.device()["allocated_bytes"] == MIB
    assert lab.recording.stat().st_uid == NOBODY.pw_uid


def test_without_root_a_job_without_pytorch_gets_its_counters(lab, nobody):
    job = lab.python("Cuda().allocate(MIB)\npause()")
    memprof = lab.start_paused(*nobody, "./memprof", "run", "-o", lab.recording, "--", *job)
    lab.wait_for_sample(301 * MIB)
    assert memprof.finish() == 0
    trace = lab.analyze()

    report = " ".join(memprof.output.split())
    assert "without eBPF" in report and "need root" in report and "--sudo" in report
    assert (trace.device()["allocated_bytes"], trace.device()["used_bytes"]) == (None, 301 * MIB)


@pytest.mark.parametrize("flag", ["--level=driver", "--capture=ebpf"])
def test_without_root_what_needs_ebpf_is_an_error(lab, as_nobody, flag):
    finished = as_nobody("./memprof", "run", flag, "--", "touch", "ran", code=1)

    assert "--sudo" in finished.stderr
    assert not (lab.dir / "ran").exists() and not list(lab.dir.glob("*.memprof"))


def test_info_says_which_levels_need_root(as_nobody):
    levels = json.loads(as_nobody("./memprof", "info", "--format", "json").stdout)["levels"]

    assert [level["available"] for level in levels] == [True, False, False]
    assert "--sudo" in levels[2]["reason"]


def test_an_unwritable_output_stops_the_command_from_starting(lab, as_nobody):
    finished = as_nobody("./memprof", "run", "-o", "/x.memprof", "--", "touch", "ran", code=1)

    assert "Permission denied" in finished.stderr and "--output" in finished.stderr
    assert not (lab.dir / "ran").exists()
