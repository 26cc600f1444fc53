"""Jobs whose files are hard to open: on a FUSE image, on an old kernel, or deleted."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from support import AS_NOBODY, CACHE, JOBS, MEMPROF, MIB, PYTHON, SIMULATOR, TORCH, TORCH_DIR
from support.agent import Agent
from support.deploy import share_gpus, with_least_privilege
from support.events import line_of
from support.lab import Trace, has_breakpoint, wait_until

TRAINING = """
    kept = [torch_bytes(30 * MIB)]
    report()
    pause()  # waiting
    kept.append(torch_bytes(40 * MIB))  # later
    pause()
    """
# The image's server ends with the job, so the job also waits at its end.
PAUSE = """
    #include <unistd.h>
    asm(".pushsection .before_debug; .fill 4 << 20; .popsection");
    [[gnu::constructor, gnu::destructor]] static void wait_for_test() {
      char line;
      if (write(1, "PAUSED\\n", 7) != 7 || read(0, &line, 1) < 0) _exit(1);
    }
    """
# Distributions let any user open this device. The change is in the job's own mount namespace.
WITH_FUSE = "mount -t tmpfs none dev && mknod -m 666 dev/fuse c 10 229 && "
WITH_FUSE += 'mount --bind dev/fuse /dev/fuse && exec "$@"'
ALLOW_FUSE = ["unshare", "--mount", "sh", "-c", WITH_FUSE, "sh"]
AS_FUSE_USER = [*ALLOW_FUSE, *AS_NOBODY]
ISOLATE = ["unshare", "--user", "--map-root-user", "--mount"]
MOUNT = """
    LD_PRELOAD= setpriv --pdeathsig KILL squashfuse -f {options} image.sqfs {at} &
    until mountpoint -q {at}; do kill -0 $! || exit 1; sleep 0.02; done
    {then}
    exec "$@"
    """
MOUNTS = {
    "its owner": MOUNT.format(options="", at="image", then=""),
    "its namespace": MOUNT.format(options="-o allow_other", at="image", then=""),
    "an overlay": MOUNT.format(
        options="-o allow_other",
        at="lower",
        then="mount -t overlay -o lowerdir=lower:empty none image || exit 1",
    ),
}


def fill_image(lab, *files):
    """Returns the directory that `pack_image` packs."""
    share_gpus(lab)
    for name in ["contents", "image", "lower", "empty", "dev"]:
        (lab.dir / name).mkdir()
    for file in files:
        shutil.copy(file, lab.dir / "contents")
    return lab.dir / "contents"


def pack_image(lab):
    lab.call("mksquashfs", "contents", "image.sqfs", "-noD", "-noF", "-no-progress")
    shutil.rmtree(lab.dir / "contents")


def in_image(lab, admits="its namespace", user=AS_NOBODY):
    """A prefix for an ordinary user who mounts the image, in namespaces of their own."""
    pack_image(lab)
    return [*ALLOW_FUSE, *user, *ISOLATE, "sh", "-c", MOUNTS[admits], "sh"]


def torch_from(lab, directory):
    """The files for `directory`, and the command that runs `TRAINING` on them."""
    script = lab.python(TRAINING)[1]
    libraries = [TORCH_DIR / "lib/libc10.so", TORCH_DIR / "lib/libc10_cuda.so"]
    preload = ":".join(f"{directory}/{it.name}" for it in libraries)
    launch = f'LD_PRELOAD="$LD_PRELOAD:{preload}" PYTHONPATH="$PYTHONPATH:{TORCH_DIR.parent}" '
    launch += f"exec {directory}/python3 {directory}/{script.name}"
    return [PYTHON, script, *libraries], [TORCH[0], "sh", "-c", launch]


def start_training(lab, *command):
    job = lab.start(*command, stderr=subprocess.STDOUT)
    pid = job.result()["pid"]
    job.wait_for_pause()
    return job, pid


def dump(lab, pid, *prefix):
    return Trace(
        json.loads(lab.call(*prefix, MEMPROF, "dump", "--pid", pid, "--format=json").stdout)
    )


def dump_text(lab, pid, *prefix):
    return " ".join(lab.call(*prefix, MEMPROF, "dump", "--pid", pid).stdout.split())


def assert_whole(dumped):
    device = dumped.device()
    assert (device["allocated_bytes"], device["held_by"][0]["path"]) == (30 * MIB, "kept[0]")
    assert "pause()  # waiting" in str(dumped.process()["threads"])


def assert_traced(lab, job, pid):
    tracker = lab.track("--pid", pid, prefix=with_least_privilege())
    job.resume()
    job.wait_for_pause()
    assert tracker.finish(signal.SIGINT) == 0
    trace = lab.analyze(flags=["--blocks"])
    assert trace.device()["allocated_bytes"] == 70 * MIB and trace.process()["notes"] == []
    (site,) = [it for it in trace.process()["sites"] if it["live_bytes"] == 40 * MIB]
    assert site["source"].startswith("return torch.empty") and "# later" in str(site)


@pytest.mark.parametrize(
    ("admits", "disabled"),
    [
        ("its namespace", ""),
        pytest.param("its namespace", "uprobe_multi", marks=pytest.mark.full),
        pytest.param("its owner", "", marks=pytest.mark.full),
        pytest.param("an overlay", "", marks=pytest.mark.full),
    ],
)
def test_a_program_in_an_image_gets_its_probes_symbols_and_source(lab, admits, disabled):
    source = JOBS / "native_sites.cc"
    flags = ["-g", f"-fdebug-prefix-map={JOBS}={lab.dir}/image", lab.script(PAUSE, "pause.cc")]
    program = lab.compile(source.name, *flags)
    # Read-ahead must not bring the debug information into the page cache.
    lab.call("truncate", "--size=4M", "padding")
    lab.call("objcopy", "--add-section", ".after_debug=padding", program)
    fill_image(lab, source, program, SIMULATOR / "libcuda.so.1")
    command = ["env", "LD_LIBRARY_PATH=image", "image/native_sites"]
    # The symbolizer would by default be `nobody`, who must be a stranger to the image.
    user = ["setpriv", "--reuid=60001", "--regid=60001", "--clear-groups"]
    job = lab.start_paused(*in_image(lab, admits, user), *command)
    env = {"MEMPROF_DISABLE": disabled}
    tracker = lab.track("--pid", job.pid, prefix=with_least_privilege(), env=env)
    job.resume()
    job.wait_for_pause()
    assert tracker.finish(signal.SIGINT) == 0

    sites = {site["line"]: site for site in lab.analyze().process()["sites"]}
    assert {line: site["live_bytes"] for line, site in sites.items()} == {
        line_of(source, "// cells"): 88000,
        line_of(source, "// halo"): 11000,
    }
    for site in sites.values():
        assert site["file"] == f"{lab.dir}/image/{source.name}"
        assert site["function"].startswith("solver::Grid") and "cuMemAlloc_v2" in site["source"]


@pytest.mark.full
def test_the_agent_traces_a_job_in_an_image_and_lets_go_of_it(lab):
    script = lab.python("cuda = Cuda()\npause()\ncuda.allocate(5 * MIB)\npause()")[1]
    fill_image(lab, PYTHON, script, SIMULATOR / "libcuda.so.1")
    command = ["env", "LD_LIBRARY_PATH=image", "image/python3", f"image/{script.name}"]
    job = lab.start_paused(*in_image(lab), *command)
    agent = Agent(lab, "--interval", 0.1, prefix=with_least_privilege())
    job.resume()
    job.wait_for_pause()

    def sites():
        trace = lab.analyze(agent.dir)
        return job.pid in trace.pids and [
            it["live_bytes"] for it in trace.process(job.pid)["sites"]
        ]

    wait_until(lambda: agent.recordings() and 5 * MIB in (sites() or []), "the allocation")
    mounts = Path(f"/proc/{job.pid}/mountinfo").read_text().splitlines()
    (image,) = [line.split()[0] for line in mounts if f"{lab.dir}/image " in line]

    def is_held():
        details = f"/proc/{lab.collector_of(agent.process)}/fdinfo"
        return subprocess.run(["grep", "-rqsx", f"mnt_id:\t{image}", details]).returncode == 0

    assert is_held()
    job.finish()
    wait_until(lambda: not is_held(), "the image's files to close")


@pytest.mark.full
def test_a_library_that_changes_on_a_users_own_mount_loses_its_probes(lab):
    source = """
        cuda = Cuda("image/libcuda.so.1")
        report(address=cuda.address("cuMemAlloc_v2"))
        pause()
        os.utime("image/libcuda.so.1", (1, 1))
        os.stat("image/libcuda.so.1")
        pause()
        """
    contents = fill_image(lab, SIMULATOR / "libcuda.so.1")
    os.chown(contents / "libcuda.so.1", 65534, 65534)
    mount = MOUNTS["its owner"].replace("squashfuse", "bindfs").replace("image.sqfs", "contents")
    job = lab.start(*AS_FUSE_USER, *ISOLATE, "sh", "-c", mount, "sh", *lab.python(source))
    address = job.result()["address"]
    tracker = lab.track("--pid", job.pid)
    time.sleep(3)
    assert has_breakpoint(job.pid, address), "a check of the unchanged file took it for changed"
    job.resume()

    wait_until(lambda: not has_breakpoint(job.pid, address), "the probe to go")
    assert tracker.finish(signal.SIGINT) == 0
    assert "modification time changed" in " ".join(tracker.output.split())


@pytest.mark.full
def test_pytorch_in_an_image_is_read_by_root_and_by_its_user_or_the_cause_is_given(lab):
    files, command = torch_from(lab, lab.dir / "image")
    fill_image(lab, *files)
    job, pid = start_training(lab, *in_image(lab), *command)

    assert_whole(dump(lab, pid, *with_least_privilege()))
    assert_whole(dump(lab, pid, *AS_NOBODY))
    assert_whole(dump(lab, pid, lab.compile("linux_4_18.c"), *AS_NOBODY))
    text = dump_text(lab, pid, *with_least_privilege(without=["SETUID"]))
    assert "FUSE image; run memprof as the job's user" in text and "layout" not in text
    assert_traced(lab, job, pid)


@pytest.mark.full
@pytest.mark.parametrize("flags", [[], ["--underlay"]], ids=["overlay", "FUSE alone"])
def test_pytorch_under_apptainer_is_read_and_traced(lab, flags):
    files, command = torch_from(lab, "/opt")
    contents = fill_image(lab)
    for name in ["opt", "etc", "usr", "tmp", "dev", "proc", "sys"]:
        (contents / name).mkdir()
    for file in files:
        shutil.copy(file, contents / "opt")
    for name in ["bin", "lib", "lib64"]:
        (contents / name).symlink_to(f"usr/{name}")
    binds = ",".join(map(str, ["/usr", CACHE, JOBS.parent, TORCH[0].parent, lab.dir]))
    lab.env["PATH"] += f":{CACHE}/apptainer/bin"
    # Apptainer finds its files through its first mount namespace, which this shell keeps alive.
    apptainer = ["sh", "-c", '"$@"; exit', "sh", "apptainer", "exec", "--userns", "--no-home"]
    pack_image(lab)
    command = [*apptainer, *flags, "--bind", binds, "image.sqfs", *command]
    job, pid = start_training(lab, *AS_FUSE_USER, *command)

    assert_whole(dump(lab, pid, *with_least_privilege()))
    assert_whole(dump(lab, pid, *AS_NOBODY))
    assert_traced(lab, job, pid)
    assert job.finish() == 0

    lab.call(*AS_FUSE_USER, MEMPROF, "run", "-o", "run.memprof", "--", *command)
    processes = lab.analyze("run.memprof").summary["processes"]
    (site,) = [it for process in processes for it in process["sites"] if it["device"] == "gpu:0"]
    assert (site["live_bytes"], site["allocations"]) == (70 * MIB, 2)


@pytest.mark.full
def test_on_linux_4_18_a_user_reads_a_job_in_its_own_mounts_and_a_deleted_library_is_named(lab):
    files, command = torch_from(lab, lab.dir / "image")
    fill_image(lab, *files)
    old = [lab.compile("linux_4_18.c"), *AS_NOBODY]
    bind = ["sh", "-c", 'mount --bind contents image && exec "$@"', "sh"]
    _, pid = start_training(lab, *old, *ISOLATE, *bind, *command)

    assert_whole(dump(lab, pid, *old))
    lab.call(*old, MEMPROF, "track", "--pid", pid, "--duration", 0.3, "-o", lab.recording)
    assert lab.analyze().device()["allocated_bytes"] == 30 * MIB
    for name in ["python3", "libc10_cuda.so"]:
        (lab.dir / "contents" / name).unlink()
        text = dump_text(lab, pid, *old)
        assert "deleted or replaced" in text and "layout" not in text and "no CPython" not in text
    assert_whole(dump(lab, pid))


@pytest.mark.full
def test_on_linux_4_18_a_user_runs_a_job_at_level_tensor(lab):
    job = lab.torch("import torch\nkept = [torch.empty(MIB, device=0)]  # here\nsys.exit(3)")
    old = [lab.compile("linux_4_18.c"), *AS_NOBODY]
    lab.call(*old, MEMPROF, "run", "-o", lab.recording, "--", *job, code=3)
    trace = lab.analyze()

    assert trace.process()["sites"][0]["source"].endswith("# here")
    assert (trace.process()["exit_code"], trace.device()["held_by"][0]["path"]) == (3, "kept[0]")
