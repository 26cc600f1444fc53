"""Runs memprof and jobs in a scratch directory, on simulated GPUs of their own."""

import json
import os
import select
import shutil
import subprocess
import tempfile
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGSTOP

from . import JOBS, MEMPROF, PYTHON, SIMULATOR, TESTS, TORCH, TORCH_DIR, TORCH_PYTHON


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def results_in(text):
    return [json.loads(line[7:]) for line in text.splitlines() if line.startswith("RESULT ")]


class Trace:
    """The JSON of `analyze`, and the values that the job reported."""

    def __init__(self, summary, finished=None):
        self.summary = summary
        self.finished = finished
        self.results = results_in(finished.stdout) if finished else []

    @property
    def result(self):
        return self.results[-1]

    @property
    def pids(self):
        return [process["pid"] for process in self.summary["processes"]]

    def process(self, pid=None):
        """The default is the first process, which is the one that the user named."""
        if pid is None:
            return self.summary["processes"][0]
        (process,) = [process for process in self.summary["processes"] if process["pid"] == pid]
        return process

    def devices(self, pid=None):
        return {device["device"]: device for device in self.process(pid)["devices"]}

    def device(self, name="gpu:0", pid=None):
        return self.devices(pid)[name]

    def calls(self, pid=None):
        return {call["function"]: call for call in self.process(pid)["calls"]}


def pick(mapping, expected):
    """Returns the part of `mapping` to compare with `expected`."""
    return {key: mapping[key] for key in expected}


class RunningProcess(subprocess.Popen):
    """A process that the test controls through its standard input."""

    def read_until(self, start, stream=None):
        seen = []
        for line in stream or self.stdout:
            if line.startswith(start):
                return line
            seen.append(line)
        raise AssertionError(f"{self.args} ended without a line {start!r}:\n{''.join(seen)}")

    def wait_for_pause(self):
        self.read_until("PAUSED")

    def send_line(self, line):
        print(line, file=self.stdin, flush=True)

    def resume(self):
        self.send_line("")

    def result(self):
        return results_in(self.read_until("RESULT "))[0]

    def finish(self, signal=None):
        if signal:
            self.send_signal(signal)
        self.output, self.errors = self.communicate(timeout=120)
        return self.returncode


