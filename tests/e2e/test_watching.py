"""Alerts, the watchdog, the flight recorder, `diagnose`, `compare` and budgets."""

import json
import signal

import pytest

from support import MIB
from support.lab import wait_until

HOLD_EACH_LINE = """
    import signal
    signal.signal(signal.SIGUSR1, lambda *_: report(signalled=True))
    cuda, held = Cuda(), 0
    pause()
    for line in sys.stdin:
        if held:
            cuda.free(held)
        pointer = c_uint64()
        cuda.status("cuMemAlloc_v2", byref(pointer), int(line) * MIB)
        held = pointer.value
        report()
    """


def hold(job, mebibytes):
    job.stdin.write(f"{mebibytes}\n")
    job.stdin.flush()
    return job.result()


def start_holder(lab, *arguments, **options):
    job = lab.start_paused(*lab.python(HOLD_EACH_LINE), *arguments, **options)
    job.resume()
    hold(job, 1)
    return job


def test_alerts_fire_on_a_change_of_state_and_are_recorded(lab):
    job, log = start_holder(lab), lab.script("", "alerts")
    flags = ["--interval", 0.05, "--on-alert", "cat >> alerts", "--threshold", 7000]
    tracker = lab.track("--pid", job.pid, *flags, verb="monitor")

    def kinds():
        return [json.loads(line)["kind"] for line in log.read_text().splitlines()]

    for size, count in [(6400, 1), (7600, 3), (100, 5)]:
        hold(job, size)
        wait_until(lambda count=count: len(kinds()) >= count, f"alert {count}")
    tracker.finish(signal.SIGINT)

    recorded = [alert["kind"] for alert in lab.analyze().summary["recordings"][0]["alerts"]]
    assert recorded == ["warning", "critical", "threshold", "cleared", "cleared"]
    assert sorted(kinds()) == sorted(recorded)


@pytest.mark.parametrize("flags", [[], ["--watchdog-signal", "usr1"]])
def test_the_watchdog_signals_only_if_asked_to(lab, flags):
    job = start_holder(lab)
    tracker = lab.track("--pid", job.pid, "--watchdog", *flags)
    hold(job, 7000)
    tracker.read_until("Watchdog: nothing", tracker.stderr)
    tracker.finish(signal.SIGINT)
    job.finish()

    assert job.output.count("signalled") == bool(flags)


def test_an_idle_cache_is_no_warning_but_can_be_reclaimed(lab):
    job = lab.start_paused(*lab.torch("torch_bytes(7500 * MIB)\npause()"))
    tracker = lab.track("--pid", job.pid, "--watchdog", verb="monitor")

    assert "7.3 GiB" in tracker.read_until("Watchdog", tracker.stderr)
    tracker.finish(signal.SIGINT)
    assert [a["kind"] for a in lab.analyze().summary["recordings"][0]["alerts"]] == ["reclaimable"]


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

    (bundle,) = (lab.folder / "oom_dumps").iterdir()
    told = json.loads((bundle / "postmortem.json").read_text())["failure"]
    replayed = lab.analyze(bundle)
    assert replayed.summary["recordings"][0]["events"] < 200
    assert replayed.device()["allocated_bytes"] == 6000 * MIB
    for finding in [told, *replayed.summary["findings"]]:
        assert finding["cause"] == "live_tensors" and finding["site"]["source"].endswith(
            "# weights"
        )
    blocks = json.loads((bundle / "blocks.json").read_text())
    assert [block["size"] for block in blocks] == [5000 * MIB, 1000 * MIB]
    assert not any(b"s3cret" in file.read_bytes() for file in bundle.iterdir())


def test_a_storm_is_limited_and_only_memprofs_own_bundles_are_deleted(lab):
    dumps = lab.folder / "dumps"
    foreign = dumps / "oom_dump_20200101T000000Z_1_cuda_1"
    foreign.mkdir(parents=True)
    (foreign / "manifest.json").write_text('{"schema_version": 1}')
    job = start_holder(lab)
    flags = ["--oom-flight-recorder", "--oom-dump-dir", dumps, "--oom-max-dumps", 2]
    tracker = lab.track("--pid", job.pid, *flags)
    for _ in range(5):
        hold(job, 9000)
        tracker.read_until("Process", tracker.stderr)
    for _ in range(500):
        hold(job, 9000)
    tracker.finish(signal.SIGINT)

    assert sorted(path.name[-2:] for path in dumps.iterdir()) == ["_1", "_4", "_5"]
    assert foreign.exists() and lab.analyze().summary["findings"][0]["evidence"]["failures"] == 505


