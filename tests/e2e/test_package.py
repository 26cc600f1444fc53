"""The wheel in a clean environment, as root and as an ordinary user, and the other packages."""

import json
import shutil
import signal
import tarfile
import zipfile

import pytest
from PIL import Image

from support import (
    AS_NOBODY,
    CACHE,
    CPU_TORCHES,
    DIST,
    GPU_CHECK,
    INSTALLED,
    INTERPRETERS,
    JOBS,
    MEMPROF,
    MIB,
    TENSORFLOW_PYTHON,
    TORCH,
    TORCH_PYTHON,
)
from support.events import line_of
from support.lab import wait_until
from support.wheel import WHEEL, install

TARBALL = "*-x86_64-linux.tar.gz"
NO_GPU = {"LD_LIBRARY_PATH": None}
SUMMARY_KEYS = """device total_functions_profiled total_function_calls total_execution_time
    total_memory_allocated total_memory_freed net_memory_change peak_memory_usage
    current_memory_usage baseline_memory_usage memory_change_from_baseline monitoring_active
    snapshots_collected function_summaries results peak_memory_mb average_memory_mb"""


@pytest.fixture(params=["root", "nobody"])
def user(request):
    """The command prefix that switches to the user."""
    return [] if request.param == "root" else AS_NOBODY


def peak_in(lab, path):
    return max(it["peak_allocated_bytes"] or 0 for it in lab.analyze(path).devices().values())


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_the_api_with_pytorch(lab, user, device):
    python = install(lab, TORCH_PYTHON, "[viz,tui,torch]") / "python"
    launcher, env = ([TORCH[0]], {}) if device == "cuda" else ([], NO_GPU)
    job = lab.start(*user, *launcher, python, JOBS / "api_torch.py", device, env=env, stderr=None)
    result = job.result()

    assert job.finish() == 0 and set(SUMMARY_KEYS.split()) <= set(result["summary"])
    assert Image.open(lab.dir / "timeline.png").size == (300, 200)
    assert peak_in(lab, result["exported"]) == result["summary"]["peak_memory_usage"]
    assert peak_in(lab, "events.csv") == result["tracked"]


def test_the_api_with_tensorflow(lab, user):
    programs = install(lab, TENSORFLOW_PYTHON)
    command = [*user, programs / "python", JOBS / "api_tensorflow.py"]
    result = lab.start(*command, env=NO_GPU, stderr=None).result()

    assert [peak_in(lab, path) / MIB for path in result["exports"]] == [result["peak"]] * 2
    assert "TensorFlow Version: 2." in lab.call(*user, programs / "tfmemprof", "info").stdout


def test_every_command_sees_the_job(lab, user):
    programs = install(lab, TORCH_PYTHON)
    source = "kept = torch_bytes(600 * MIB)\npause()"
    job = lab.start_paused(*user, *lab.torch(source))

    def call(program, *arguments):
        return lab.call(*user, programs / program, *arguments).stdout

    info = call("gpumemprof", "info", "--device", 0, "--detailed")
    assert "PyTorch Version: 2." in info and "Detected Backend: cuda" in info
    assert "Python Version: 3." in info and "gpu:0 Multiprocessors: 108" in info
    brief = ["--duration", 0.4, "--interval", 0.1, "--output"]
    for program, verb, name, *flags in [
        ("gpumemprof", "monitor", "a.csv"),
        ("gpumemprof", "monitor", "b.json", "--pid", job.pid),
        ("gpumemprof", "track", "c.csv", "--watchdog", "--oom-flight-recorder", "--pid", job.pid),
        ("gpumemprof", "track", "d", "--format", "json", "--device", 0),
        ("gpumemprof", "diagnose", "e", "--pid", job.pid),
        ("tfmemprof", "monitor", "f.json", "--threshold", 500, "-v"),
        ("tfmemprof", "track", "g.json", "--device", "/GPU:0"),
        ("tfmemprof", "diagnose", "h", "--pid", job.pid),
    ]:
        printed = call(program, "-v", verb, *brief, name, *flags)
        running = "Memory: 0.59 GB" if program == "gpumemprof" else ": 600.0 MB"
        assert verb == "diagnose" or running in printed.splitlines()[0], printed
        assert peak_in(lab, name) == 600 * MIB, name
    assert json.loads((lab.dir / "f.json").read_text())["alerts"][0]["threshold_mb"] == 500
    assert json.loads(call("gpumemprof", "analyze", "d", "--visualization"))["findings"] == []
    flags = ["--detect-leaks", "--optimize", "--visualize", "--report", "report.txt"]
    assert "600.0" in call("tfmemprof", "analyze", "--input", "g.json", *flags)
    samples = {"timestamps": [1, 2, 3, 4, 5], "memory_usage": [1, 3, 3, 2, 5]}
    (lab.dir / "i.json").write_text(json.dumps(samples))
    counts = "Memory Allocations: 2\nMemory Deallocations: 1\n"
    assert counts in call("tfmemprof", "analyze", "--input", "i.json")
    for name in ["plots/dashboard.html", "memory_timeline.png", "report.txt"]:
        assert (lab.dir / name).stat().st_size
    assert "interval" in call("gpu-profiler", "--help")
    assert (
        call("memprof", "--version").split()[1]
        == call("python", "-c", "import memprof; print(memprof.__version__)").strip()
    )


