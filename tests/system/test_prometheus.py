import contextlib
import json
import subprocess
from urllib.parse import urlencode, urlsplit
from urllib.request import urlopen

import pytest

from tests.support.daemon import local_pool
from tests.support.system import free_port, need, sh, until

NAMES = """containers waiting_containers attempts_total workers hourly_cost_dollars
cost_dollars_total boots_total gpu_verifications_total gpus driver_operations_total
queue_wait_seconds_count boot_seconds_count plan_seconds_count"""


@pytest.fixture
def busy_daemon(nvidia, serve):
    nvidia.install()
    gpu = {"cpus": 2, "memory": "4GiB", "price": 1.5, "gpu": {"count": 1}}
    daemon = serve({"pools": {"p": local_pool({"g": gpu}, max_workers=1)}})
    daemon.run("exit 1", resources={"gpu": 1})
    daemon.printed(daemon.submit("echo up; sleep 1000", resources={"gpu": 1}), "up")
    daemon.submit("true", resources={"gpu": 1})
    return daemon


def test_promtool_finds_nothing_wrong_with_the_metrics(busy_daemon):
    metrics = busy_daemon.http("GET", "/metrics").body.decode()
    assert sh(need("promtool"), "check", "metrics", input=metrics) == ""
    assert [name for name in NAMES.split() if not busy_daemon.metric(name)] == []


def test_prometheus_scrapes_the_daemon(busy_daemon, tmp_path):
    target = {
        "job_name": "dispatcher",
        "static_configs": [{"targets": [urlsplit(busy_daemon.url).netloc]}],
    }
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [target]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = [need("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def query(expression):
        with contextlib.suppress(OSError):
            url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
            with urlopen(url) as reply:
                return [float(each["value"][1]) for each in json.load(reply)["data"]["result"]]

    with subprocess.Popen(
        [*command, f"--web.listen-address={address}"], cwd=tmp_path
    ) as prometheus:
        try:
            until(lambda: query("up") == [1])
            assert query('dispatcher_containers{state="running"}') == [1]
            assert query('dispatcher_waiting_containers{reason="max_workers"}') == [1]
            assert query('dispatcher_attempts_total{outcome="failed"}') == [1]
            assert query('dispatcher_workers{pool="p",instance_type="g",state="ready"}') == [1]
            assert query('dispatcher_gpus{model="NVIDIA A10G",state="busy"}') == [1]
            assert query("dispatcher_hourly_cost_dollars") == [1.5]
        finally:
            prometheus.terminate()