class Lab:
    def __init__(self, directory, capture="auto"):
        self.capture = capture
        self.dir = directory
        self.recording = directory / "trace.memprof"
        self.started = []
        self.env = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(directory),
            "LANG": "C.UTF-8",
            "PYTHONPATH": f"{JOBS}:{TESTS / 'gpusim'}",
            "PYTHONDONTWRITEBYTECODE": "1",
            "LD_LIBRARY_PATH": str(SIMULATOR),
            "GPUSIM_LEDGER": str(directory / "gpus"),
            # TensorFlow would decide by the CPU's model, and it changes the host's allocator.
            "TF_ENABLE_ONEDNN_OPTS": "0",
        }

    def script(self, source, name="job.py"):
        path = self.dir / name
        path.write_text(textwrap.dedent(source))
        return path

    def python(self, source, interpreter=PYTHON):
        """Returns a command that runs `source`, which may use all of `jobs/kit.py`."""
        name = f"job{len(list(self.dir.glob('job*.py')))}.py"
        return [interpreter, self.script("from kit import *\n" + textwrap.dedent(source), name)]

    def torch(self, source):
        """Like `python`, with PyTorch on the simulated GPU."""
        return [TORCH[0], *self.python(source, TORCH_PYTHON)]

    def compile(self, source, *flags):
        program = self.dir / source.split(".")[0]
        compiler = "c++" if source.endswith(".cc") else "cc"
        link = [f"-L{SIMULATOR}", "-l:libcuda.so.1", "-pthread"]
        subprocess.run([compiler, "-O1", "-o", program, JOBS / source, *link, *flags], check=True)
        return program

    def compile_with_c10(self, source, *flags):
        library = TORCH_DIR / "lib"
        torch = ["-std=c++20", f"-I{TORCH_DIR}/include", f"-L{library}", f"-Wl,-rpath,{library}"]
        return self.compile(source, *torch, "-lc10", *flags)

    def compile_tensor_loop(self):
        return self.compile_with_c10("tensor_loop.cc")

    def _options(self, options):
        env = {k: str(v) for k, v in (self.env | options.pop("env", {})).items() if v is not None}
        return {"env": env, "cwd": self.dir, "text": True, "errors": "replace"} | options

    def call(self, *command, code=0, **options):
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        finished = subprocess.run(map(str, command), capture_output=True, **self._options(options))
        assert finished.returncode == code, finished.stdout + finished.stderr
        assert "panicked" not in finished.stderr
        return finished

    def start(self, *command, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.started.append(
            RunningProcess([str(arg) for arg in command], **pipes | self._options(options))
        )
        return self.started[-1]

    def start_paused(self, *command, **options):
        job = self.start(*command, **options)
        job.wait_for_pause()
        return job

    def memprof(self, *arguments, **options):
        return self.call(MEMPROF, *arguments, **options)

    def analyze(self, recording=None, finished=None, flags=()):
        analyzed = self.memprof("analyze", recording or self.recording, "--format", "json", *flags)
        return Trace(json.loads(analyzed.stdout), finished)

    def wait_for_sample(self, used_bytes):
        """Waits until the recording, which memprof is still writing, has this sample."""

        def is_sampled():
            processes = self.analyze().summary["processes"]
            return used_bytes in [it["used_bytes"] for p in processes for it in p["devices"]]

        wait_until(is_sampled, f"a sample of {used_bytes} bytes")

    def dump(self, *flags, **options):
        dumped = self.memprof("dump", "--format", "json", *flags, **options)
        return Trace(json.loads(dumped.stdout))

    def run(self, *command, flags=(), **options):
        """Traces `command` with `memprof run`, which must lose nothing."""
        finished = self.call(*self.run_command(flags), *command, **options)
        trace = self.analyze(finished=finished, flags=["--blocks"])
        assert trace.summary["lost_events"] == 0
        return trace

    def start_run(self, *command, flags=(), **options):
        return self.start(*self.run_command(flags), *command, **options)

    def run_command(self, flags=()):
        capture = [] if "--capture" in flags else ["--capture", self.capture]
        return [MEMPROF, "run", "-fo", self.recording, *capture, *flags, "--"]

    def track(self, *flags, verb="track", prefix=(), **options):
        """Starts memprof, and returns once it has attached."""
        tracker = self.start(*prefix, MEMPROF, verb, "-fo", self.recording, *flags, **options)
        tracker.read_until("Tracking", tracker.stderr)
        return tracker

    def collector_of(self, memprof):
        def is_collector(pid):
            with open(f"/proc/{pid}/cmdline") as command:
                return command.read().split("\0")[:2] == ["memprof", "collect"]

        return next(filter(is_collector, children(memprof.pid)))

    @contextmanager
    def waiting_for_detach(self, trackers):
        """Waits at the end for the collectors, which outlive memprof and slow what comes next."""
        collectors = [os.pidfd_open(self.collector_of(tracker)) for tracker in trackers]
        yield
        for collector in collectors:
            select.select([collector], [], [])
            os.close(collector)

    def close(self):
        for process in self.started:
            process.kill()
            process.wait()
            for stream in filter(None, [process.stdin, process.stdout, process.stderr]):
                stream.close()


@contextmanager
def new_lab(capture="auto"):
    # pytest's own directories are closed to the ordinary user whom some tests become.
    lab = Lab(Path(tempfile.mkdtemp(prefix="memprof-test-")), capture)
    lab.dir.chmod(0o1777)
    try:
        yield lab
    finally:
        lab.close()
        shutil.rmtree(lab.dir)


def children(pid):
    """The children of all threads, starting with the main thread's."""
    found = []
    for thread in os.listdir(f"/proc/{pid}/task"):
        with suppress(FileNotFoundError), open(f"/proc/{pid}/task/{thread}/children") as listing:
            found += map(int, listing.read().split())
    return found


def status_field(pid, name):
    with open(f"/proc/{pid}/status") as status:
        return next(line.split()[1] for line in status if line.startswith(f"{name}:"))


def stop_process(pid):
    """Returns once the signal has taken effect."""
    os.kill(pid, SIGSTOP)
    wait_until(lambda: status_field(pid, "State") == "T", f"process {pid} to stop")


def has_breakpoint(pid, address):
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, 1, address) == b"\xcc"
    finally:
        os.close(memory)
