"""Python stacks, against those that each interpreter reports."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from support import CACHE, INTERPRETERS, JOBS, MIB, PYTHON, SIMULATOR, TESTS, TORCH
from support.events import allocations, line_of, python_frames

# Whatever pyenv has built here is tested too.
PYENV = Path(os.environ.get("MEMPROF_TEST_PYENV", "/nonexistent"))
ALL_INTERPRETERS = INTERPRETERS | {
    f"pyenv-{path.parent.parent.name}": path
    for minor in range(9, 16)
    for path in PYENV.glob(f"versions/3.{minor}.*[0-9]/bin/python")
}

ALLOCATE_ONCE = """
    cuda = Cuda()
    def only_once():
        cuda.library.cuMemAlloc_v2(byref(c_uint64()), c_uint64(MIB))  # here
    pause()
    only_once()
    os._exit(0)
    """


def assert_stacks_are_pythons_own(lab, trace):
    seen = {(a["pid"], a["size"]): python_frames(a["stack"]) for a in allocations(lab)}
    expected = {(r["pid"], int(size)): s for r in trace.results for size, s in r["stacks"].items()}
    assert len(expected) == 41
    assert seen == expected
    assert trace.process()["cut_stacks"] == trace.process()["missing_stacks"] == 0


@pytest.mark.parametrize("interpreter", ALL_INTERPRETERS)
def test_file_function_and_line_are_right(lab, interpreter):
    script = shutil.copy(JOBS / "frames.py", lab.dir / "träining 层.py")

    assert_stacks_are_pythons_own(lab, lab.run(ALL_INTERPRETERS[interpreter], script))


@pytest.mark.parametrize("version", ["3.9", "3.14"])
@pytest.mark.parametrize("library", ["libpython", "linked in"])
def test_an_embedded_interpreter_of_any_name(lab, version, library):
    prefix = CACHE / "pythons" / version
    program = shutil.copy(prefix / "bin/python", lab.dir / "server")
    if library == "libpython":
        lab.script(
            "int Py_BytesMain(); int main(int n, char **v) { return Py_BytesMain(n, v); }", "e.c"
        )
        lab.call(
            "cc",
            "-o",
            program,
            "e.c",
            prefix / f"lib/libpython{version}.so",
            f"-Wl,-rpath,{prefix}/lib",
        )
    trace = lab.run(program, JOBS / "frames.py", env={"PYTHONHOME": prefix})

    assert_stacks_are_pythons_own(lab, trace)


@pytest.mark.parametrize("interpreter", ["3.9", "debian", "3.15"])
def test_a_process_that_allocates_once_and_exits_gets_its_names(lab, interpreter):
    command = lab.python(ALLOCATE_ONCE, INTERPRETERS[interpreter])
    job = lab.start_paused(*command)
    tracker = lab.track("--pid", job.pid)
    # With the collector stopped, the job exits before its memory can be read.
    collector = lab.collector_of(tracker)
    os.kill(collector, signal.SIGSTOP)
    job.resume()
    job.finish()
    os.kill(collector, signal.SIGCONT)
    tracker.finish()

    (site,) = lab.analyze().process()["sites"]
    assert (site["file"], site["function"], site["line"]) == (
        str(command[1]),
        "only_once",
        line_of(command[1], "# here"),
    )
    assert site["source"].endswith("# here") and site["stack"][0]["function"] == "cuMemAlloc_v2"


def test_a_native_thread_has_the_frames_of_each_call_into_python(lab):
    """Like autograd's threads, it gets a new thread state for each call, and has none between."""
    thread = """
        #include <pthread.h>
        #include <stdint.h>
        int cuMemAlloc_v2(uint64_t *, uint64_t);
        static void *turns(void *callback) {
            for (uint64_t turn = 1, pointer; turn <= 4; turn++) {
                ((void (*)(int))callback)(turn);
                cuMemAlloc_v2(&pointer, turn << 10);
            }
            return 0;
        }
        void run(void *callback) {
            pthread_t thread;
            pthread_create(&thread, 0, turns, callback);
            pthread_join(thread, 0);
        }
        """
    lab.script(thread, "thread.c")
    link = [f"-L{SIMULATOR}", "-l:libcuda.so.1", "-pthread"]
    lab.call("cc", "-shared", "-fPIC", "-o", "thread.so", "thread.c", *link)
    source = """
        import ctypes, threading
        cuda, done = Cuda(), threading.Event()
        def callback(turn):
            cuda.use(0)
            # Newer threads come first in the interpreter's list.
            for _ in range(20):
                threading.Thread(target=done.wait).start()
            cuda.allocate(turn * MIB)
        ctypes.CDLL("./thread.so").run(ctypes.CFUNCTYPE(None, ctypes.c_int)(callback))
        done.set()
        """
    lab.run(*lab.python(source, INTERPRETERS["3.15"]))

    seen = {a["size"]: "callback" in str(python_frames(a["stack"])) for a in allocations(lab)}
    assert seen == {turn * unit: unit == MIB for turn in range(1, 5) for unit in [1 << 10, MIB]}


