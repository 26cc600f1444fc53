"""Container and scheduler labels, and one report for a job on many nodes."""

import os
import re
import signal
from pathlib import Path

import duckdb
import pytest

from support import MEMPROF, MIB, TESTS
from support.agent import Agent
from support.deploy import daemon_pod, start_prometheus, with_least_privilege
from support.lab import children, pick, wait_until

CONTAINER, POD = "c0ffee" + "0" * 58, "12345678-90ab-cdef-1234-567890abcdef"
HOLD = "cuda = Cuda()\npause()\ncuda.allocate(5 * MIB)\npause()"
RANK = """
    import time
    rank = int(os.environ["RANK"])
    cuda = Cuda(device=rank % 2)
    cuda.allocate(1024 * MIB)
    for _ in range(200):
        if rank == 2 and cuda.status("cuMemAlloc_v2", byref(c_uint64()), 64 * MIB):
            break
        cuda.free(cuda.allocate(4096))
        time.sleep(0.002)
    # Opening the FIFO blocks until both ends are open, so rank 3 fails after rank 2.
    if rank == 2:
        open("first_oom", "w").close()
    if rank == 3:
        open("first_oom").close()
        cuda.status("cuMemAlloc_v2", byref(c_uint64()), 9000 * MIB)
    """


def on_host(name):
    return ["unshare", "--uts", "sh", "-c", f'hostname {name} && exec "$@"', "sh"]


@pytest.fixture
def pod_cgroup(lab):
    """A pod's cgroup, nested in this process's so that the job stays under the same limits."""
    mount = lab.dir / "cgroups"
    mount.mkdir()
    lab.call("mount", "-t", "cgroup2", "none", mount)
    own = re.search(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.M)[1]
    group = (
        mount / own / f"kubepods-pod{POD.replace('-', '_')}.slice/cri-containerd-{CONTAINER}.scope"
    )
    try:
        group.mkdir(parents=True)
        yield group
        lab.close()
        wait_until(lambda: "populated 0" in (group / "cgroup.events").read_text(), "the job's end")
        group.rmdir()
        group.parent.rmdir()
    finally:
        lab.call("umount", "--lazy", mount)


def test_a_job_in_its_own_namespaces_is_traced_and_labelled(lab, pod_cgroup):
    (lab.dir / "private").mkdir()
    enter = ["sh", "-c", f'echo $$ > {pod_cgroup}/cgroup.procs && exec "$@"', "sh"]
    isolate = ["unshare", "--pid", "--mount", "--cgroup", "--fork", "--kill-child", "--mount-proc"]
    hide = 'mount -t tmpfs none private && cp "$LD_LIBRARY_PATH"/libcuda.so.1 private && '
    hide += 'LD_LIBRARY_PATH=$PWD/private exec "$@"'
    env = {"HOSTNAME": "trainer-0", "RANK": 3, "TORCHELASTIC_RUN_ID": "run7", "TOKEN": "secret"}
    job = lab.start_paused(*enter, *isolate, "sh", "-c", hide, "sh", *lab.python(HOLD), env=env)
    (pid,) = children(job.pid)
    agent, tracker = Agent(lab, "--interval", 0.1), lab.track("--container", "c0ffee")
    job.resume()
    job.wait_for_pause()

    labels = wait_until(lambda: agent.series("process_used_bytes", pid=pid)[0], "its series")
    expected = {"container": CONTAINER, "container_pid": "1", "pod": "trainer-0", "rank": "3"}
    expected |= {"workload_container_id": CONTAINER, "workload_pod": "trainer-0"}
    assert pick(labels, expected) == expected and labels["job_id"] == "run7"
    assert tracker.finish(signal.SIGINT) == 0
    assert "pod trainer-0, container c0ffee000000, inner PID 1" in tracker.output
    (site,) = [it for it in lab.analyze().process(pid)["sites"] if not it["before_tracing"]]
    assert (site["live_bytes"], Path(site["file"]).name) == (5 * MIB, "kit.py")
    stored = lab.recording.read_bytes()
    assert b"run7" in stored and b"secret" not in stored


@pytest.mark.full
def test_a_pods_names_come_from_the_kubelet_and_survive_a_kubernetes_scraper(lab, pod_cgroup):
    enter = ["sh", "-c", f'echo $$ > {pod_cgroup}/cgroup.procs && exec "$@"', "sh"]
    job = lab.start_paused(*enter, *lab.python(HOLD), env={"HOSTNAME": "node-7"})
    links = "/var/log/containers"
    assert links in [it["mountPath"] for it in daemon_pod()["containers"][0]["volumeMounts"]]
    kubelet = f"mount -t tmpfs none /var/log && mkdir {links} && "
    kubelet += f'ln -s /gone {links}/trainer-0_team-a_main-{CONTAINER}.log && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", kubelet, "sh", *with_least_privilege()]
    agent = Agent(lab, "--interval", 0.1, prefix=prefix)
    of_agent = {"namespace": "monitoring", "pod": "memprof-agent-x", "container": "agent"}
    query = start_prometheus(lab, agent, of_agent)

    selector = f'memprof_process_used_bytes{{pid="{job.pid}",device="gpu:0"}}'
    (series,) = wait_until(lambda: query(selector), "its series")
    expected = of_agent | {
        "workload_namespace": "team-a",
        "workload_pod": "trainer-0",
        "workload_container": "main",
        "workload_container_id": CONTAINER,
        "exported_pod": "trainer-0",
        "exported_container": CONTAINER,
    }
    assert pick(series["metric"], expected) == expected