@pytest.mark.parametrize(
    ("size", "duration", "status", "code"),
    [(100, 1, "OK", 0), (7800, 1, "MEMORY_RISK", 2), (7800, 0, "MEMORY_RISK", 2)],
)
def test_diagnose_writes_a_bundle_with_no_secret(lab, size, duration, status, code):
    job = start_holder(lab, "--key=s3cret", env={"TOKEN": "s3cret"})
    hold(job, size)
    flags = ["--pid", job.pid, "--duration", duration, "--output", "bundle"]
    lines = lab.memprof("diagnose", *flags, code=code, env={"KEY": "s3cret"}).stdout.splitlines()

    assert lines[:2] == ["Artifact: bundle", f"Status: {status} (exit_code={code})"]
    assert ("high_memory_pressure" in lines[2]) == bool(code) and len(lines) == 3
    files = {path.name: path.read_bytes() for path in (lab.folder / "bundle").iterdir()}
    assert json.loads(files["manifest.json"])["files"] == sorted(files)
    assert json.loads(files["diagnostic_summary.json"])["allocated_bytes"] == (size + 300) * MIB
    assert not any(b"s3cret" in contents for contents in files.values())
    assert lab.analyze("bundle").device()["used_bytes"] == (size + 300) * MIB


def test_diagnose_with_nothing_to_measure_fails(lab):
    failed = lab.memprof(
        "diagnose", "-d", 0, "-o", lab.folder, code=1, env={"LD_LIBRARY_PATH": None}
    )
    assert "Status: FAILED" in failed.stdout and "memprof-diagnose-" in failed.stdout
    lab.memprof("diagnose", "--duration", "-1", code=1)
    assert "no device '7'" in lab.memprof("diagnose", "--device", 7, code=1).stderr


def test_compare_and_budgets(lab):
    for name, prefix, size in [("before", "", 100), ("after", "\n\n", 150)]:
        source = f"""{prefix}
take = Cuda().library.cuMemAlloc_v2
take(byref(c_uint64()), c_uint64(400 * MIB))
take(byref(c_uint64()), c_uint64(int(sys.argv[1]) * MIB))  # grows"""
        lab.memprof("run", "-o", name, "--", *lab.python(source), size)
    change = json.loads(lab.memprof("compare", "before", "after", "--format", "json").stdout)

    assert change["peak"]["change_bytes"] == 50 * MIB
    largest = change["sites"][0]
    assert (largest["source"][-5:], largest["change_bytes"]) == (
        "grows",
        50 * MIB,
    )
    assert "+50.0 MiB (+10.0%)" in lab.memprof("compare", "before", "after").stdout
    for code, *arguments in [
        (2, "compare", "before", "after", "--max-increase", "5%"),
        (0, "compare", "before", "after", "--max-increase", "10%"),
        (2, "analyze", "after", "--max-peak", "0.5GiB"),
        (0, "analyze", "before", "--max-peak", "0.5GiB", "--fail-on", "leak_suspected"),
        (1, "analyze", "before", "--fail-on", "leeks"),
        (2, "run", "--fail-on", "out_of_memory", "--", *lab.python(HOLD_EACH_LINE)),
        (7, "run", "--max-peak", "1", "--", *lab.python("Cuda().allocate(MIB)\nsys.exit(7)")),
    ]:
        lab.memprof(*arguments, code=code, input="\n9000\n")


def test_one_look_at_a_launcher_sees_its_childs_nearly_full_gpu(lab):
    job = lab.python("Cuda().allocate(7000 * MIB)\npause()")
    launcher = lab.start_paused("sh", "-c", '"$@"; true', "sh", *job)
    finished = lab.memprof("diagnose", "--pid", launcher.pid, "--duration", 0, code=2)

    assert "high_memory_pressure" in finished.stdout
    assert lab.dump("--pid", launcher.pid).summary["processes"][1]["parent_pid"] == launcher.pid
    assert launcher.finish() == 0


def test_a_gate_does_not_pass_a_crash_a_second_leak_or_a_leak_with_no_line(lab):
    source = """
        import time
        take = Cuda().library.cuMemAlloc_v2
        for _ in range(60):
            take(byref(c_uint64()), c_uint64(8 * MIB))
            if sys.argv[1:]:
                take(byref(c_uint64()), c_uint64(20 * MIB))  # new
                time.sleep(0.02)
        """
    job = lab.python(source)
    for name, command in [("one", job), ("two", [*job, 2]), ("crash", ["true"])]:
        lab.memprof("run", "-o", name, "--", *command)

    assert "AFTER" in lab.memprof("compare", "one", "crash", "--max-increase", "5%", code=1).stderr
    (new,) = json.loads(lab.memprof("compare", "one", "two", "--format=json").stdout)[
        "new_findings"
    ]
    assert new["site"]["source"].endswith("# new")
    flags = ["--level", "counters", "--interval", 0.02, "--fail-on", "leak_suspected"]
    lab.memprof("run", *flags, "--", *job, 2, code=2)
