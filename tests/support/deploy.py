"""What `deploy/` gives the agent, and a Prometheus to scrape it."""

import json
import re
import socket
import urllib.parse
from pathlib import Path

import yaml

from . import TESTS
from .agent import fetch

DEPLOY = TESTS.parent / "deploy"


def daemon_pod():
    return yaml.safe_load((DEPLOY / "daemonset.yaml").read_text())["spec"]["template"]["spec"]


def with_least_privilege(without=()):
    """Returns a prefix that keeps only the capabilities of the systemd unit and the DaemonSet."""
    unit = re.findall(r"CAP_(\w+)", (DEPLOY / "memprof-agent.service").read_text())
    assert daemon_pod()["containers"][0]["securityContext"]["capabilities"]["add"] == unit
    allowed = "".join(f",+{name.lower()}" for name in unit if name not in without)
    return ["setpriv", "--no-new-privs", f"--bounding-set=-all{allowed}", "--inh-caps=-all"]


def share_gpus(lab):
    """Lets several users, and root without `DAC_OVERRIDE`, use the lab's simulated GPUs."""
    ledger = Path(lab.env["GPUSIM_LEDGER"])
    ledger.touch()
    ledger.chmod(0o666)


def start_prometheus(lab, agent, target_labels=None):
    target = {"targets": [agent.address], "labels": target_labels or {}}
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(DEPLOY / "alerts.yml")],
        "scrape_configs": [{"job_name": "x", "static_configs": [target]}],
    }
    lab.script(json.dumps(settings), "prometheus.yml")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    server = lab.start(
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        f"--web.listen-address={address}",
    )
    assert any("ready to receive web requests" in line for line in server.stderr)

    def query(expression):
        url = f"http://{address}/api/v1/query?" + urllib.parse.urlencode({"query": expression})
        return json.loads(fetch(url))["data"]["result"]

    return query