def test_track_takes_a_job_or_a_user(lab):
    job, uid = str(os.getpid()), 60_000 + os.getpid() % 1000
    slurm = lab.start_paused(*lab.python(HOLD), env={"SLURM_JOB_ID": job, "SLURM_PROCID": 1})
    other = lab.start_paused(*lab.python(f"cuda = Cuda()\nos.setuid({uid})\npause()"))
    for flags, process in [(["--job", job], slurm), (["--user", uid], other)]:
        lab.memprof("track", *flags, "--duration", 0.3, "-fo", lab.recording)
        assert lab.analyze().pids == [process.pid]

    assert "no process here" in lab.memprof("track", "--job", job, "--user", uid, code=1).stderr


def test_in_a_pid_namespace_memprof_says_that_its_view_is_partial(lab):
    isolate = ["unshare", "--pid", "--fork", "--mount-proc"]

    assert "PID namespace" in lab.call(*isolate, MEMPROF, "info").stdout


@pytest.fixture
def two_nodes(lab):
    rank, nodes = " ".join(map(str, lab.python(RANK))), []
    (lab.dir / "runs").mkdir()
    os.mkfifo(lab.dir / "first_oom")
    for number, host in enumerate(["node-a", "node-b"]):
        ranks = f"RANK={2 * number} {rank} & RANK={2 * number + 1} {rank}; wait"
        env = {"GPUSIM_LEDGER": host, "GPUSIM_DEVICES": 2, "SLURM_JOB_ID": 77, "WORLD_SIZE": 4}
        command = [MEMPROF, "run", "-qo", f"runs/{host}.memprof", "--", "sh", "-c", ranks]
        nodes.append(lab.start(*on_host(host), *command, env=env))
    assert [node.finish() for node in nodes] == [0, 0]
    return lab.dir / "runs"


def test_four_ranks_on_two_hosts_merge_and_the_right_one_is_blamed(lab, two_nodes):
    (job,) = lab.analyze(two_nodes).summary["jobs"]

    assert [(it["rank"], it["hostname"][-1]) for it in job["ranks"]] == list(enumerate("aabb"))
    assert (job["job"], job["first_out_of_memory"], job["outlier"]) == ("77", 2, 2)
    assert job["growing"] == [2] and job["lead_seconds"] > 0
    text = lab.memprof("analyze", *two_nodes.iterdir()).stdout
    assert "Rank 2" in text and "clock" in text
    lab.memprof("plot", two_nodes, "-o", "job.svg", "--kind", "timeline")
    assert all(f"rank {n}" in (lab.dir / "job.svg").read_text() for n in range(4))


def test_the_documented_queries_run_on_a_fleets_export(lab, two_nodes, monkeypatch):
    lab.memprof("export", two_nodes, "--format", "parquet", "--output", "fleet/")
    monkeypatch.chdir(lab.dir)
    page = (TESTS.parent / "docs/clusters.md").read_text()
    peaks, ooms = (duckdb.sql(it).fetchall() for it in re.findall(r"```sql(.*?)```", page, re.S))

    assert peaks[0][:3] == ("77", 2, "node-b") and len(peaks) == 4
    assert [row[1:3] for row in ooms] == [("node-b", 2), ("node-b", 3)]


def test_nodes_diagnose_into_one_directory(lab):
    (lab.dir / "shared").mkdir()
    for host in ["node-a", "node-b"]:
        lab.call(*on_host(host), MEMPROF, "diagnose", "--duration", 0, "--output", "shared")

    recordings = lab.analyze("shared").summary["recordings"]
    assert [recording["hostname"] for recording in recordings] == ["node-a", "node-b"]
    assert len(list(lab.dir.glob("shared/memprof-diagnose-node-[ab]-*"))) == 2


@pytest.mark.parametrize("variable", ["BUNDLE_DIR", "FOLDER"])
def test_the_epilog_keeps_a_bundle_only_if_memory_is_at_risk(lab, variable):
    (lab.dir / "default").mkdir()
    lab.script(f"MEMPROF={MEMPROF}\n{variable}={lab.dir}/kept\nDRAIN=1", "default/memprof-epilog")
    epilog = f"mount --bind default /etc/default && exec {TESTS.parent}/deploy/slurm-epilog.sh"
    lab.call("unshare", "--mount", "sh", "-c", epilog, env={"SLURM_JOB_ID": 1})
    lab.start_paused(*lab.python("Cuda().allocate(7800 * MIB)\npause()"))
    lab.call("unshare", "--mount", "sh", "-c", epilog, env={"SLURM_JOB_ID": 2}, code=1)

    assert [path.name[:6] for path in (lab.dir / "kept").iterdir()] == ["job-2-"]
