"""Threshold alerts and the watchdog."""

import json
import signal

import pytest

from support.lab import wait_until
from support.resizable_job import resize, start_resizable_job


def test_alerts_fire_on_a_change_of_state_and_are_recorded(lab):
    job, log = start_resizable_job(lab), lab.script("", "alerts")
    flags = ["--interval", 0.05, "--on-alert", "cat >> alerts", "--threshold", 7000]
    tracker = lab.track("--pid", job.pid, *flags, verb="monitor")

    def kinds():
        return [json.loads(line)["kind"] for line in log.read_text().splitlines()]

    for size, count in [(6400, 1), (7600, 3), (100, 5)]:
        resize(job, size)
        wait_until(lambda count=count: len(kinds()) >= count, f"alert {count}")
    tracker.finish(signal.SIGINT)

    recorded = [alert["kind"] for alert in lab.analyze().summary["recordings"][0]["alerts"]]
    assert recorded == ["warning", "critical", "threshold", "cleared", "cleared"]
    assert sorted(kinds()) == sorted(recorded)


@pytest.mark.parametrize("flags", [[], ["--watchdog-signal", "usr1"]])
def test_the_watchdog_signals_only_if_asked_to(lab, flags):
    job = start_resizable_job(lab)
    tracker = lab.track("--pid", job.pid, "--watchdog", *flags)
    resize(job, 7000)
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