def test_on_python_3_9_regions_show_in_an_outside_trace(lab):
    source = """
        import memprof
        cuda = Cuda()
        pause()
        with memprof.GPUMemoryProfiler(track_tensors=False).profile_context("loading"):
            with memprof.region("weights é"):
                cuda.allocate(3 * MIB)
            cuda.allocate(MIB)
        """
    job = lab.start_paused(*lab.python(source, install(lab, INTERPRETERS["3.9"]) / "python"))
    tracker = lab.track("--pid", job.pid)

    assert job.finish() == tracker.finish() == 0, job.errors
    ranges = {
        it["name"]: it["devices"][0]["allocated_bytes"] for it in lab.analyze().process()["ranges"]
    }
    assert ranges == {"loading": 4 * MIB, "weights é": 3 * MIB}


def test_the_job_goes_on_when_its_engine_dies(lab):
    source = """
        import gpumemprof
        profiler = gpumemprof.GPUMemoryProfiler()
        with profiler.profile_context("a"):
            os.kill(int(open(f"/proc/self/task/{os.getpid()}/children").read()), 9)
        with profiler.profile_context("b"):
            report(results=profiler.results)
        """
    job = lab.start(*lab.python(source, install(lab, INTERPRETERS["3.13"]) / "python"))

    assert job.result()["results"] == [] and job.finish() == 0
    assert "memprof has stopped" in job.errors


def test_the_watchdog_really_frees_memory(lab):
    source = """
        import gc, gpumemprof, torch
        gc.disable()
        torch_bytes(MIB)
        pause()
        cycle = [torch_bytes(7000 * MIB)]
        cycle.append(cycle)
        del cycle
        while torch.cuda.memory_reserved() > 100 * MIB:
            __import__("time").sleep(0.05)
        pause()
        """
    programs = install(lab, TORCH_PYTHON)
    job = lab.start_paused(TORCH[0], *lab.python(source, programs / "python"))
    tracker = lab.start(programs / "gpumemprof", "track", "--watchdog", "--output", "x.json")
    tracker.read_until("Tracking", tracker.stderr)
    job.resume()
    job.wait_for_pause()
    wait_until(lambda: "clean" in tracker.stderr.readline(), "the count")

    assert tracker.finish(signal.SIGTERM) == 0 and "Automatic cleanups: 1" in tracker.output
    assert "cleanup" in [it["event_type"] for it in json.loads((lab.dir / "x.json").read_text())]


def with_oldest_glibc(lab, python):
    """Returns a command prefix under which glibc 2.28 is the system's only one."""
    (glibc,), libraries = CACHE.glob("sysroots/x86_64/*/sysroot/lib64"), lab.dir / "lib64"
    shutil.copytree(glibc, libraries, symlinks=True)
    # Debian's needs Debian's glibc.
    shutil.copy(python.parent.parent / "lib/libgcc_s.so.1", libraries)
    mounts = f"mount --bind /dev/null /etc/ld.so.cache && mount --bind {libraries} /lib64"
    return ["unshare", "--mount", "sh", "-c", f'{mounts} && exec "$@"', "sh"]


