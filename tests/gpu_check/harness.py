"""Starts memprof and the jobs, keeps all that they print, and ends them in time."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

from evidence import Failed, NotRun, require

# Under sudo, memprof would run a job as sudo's caller, who cannot read the scratch directory. The
# other variables would change the allocators whose defaults are checked.
DROPPED_VARIABLES = ("SUDO_", "PYTORCH_CUDA_ALLOC", "PYTORCH_ALLOC", "XLA_PYTHON_CLIENT_")

OUT_OF_TIME = "the time limit was reached"


@contextmanager
def time_limit(seconds, deadline):
    """What outlasts its own `seconds` has failed. What the whole run's deadline cuts has not."""
    left, error = deadline - time.monotonic(), Failed(f"it did not end in {seconds:g} s")
    if left < seconds:
        seconds, error = left, NotRun(OUT_OF_TIME)
    if seconds <= 0:
        raise error

    def expire(*_):
        raise error

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def unpacked(script, memprof, fallback):
    """Yields a scratch directory that has the jobs and allows executables, and memprof's path."""
    with tempfile.TemporaryDirectory() as trial:
        is_noexec = os.statvfs(trial).f_flag & os.ST_NOEXEC
    parent = (fallback or Path()).resolve() if is_noexec else None
    with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=parent) as directory:
        with zipfile.ZipFile(script) as packed:
            packed.extractall(directory, ["jobs.py", "nvml.py"] + ["memprof"] * (not memprof))
        if not memprof:
            memprof = Path(directory, "memprof")
            memprof.chmod(0o755)
        yield Path(directory), os.path.abspath(shutil.which(memprof) or memprof)


class Harness:
    def __init__(self, scratch, program, deadline):
        self.scratch, self.program, self.deadline = scratch, program, deadline
        self.jobs, self.evidence = scratch / "jobs.py", scratch / "evidence"
        self.dir, self.started = self.evidence, []
        self.evidence.mkdir()

    def enter(self, name):
        """Later commands run in this directory of the evidence, and leave their files there."""
        self.dir = self.evidence / name
        self.dir.mkdir(exist_ok=True)

    def start(self, name, *command, env=None, **streams):
        """Standard error goes to `name`.log, after the command line."""
        command = [str(it) for it in command]
        kept = {k: v for k, v in os.environ.items() if not k.startswith(DROPPED_VARIABLES)}
        with open(self.dir / f"{name}.log", "a") as log:
            print("$", shlex.join(command), file=log, flush=True)
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | streams
            process = subprocess.Popen(
                command,
                env=kept | (env or {}),
                cwd=self.dir,
                start_new_session=True,
                errors="replace",
                **options,
            )
        process.log = self.dir / f"{name}.log"
        self.started.append(process)
        return process

    def call(self, output, *command):
        """Runs a command, which must succeed, into the file `output`. Returns its text."""
        with open(self.dir / output, "w") as file:
            finish(self.start(output, *command, stdout=file))
        return (self.dir / output).read_text(errors="replace")

    def memprof(self, output, *arguments):
        return self.call(output, self.program, *arguments)

    def start_memprof(self, command, *flags):
        """Returns the process once it has attached, and the line in which it says so."""
        process = self.start(command, self.program, command, "-v", *flags)
        while True:
            has_ended = process.poll() is not None
            for line in process.log.read_text(errors="replace").splitlines(keepends=True):
                if line.startswith("Tracking") and line.endswith("\n"):
                    return process, line
            require(not has_ended, f"memprof {command} did not start: {last_words(process)}")
            time.sleep(0.05)

    def job(self, function, capture=None, env=None, name="job"):
        """Starts a function of jobs.py, under `memprof run` if there is a `capture`."""
        run = [self.program, "run", "-v", "--full", "--capture", capture, "-o", "trace.memprof"]
        seconds = signal.getitimer(signal.ITIMER_REAL)[0]
        job = [sys.executable, self.jobs, function, os.getpid(), self.scratch, seconds]
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        return Job(self.start(name, *([*run, "--"] if capture else []), *job, env=env, **pipes))

    def stop_all(self):
        """Asks first, so that memprof can close its recording."""
        for number, seconds in [(signal.SIGTERM, 6), (signal.SIGKILL, 2)]:
            running, end = [it for it in self.started if it.poll() is None], time.time() + seconds
            for process in running:
                os.killpg(process.pid, number)
            for process in running:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(end - time.time(), 0))
        self.started.clear()


class Job:
    """Each of a job's reports goes to NAME.jsonl, and the job then waits for a line."""

    def __init__(self, process):
        self.process, self.is_waiting = process, False

    def next(self):
        if self.is_waiting:
            print(file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith("RESULT "):
                self._keep(".jsonl", line[7:])
                result, self.is_waiting = json.loads(line[7:]), True
                if "not_run" in result:
                    raise NotRun(result["not_run"])
                return result
            self._keep(".txt", line)
        raise Failed(f"the job ended with {self.process.wait()}: {last_words(self.process)}")

    def finish(self):
        """Lets the job end. memprof's report follows its output in NAME.txt."""
        self.process.stdin.close()
        self._keep(".txt", self.process.stdout.read())
        finish(self.process)

    def _keep(self, suffix, text):
        with open(self.process.log.with_suffix(suffix), "a") as file:
            file.write(text)


def finish(process):
    code = process.wait()
    require(code == 0, f"{process.log.stem} ended with {code}: {last_words(process)}")


def last_words(process):
    lines = process.log.read_text(errors="replace").strip().splitlines()[1:]
    errors = [it for it in lines if "error" in it.lower()]
    return (errors or lines or ["it printed nothing"])[-1].strip()[:300]
