"""The bundles that the OOM flight recorder and `diagnose` write."""

import json
import signal

import pytest

from support import MIB
from support.resizable_job import resize, start_resizable_job


def test_a_bundle_opens_alone_with_blocks_older_than_its_buffer(lab):
    source = """
        import torch
        old = torch_bytes(1000 * MIB)
        pause()
        weights = torch.empty(5000 * MIB, dtype=torch.uint8, device=0)  # weights
        for _ in range(2000):
            torch_bytes(MIB)
        torch_bytes(3000 * MIB)
        """
    job = lab.start_paused(*lab.torch(source), "--token", "s3cret")
    tracker = lab.track("--pid", job.pid, "--oom-flight-recorder", "--oom-buffer-size", 100)
    job.finish()
    tracker.finish()

    (bundle,) = (lab.dir / "oom_dumps").iterdir()
    written = json.loads((bundle / "postmortem.json").read_text())["failure"]
    replayed = lab.analyze(bundle)
    assert replayed.summary["recordings"][0]["events"] < 200
    assert replayed.device()["allocated_bytes"] == 6000 * MIB
    for finding in [written, *replayed.summary["findings"]]:
        assert finding["cause"] == "live_tensors" and finding["site"]["source"].endswith(
            "# weights"
        )
    blocks = json.loads((bundle / "blocks.json").read_text())
    assert [block["size"] for block in blocks] == [5000 * MIB, 1000 * MIB]
    assert not any(b"s3cret" in file.read_bytes() for file in bundle.iterdir())


def test_repeated_ooms_are_rate_limited_and_only_memprofs_own_bundles_are_deleted(lab):
    dumps = lab.dir / "dumps"
    foreign = dumps / "oom_dump_20200101T000000Z_1_cuda_1"
    foreign.mkdir(parents=True)
    (foreign / "manifest.json").write_text('{"schema_version": 1}')
    job = start_resizable_job(lab)
    flags = ["--oom-flight-recorder", "--oom-dump-dir", dumps, "--oom-max-dumps", 2]
    tracker = lab.track("--pid", job.pid, *flags)
    for _ in range(5):
        resize(job, 9000)
        tracker.read_until("Process", tracker.stderr)
    for _ in range(500):
        resize(job, 9000)
    tracker.finish(signal.SIGINT)

    assert sorted(path.name[-2:] for path in dumps.iterdir()) == ["_1", "_4", "_5"]
    assert foreign.exists() and lab.analyze().summary["findings"][0]["evidence"]["failures"] == 505


@pytest.mark.parametrize(
    ("size", "duration", "status", "code"),
    [(100, 1, "OK", 0), (7800, 1, "MEMORY_RISK", 2), (7800, 0, "MEMORY_RISK", 2)],
)
def test_diagnose_writes_a_bundle_with_no_secret(lab, size, duration, status, code):
    job = start_resizable_job(lab, "--key=s3cret", env={"TOKEN": "s3cret"})
    resize(job, size)
    flags = ["--pid", job.pid, "--duration", duration, "--output", "bundle"]
    lines = lab.memprof("diagnose", *flags, code=code, env={"KEY": "s3cret"}).stdout.splitlines()

    assert lines[:2] == ["Artifact: bundle", f"Status: {status} (exit_code={code})"]
    assert ("high_memory_pressure" in lines[2]) == bool(code) and len(lines) == 3
    files = {path.name: path.read_bytes() for path in (lab.dir / "bundle").iterdir()}
    assert json.loads(files["manifest.json"])["files"] == sorted(files)
    assert json.loads(files["diagnostic_summary.json"])["allocated_bytes"] == (size + 300) * MIB
    assert not any(b"s3cret" in contents for contents in files.values())
    assert lab.analyze("bundle").device()["used_bytes"] == (size + 300) * MIB


def test_diagnose_with_nothing_to_measure_fails(lab):
    failed = lab.memprof("diagnose", "-d", 0, "-o", lab.dir, code=1, env={"LD_LIBRARY_PATH": None})
    assert "Status: FAILED" in failed.stdout and "memprof-diagnose-" in failed.stdout
    lab.memprof("diagnose", "--duration", "-1", code=1)
    assert "no device '7'" in lab.memprof("diagnose", "--device", 7, code=1).stderr


def test_diagnose_on_a_launcher_sees_its_childs_nearly_full_gpu(lab):
    job = lab.python("Cuda().allocate(7000 * MIB)\npause()")
    launcher = lab.start_paused("sh", "-c", '"$@"; true', "sh", *job)
    finished = lab.memprof("diagnose", "--pid", launcher.pid, "--duration", 0, code=2)

    assert "high_memory_pressure" in finished.stdout
    assert lab.dump("--pid", launcher.pid).summary["processes"][1]["parent_pid"] == launcher.pid
    assert launcher.finish() == 0