@pytest.mark.full
@pytest.mark.parametrize(
    ("flag", "ending", "code"), [("-u", "", 0), ("-I", "", 0), ("-u", "sys.exit(3)", 3)]
)
def test_python_3_15_has_its_lines_and_its_holders_at_the_end(lab, capture, flag, ending, code):
    source = f"""\
        import sys, torch
        kept = []
        def main():
            local = torch.empty({MIB}, dtype=torch.uint8, device=0)
            kept.append(torch.empty({2 * MIB}, dtype=torch.uint8, device=0))  # here
            {ending}
        main()
        """
    script = lab.script(source)
    trace = lab.run(TORCH[0], CACHE / "venvs/torch-3.15/bin/python", flag, script, code=code)

    site = trace.process()["sites"][0]
    assert (site["function"], site["line"]) == ("main", line_of(script, "# here"))
    holders = [it["path"] for it in trace.device()["held_by"]]
    assert holders == ["kept[0]"] + ["<exception> → main → local"] * bool(ending)


@pytest.mark.parametrize("interpreter", ["3.9", "3.15"])
def test_the_start_of_an_isolated_interpreter_is_not_taken_for_its_end(lab, interpreter):
    """The launcher preloads a GPU library, so the trace is open before Python starts."""
    source = f"import sys; sys.path += {lab.env['PYTHONPATH'].split(':')}; import kit"
    command = [INTERPRETERS[interpreter], "-IBc", f"{source}; kit.Cuda().allocate({MIB})"]
    trace = lab.run(TORCH[0], *command, flags=["--capture", "ebpf"])

    assert trace.device()["allocated_bytes"] == MIB


def test_a_stack_too_deep_keeps_its_inner_frames_and_is_marked(lab):
    source = """
        class Layer:
            def __call__(self, depth):
                return self(depth - 1) if depth else Cuda().allocate(MIB)
        Layer()(200)
        """
    trace = lab.run(*lab.python(source, INTERPRETERS["3.13"]), flags=["--full"])

    assert len(python_frames(trace.process()["sites"][0]["stack"])) >= 64
    assert trace.process()["cut_stacks"] == 1 and "had a truncated stack" in trace.finished.stdout


@pytest.mark.parametrize(
    ("version", "reason"), [("3.8", "older than 3.9"), ("3.14t", "free-threaded")]
)
def test_an_interpreter_that_is_not_understood_gives_a_reason(lab, version, reason):
    trace = lab.run(*lab.python("Cuda().allocate(MIB)", CACHE / f"pythons/{version}/bin/python"))

    (site,) = trace.process()["sites"]
    assert site["live_bytes"] == MIB and python_frames(site["stack"]) == []
    assert reason in trace.process()["notes"][0]


def test_a_site_may_be_in_a_package_and_the_user_frame_is_beyond_it(lab):
    (lab.dir / "site-packages/library").mkdir(parents=True)
    source = """\
        from kit import *
        def cache(cuda):
            cuda.library.cuMemAlloc_v2(byref(c_uint64()), c_uint64(MIB))
        """
    lab.script(source, "site-packages/library/__init__.py")
    command = lab.python('sys.path.append("site-packages")\nimport library\nlibrary.cache(Cuda())')
    trace = lab.run(*command)

    (site,) = trace.process()["sites"]
    assert (site["function"], site["line"], site["user_frame"]["line"]) == ("cache", 3, 4)
    assert "library/__init__.py:3 in cache" in trace.finished.stdout
    assert "from job0.py:4" in trace.finished.stdout


def test_source_is_read_as_the_jobs_user_inside_its_root(lab):
    for name, mode in [("public", 0o644), ("secret", 0o600)]:
        lab.script(f"{name} text\n", name).chmod(mode)
    lab.script("the host's text\n", "covered")
    source = """
        cuda = Cuda()
        os.setgroups([]), os.setgid(65534), os.setuid(65534)
        for name in ["public", "secret", "covered"]:
            call = "cuda.library.cuMemAlloc_v2(byref(c_uint64()), c_uint64(MIB))"
            exec(compile(call, name, "exec"))
        """
    cover = 'mount --bind public covered && exec "$@"'
    trace = lab.run("unshare", "--mount", "sh", "-c", cover, "sh", *lab.python(source))

    sources = {site["file"]: site["source"] for site in trace.process()["sites"]}
    assert sources == {"public": "public text", "secret": None, "covered": "public text"}
    stored = lab.recording.read_bytes()
    assert b"public text" in stored and b"secret text" not in stored


def test_stacks_work_in_a_container_with_pids_of_its_own(lab):
    job = lab.start_paused("unshare", "--pid", "--fork", "--kill-child", *lab.python(ALLOCATE_ONCE))
    tracker = lab.track("--pid", job.pid)
    job.resume()
    tracker.finish()

    assert lab.analyze().summary["processes"][1]["sites"][0]["function"] == "only_once"


def test_the_demo_names_its_leaking_line(lab):
    demo = TESTS.parent / "examples/leak.py"
    trace = lab.run(PYTHON, demo)

    leak, line = trace.process()["sites"][0], line_of(demo, "# The leak.")
    assert (leak["line"], leak["live_bytes"], leak["bytes_at_peak"]) == (line, 120 * MIB, 120 * MIB)
    assert f"leak.py:{line} in record_loss" in trace.finished.stdout