def test_the_wheel_traces_pytorch_under_glibc_2_28(lab, slow_capture):
    python = CPU_TORCHES["3.12"]
    programs, old_system = install(lab, python), with_oldest_glibc(lab, python)
    job = lab.python(
        """
        import torch
        kept = [torch_bytes(MIB, "cpu") for _ in range(3)]  # Kept.
        maps = [open(f"/proc/{pid}/maps").read() for pid in (os.getpid(), os.getppid())]
        report(is_old=["/libc-2.28.so" in it for it in maps])
        """,
        python,
    )
    run = [programs / "memprof", *lab.run_command()[1:]]
    finished = lab.call(*old_system, *run, *job, env=NO_GPU)
    trace = lab.analyze(finished=finished)

    assert trace.result["is_old"] == [True, True]
    site, holder = trace.process()["sites"][0], trace.device("cpu")["held_by"][0]
    assert line_of(job[1], "# Kept.") in [frame["line"] for frame in site["stack"]]
    assert (site["live_bytes"], holder["path"], holder["bytes"]) == (3 * MIB, "kept[*]", 3 * MIB)


def test_the_program_that_is_tested_is_the_one_in_each_package():
    with zipfile.ZipFile(next(DIST.glob(WHEEL))) as wheel:
        (name,) = [it for it in wheel.namelist() if it.endswith("/scripts/memprof")]
        shipped = [wheel.read(name)]
    with tarfile.open(next(DIST.glob(TARBALL))) as archive:
        (name,) = [it for it in archive.getnames() if it.endswith("/bin/memprof")]
        shipped.append(archive.extractfile(name).read())
    with zipfile.ZipFile(GPU_CHECK) as script:
        shipped.append(script.read("memprof"))

    assert [it == MEMPROF.read_bytes() for it in shipped] == [True] * 3


def test_the_tarball_has_the_programs_completions_and_manual(lab):
    with tarfile.open(next(DIST.glob(TARBALL))) as archive:
        archive.extractall(lab.dir, filter="data")
    (prefix,) = lab.dir.glob("memprof-*")

    assert lab.call(prefix / "bin/tfmemprof", "--version").stdout.startswith("tfmemprof ")
    complete = f"source {prefix}/share/bash-completion/completions/memprof; complete -p memprof"
    assert "_memprof" in lab.call("bash", "-c", complete).stdout
    assert "investigate" in (prefix / "share/man/man1/memprof-agent.1").read_text()


@pytest.mark.full
def test_cargo_install_from_git_gives_a_memprof_that_traces(lab):
    job = lab.python("Cuda().allocate(MIB)")
    lab.call(INSTALLED / "bin/memprof", "run", "--level", "tensor", "-o", lab.recording, "--", *job)

    assert lab.analyze().process()["sites"][0]["live_bytes"] == MIB
    assert {path.name for path in INSTALLED.glob("bin/*")} == {
        MEMPROF.name,
        "gpumemprof",
        "tfmemprof",
        "gpu-profiler",
    }


def test_a_profiler_keeps_to_its_first_gpu_and_refuses_one_that_is_not_there(lab):
    source = """
        import memprof
        profiler, kept = memprof.GPUMemoryProfiler(track_tensors=False), []
        for sizes in [{1: 100}, {0: 2, 1: 400}]:
            with profiler.profile_context():
                kept += [torch_bytes(size * MIB, device) for device, size in sizes.items()]
        report(**profiler.get_summary())
        memprof.GPUMemoryProfiler(5)
        """
    command = lab.python(source, install(lab, TORCH_PYTHON) / "python")
    job = lab.start(TORCH[0], *command, env={"GPUSIM_DEVICES": 2})
    summary = job.result()

    assert (summary["device"], summary["peak_memory_mb"]) == ("cuda:1", 500)
    assert job.finish() == 1 and "there is no cuda:5" in job.errors
