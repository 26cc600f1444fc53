"""`memprof agent`, scraped by a real Prometheus."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import urllib.error
import urllib.request

import pytest

from support import CONTEXT, JOBS, MEMPROF, MIB, SIMULATOR, TORCH
from support.agent import Agent, fetch
from support.deploy import DEPLOY, start_prometheus, with_least_privilege
from support.events import line_of
from support.lab import wait_until

HOLD = "Cuda().allocate(5 * MIB)\nreport()\npause()"
QUICK = ["--interval", 0.1]


def test_a_leak_fires_the_prometheus_alert_and_the_investigation_names_its_line(lab):
    script = JOBS / "leaky_training.py"
    job = lab.start(*TORCH, script, 0, 0.1)
    job.result()
    flags = [*QUICK, "--investigate", "--investigate-duration", 5]
    agent = Agent(lab, *flags, prefix=with_least_privilege())
    query = start_prometheus(lab, agent)

    wait_until(lambda: query('ALERTS{alertname="GpuMemoryLeak",alertstate="firing"}'), "the alert")
    assert query(f'memprof_process_allocated_bytes{{pid="{job.pid}",device="gpu:0",user="root"}}')
    wait_until(lambda: "leak_suspected" in str(agent.findings(job.pid)), "the leak finding")
    (report,) = agent.dir.glob(f"investigation-*-{job.pid}.txt")
    assert f"leaky_training.py:{line_of(script, '# The leak.')}" in report.read_text()
    public = agent.get("/metrics") + agent.get("/findings") + agent.get("/healthz")
    assert not re.search(r"leaky|predictions|\.py|python", public)
    assert all(path.stat().st_mode & 0o077 == 0 for path in agent.dir.rglob("*"))

    lab.call("promtool", "check", "metrics", input=agent.get("/metrics"))
    lab.call("promtool", "check", "rules", DEPLOY / "alerts.yml")
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    for expression in [panel["targets"][0]["expr"].replace("$instance", ".*") for panel in panels]:
        wait_until(lambda expression=expression: query(expression), expression)


def test_the_log_names_a_leaks_holder_by_default_and_http_does_not(lab):
    job = lab.start(*TORCH, JOBS / "leaky_training.py", 0, 0.1)
    job.result()
    agent = Agent(lab, *QUICK, prefix=with_least_privilege())
    line = agent.process.read_until(f"Process {job.pid} is growing", agent.process.stderr)
    assert line.endswith("held by predictions[*].\n")
    assert agent.findings(job.pid)
    assert "predictions" not in agent.get("/metrics") + agent.get("/findings")


def test_with_least_privilege_another_users_oom_is_counted_and_bundled(lab):
    agent = Agent(lab, *QUICK, prefix=with_least_privilege())
    source = """
        cuda = Cuda()
        os.setuid(65534)
        pause()
        cuda.status("cuMemAlloc_v2", byref(c_uint64()), 9000 * MIB)
        """
    job = lab.start_paused(*lab.python(source))
    wait_until(lambda: agent.value("process_used_bytes", pid=job.pid, user="nobody"), "its series")
    job.finish()

    wait_until(lambda: agent.value("ooms_total", cause="oversized_request"), "the count")
    wait_until(lambda: agent.value("oom_alerts_total", cause="oversized_request"), "the alert")
    (bundle,) = wait_until(lambda: list(agent.dir.glob(f"oom_dumps/*_{job.pid}_*")), "a bundle")
    assert "kit.py" in (bundle / "postmortem.txt").read_text()
    wait_until(lambda: agent.value("process_used_bytes", pid=job.pid) is None, "its series to go")
    assert agent.findings(job.pid)[0]["cause"] == "oversized_request"


def test_the_agent_restarts_after_a_kill_and_deletes_only_its_expired_files(lab):
    job = lab.start_paused(*lab.python(HOLD))
    first = Agent(lab, *QUICK)
    assert (
        "another agent"
        in lab.memprof("agent", "--listen", "127.0.0.1:0", "--dir", first.dir, code=1).stderr
    )
    wait_until(lambda: first.recordings() and job.pid in lab.analyze(first.dir).pids, "a file")
    first.process.finish(signal.SIGKILL)
    (old,), bystander = first.recordings(), lab.script("mine", "agent/agent-notes.memprof")
    assert job.pid in lab.analyze(old).pids

    second = Agent(lab, *QUICK, "--max-age", 2)
    wait_until(lambda: not old.exists(), "the old file to go")
    assert second.process.finish(signal.SIGTERM) == 0 and bystander.read_text() == "mine"
    bystander.unlink()
    assert 1 < len(second.recordings()) < 10
    for recording in second.recordings()[1:]:
        assert lab.analyze(recording).device(pid=job.pid)["used_bytes"] == CONTEXT + 5 * MIB


def test_recordings_stay_under_max_size(lab):
    agent = Agent(lab, *QUICK, "--max-size", "1MiB")
    source = """
        import random, time
        cuda = Cuda()
        while True:
            for _ in range(200):
                cuda.free(cuda.allocate(random.randrange(1, 1 << 30)))
            time.sleep(0.02)
        """
    (first,) = wait_until(agent.recordings, "a file")
    lab.start(*lab.python(source))
    wait_until(lambda: not first.exists(), "the first file to go")
    agent.process.finish(signal.SIGTERM)

    assert 0 < sum(path.stat().st_size for path in agent.recordings()) < 1.25 * MIB


def test_the_number_of_series_is_capped(lab):
    for _ in range(3):
        lab.start_paused(*lab.python(HOLD))
    agent = Agent(lab, *QUICK, "--max-processes", 2)

    wait_until(lambda: agent.value("omitted_processes") >= 1, "the count")
    assert len(set(re.findall(r'\bpid="(\d+)"', agent.get("/metrics")))) == 2


def test_slow_clients_do_not_block_the_server_and_a_post_is_refused(lab):
    agent = Agent(lab)
    host, port = agent.address.split(":")
    idlers = [socket.create_connection((host, port)) for _ in range(200)]
    idlers[-1].sendall(b"GET /metr")

    assert agent.health() == "ok"
    with pytest.raises(urllib.error.HTTPError, match="405"):
        fetch(urllib.request.Request(f"http://{agent.address}/metrics", b"x"))
    for idler in idlers:
        idler.close()


@pytest.mark.parametrize("fault", ["HANG", "LOST"])
def test_probes_keep_working_while_nvml_fails(lab, fault):
    switch = lab.env[f"GPUSIM_NVML_{fault}_FILE"] = lab.dir / "fault"
    job = lab.start_paused(*lab.python("cuda = Cuda()\npause()\ncuda.allocate(MIB)\npause()"))
    agent = Agent(lab, *QUICK)

    def process_bytes(name):
        return agent.value(f"process_{name}_bytes", pid=job.pid, device="gpu:0")

    wait_until(lambda: process_bytes("used") == CONTEXT, "a reading")
    switch.touch()
    wait_until(lambda: process_bytes("used") is None, "the stale reading to go")
    assert agent.value("device_used_bytes", device="gpu:0") is None
    job.resume()
    wait_until(
        lambda: agent.value("driver_call_duration_seconds_count", function="cuMemAlloc_v2"),
        "the call",
    )
    switch.unlink()
    wait_until(lambda: process_bytes("used") == CONTEXT + MIB, "readings to resume")
    switch.touch()
    assert agent.process.finish(signal.SIGTERM) == 0


def test_health_is_degraded_while_the_disk_is_full(lab):
    disk = lab.dir / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", disk], check=True)
    try:
        agent = Agent(lab, *QUICK, "--max-age", 8, directory=disk)
        fill = f"while :; do cat /dev/zero >> {disk}/ballast 2> /dev/null; sleep 0.01; done"
        filler = lab.start("sh", "-c", fill)
        wait_until(lambda: agent.health() == "degraded", "degraded health")
        job = lab.start_paused(*lab.python(HOLD))
        wait_until(lambda: agent.value("process_used_bytes", pid=job.pid), "a new series")
        filler.finish(signal.SIGKILL)
        (disk / "ballast").unlink()
        wait_until(lambda: agent.health() == "ok", "the recovery")
    finally:
        lab.close()
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_busy_port_is_named(lab):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        finished = lab.call(MEMPROF, "agent", "--listen", port, "--dir", "x", code=1)

    assert f"127.0.0.1:{port}" in finished.stderr and "--listen" in finished.stderr


def test_the_collector_closes_a_deleted_library_that_nobody_uses(lab):
    library = shutil.copy(SIMULATOR / "libcuda.so.1", lab.dir)
    job = lab.start_paused(*lab.python(f"Cuda({library!r})\npause()"))
    descriptors = f"/proc/{lab.collector_of(Agent(lab).process)}/fd"

    def is_open():
        return (
            library
            in subprocess.run(["ls", "-l", descriptors], capture_output=True, text=True).stdout
        )

    assert is_open()
    os.remove(library)
    job.finish()
    wait_until(lambda: not is_open(), "its descriptor to close")
