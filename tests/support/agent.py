"""A running `memprof agent`, and a client for its HTTP routes."""

import json
import re
import urllib.request

from . import MEMPROF

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url):
    with _direct.open(url, timeout=20) as response:
        return response.read().decode()


class Agent:
    def __init__(self, lab, *flags, prefix=(), directory=None):
        self.dir = directory or lab.dir / "agent"
        location = ["--listen", "127.0.0.1:0", "--dir", self.dir]
        self.process = lab.start(*prefix, MEMPROF, "agent", *location, *flags)
        self.startup_line = self.process.read_until("Tracking", self.process.stderr)
        self.address = re.search(r"127\.0\.0\.1:\d+", self.startup_line)[0]

    def get(self, route):
        return fetch(f"http://{self.address}{route}")

    def health(self):
        return json.loads(self.get("/healthz"))["status"]

    def findings(self, pid):
        return [it for it in json.loads(self.get("/findings"))["findings"] if it["pid"] == pid]

    def series(self, name, **selector):
        """Returns the labels and value of the first series that has the labels in `selector`."""
        for found in re.finditer(rf"^memprof_{name}(\{{.*\}})? (\S+)$", self.get("/metrics"), re.M):
            labels = dict(re.findall(r'(\w+)="([^"]*)"', found[1] or ""))
            if all(labels.get(key) == str(value) for key, value in selector.items()):
                return labels, float(found[2])
        return None, None

    def value(self, name, **selector):
        return self.series(name, **selector)[1]

    def recordings(self):
        return sorted(self.dir.glob("agent-*.memprof"), key=lambda it: it.stat().st_mtime_ns)
