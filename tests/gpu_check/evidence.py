"""What the scenarios leave behind. Checks read only these files, so they can be run again later."""

import json
import os


class NotRun(Exception):
    """The machine lacks what a check needs."""


class Failed(Exception):
    pass


def require(condition, detail):
    if not condition:
        raise Failed(detail)


class Evidence:
    def __init__(self, harness, scenarios):
        """Without `scenarios`, there is only what is in the directory already."""
        self.harness, self.scenarios, self.runs = harness, scenarios, {}

    @property
    def machine(self):
        return json.loads((self.harness.evidence / "machine/facts.json").read_text())

    @property
    def has_ebpf(self):
        return self.machine["no_ebpf"] is None

    def need_ebpf(self):
        if not self.has_ebpf:
            raise NotRun(f"it needs eBPF: {self.machine['no_ebpf']}")

    def __getitem__(self, name):
        """A scenario's files. It runs at most once, and all that need it share its outcome."""
        if reason := self.machine["no_gpu"]:
            raise NotRun(reason)
        directory = self.harness.evidence / name
        if not directory.exists():
            if self.scenarios is None:
                raise NotRun(f"the archive has no {name}/")
            self._gather(name, directory)
        for file, outcome in [("not-run.txt", NotRun), ("failed.txt", Failed)]:
            if (directory / file).exists():
                raise outcome((directory / file).read_text())
        return self.runs.setdefault(name, Run(self.harness, directory))

    def _gather(self, name, directory):
        self.harness.enter(name)
        try:
            self.scenarios[name](self.harness, self)
        except NotRun as reason:
            (directory / "not-run.txt").write_text(str(reason))
        except Exception as error:
            text = error if isinstance(error, Failed) else repr(error)
            (directory / "failed.txt").write_text(f"{name}/: {text}")
        except BaseException:
            (directory / "not-run.txt").write_text("it was interrupted")
            raise
        finally:
            self.harness.stop_all()


class Run:
    def __init__(self, harness, directory):
        self.harness, self.dir, self._summary = harness, directory, None

    def load(self, name):
        return json.loads((self.dir / name).read_text())

    @property
    def results(self):
        """What the job reported, in order."""
        return [json.loads(line) for line in (self.dir / "job.jsonl").read_text().splitlines()]

    @property
    def result(self):
        return self.results[-1]

    def ask(self, command, *flags):
        """Runs one of memprof's commands on the recording, and keeps the answer."""
        self.harness.enter(self.dir.name)
        arguments = [command, "trace.memprof", *flags, "--format", "json"]
        return json.loads(self.harness.memprof(f"{command}.json", *arguments))

    @property
    def summary(self):
        self._summary = self._summary or self.ask("analyze", "--blocks")
        require(
            self._summary["lost_events"] == 0, f"{self._summary['lost_events']} events are lost"
        )
        return self._summary

    def process(self, summary=None, pid=None):
        """The default is the job's main process, in the recording."""
        pid = pid or self.result["pid"]
        found = [it for it in (summary or self.summary)["processes"] if it["pid"] == pid]
        require(found, f"memprof does not list process {pid}")
        return Process(found[-1])

    def findings(self, kind):
        return [it for it in self.summary["findings"] if it["kind"] == kind]


class Process(dict):
    @property
    def gpus(self):
        return [it for it in self["devices"] if it["device"] != "cpu"]

    @property
    def gpu(self):
        require(len(self.gpus) == 1, f"memprof sees the job on {len(self.gpus)} GPUs, not 1")
        return self.gpus[0]

    @property
    def calls(self):
        return {it["function"]: it["count"] for it in self["calls"]}

    def sites_at(self, line, device):
        """`device` is "gpu" or "cpu"."""
        sites = [it for it in self["sites"] if it["device"].startswith(device)]
        return [it for it in sites if line_in_job(it) == line]


def line_in_job(item):
    """The line of jobs.py to which a site or a finding is charged, if any."""
    frame = item["user_frame"] or {}
    return frame.get("line") if os.path.basename(frame.get("file") or "") == "jobs.py" else None
