"""A bundle and an agent's later files start from what the job really holds."""

import signal

import pyarrow.parquet
import pytest

from support import MIB
from support.agent import Agent
from support.lab import wait_until

GIB = 1024 * MIB
HOLDERS = {
    "mapped and released": """
    for _ in range(4):
        handle = cuda.get("cuMemCreate", GIB, properties(0), 0)
        cuda.call("cuMemMap", cuda.get("cuMemAddressReserve", GIB, 0, 0, 0), GIB, 0, handle, 0)
        cuda.call("cuMemRelease", handle)
    """,
    "stream-ordered, then a context reset": """
    cuda.get("cuMemAllocAsync", 4 * GIB, 0)
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    cuda.use(0)
    """,
}


def holding_job(lab, holder):
    source = f"""
    GIB, cuda = 1024 * MIB, Cuda()
    pause()
    {HOLDERS[holder]}
    pause()
    for _ in range(6000):
        cuda.free(cuda.allocate(4096))
    assert cuda.status("cuMemAlloc_v2", byref(c_uint64()), 6 * GIB) == 2
    report(used=nvml_used(0))
    """
    return lab.python(source)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_bundle_and_an_export_hold_what_the_whole_trace_does(lab, holder):
    flags = ["--oom-flight-recorder", "--oom-dump-dir", "bundles"]
    whole = lab.run(*holding_job(lab, holder), flags=flags)
    (bundle,) = (lab.dir / "bundles").glob("oom_dump_*")
    part = lab.analyze(bundle)

    assert whole.result["used"] >= 4 * GIB
    assert part.summary["recordings"][0]["events"] < whole.summary["recordings"][0]["events"] / 2
    assert part.device()["driver_bytes"] == whole.device()["driver_bytes"] == 4 * GIB
    lab.memprof("export", lab.recording, "-o", "events.parquet")
    totals = pyarrow.parquet.read_table(lab.dir / "events.parquet")["driver_bytes"].drop_null()
    assert totals[-1].as_py() == 4 * GIB


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_agents_later_files_hold_what_was_allocated_before_them(lab, holder):
    agent = Agent(lab, "--interval", "0.2", "--max-age", "8")
    job = lab.start_paused(*holding_job(lab, holder))
    wait_until(lambda: agent.value("process_used_bytes", pid=job.pid, device="gpu:0"), "a sample")
    job.resume()
    wait_until(
        lambda: agent.value("process_allocated_bytes", pid=job.pid, device="gpu:0") == 4 * GIB,
        "the job",
    )
    earlier = set(agent.recordings())
    wait_until(lambda: set(agent.recordings()) - earlier, "the next file")
    assert agent.process.finish(signal.SIGTERM) == 0

    assert lab.analyze(agent.recordings()[-1]).device(pid=job.pid)["allocated_bytes"] == 4 * GIB


def test_an_agent_forgets_the_stacks_of_jobs_that_have_exited(lab):
    source = """
        cuda = Cuda()
        pause()
        for index in range({count}):
            exec(f"def {name}_{{index}}(): cuda.allocate(4096)\\n{name}_{{index}}()")
        pause()
        """
    agent = Agent(lab, "--interval", "0.2", "--max-age", "8")
    jobs = {
        name: lab.start_paused(*lab.python(source.format(name=name, count=count)))
        for name, count in [("short_lived", 300), ("long_lived", 1)]
    }

    def in_newest_file():
        content = agent.recordings()[-1].read_bytes()
        return {name for name in jobs if f"{name}_0".encode() in content}

    for name, job in jobs.items():
        wait_until(lambda job=job: agent.series("process_used_bytes", pid=job.pid)[0], "the job")
        job.resume()
        job.wait_for_pause()
        wait_until(lambda name=name: name in in_newest_file(), "the job's stacks")
    jobs["short_lived"].finish()

    wait_until(lambda: in_newest_file() == {"long_lived"}, "a file without them")
    assert agent.process.finish(signal.SIGTERM) == 0
    assert "short_lived" not in in_newest_file()
    (site,) = lab.analyze(agent.recordings()[-1]).process(jobs["long_lived"].pid)["sites"]
    assert "long_lived_0" in [frame["function"] for frame in site["stack"]]
