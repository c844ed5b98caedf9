"""The shipped alert rules and dashboard, and a real Prometheus to try them on."""

import contextlib
import json
import shutil
import subprocess
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import urlopen

import yaml

from tests.support.system import ROOT, free_port, need, until

PROMETHEUS = ROOT / "deploy/prometheus"


def alert_rules():
    groups = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def dashboard_queries(job):
    """Each with its legend, and with the variables filled in as Grafana would."""
    text = (ROOT / "deploy/grafana/dashboard.json").read_text()
    for name, value in {"$job": job, "$__rate_interval": "1m", "$__range": "1h"}.items():
        text = text.replace(name, value)
    targets = [
        target for panel in json.loads(text)["panels"] for target in panel.get("targets", ())
    ]
    return [(target["expr"], target["legendFormat"]) for target in targets]


class Prometheus:
    def __init__(self, directory, config):
        (directory / "prometheus.yml").write_text(json.dumps(config))
        shutil.copy(PROMETHEUS / "alerts.yml", directory)
        self._address = f"127.0.0.1:{free_port()}"
        options = "--config.file=prometheus.yml", f"--web.listen-address={self._address}"
        command = [need("prometheus"), *options, "--storage.tsdb.path=data"]
        self._process = subprocess.Popen(command, cwd=directory)

    def wait_until_ready(self):
        def ready():
            assert self._process.poll() is None
            with contextlib.suppress(OSError), urlopen(f"http://{self._address}/-/ready"):
                return True

        until(ready)

    def close(self):
        self._process.kill()
        self._process.wait()

    def api(self, path, **parameters):
        try:
            with urlopen(f"http://{self._address}/api/v1/{path}?{urlencode(parameters)}") as reply:
                return json.load(reply)["data"]
        except HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read().decode()}") from None

    def labels(self, query):
        return [each["metric"] for each in self.api("query", query=query)["result"]]

    def values(self, query):
        return [float(each["value"][1]) for each in self.api("query", query=query)["result"]]
