"""Azure's preemption notice commands, run only against a fake metadata service on loopback."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.azure_cloud import driver_of, launch_of
from tests.support.system import need


class ScheduledEvents(BaseHTTPRequestHandler):
    def do_GET(self):
        asked = self.path == "/metadata/scheduledevents?api-version=2020-07-01"
        document = json.dumps({"DocumentIncarnation": 1, "Events": self.server.events})
        status, body = self.server.fault or (200, document)
        self.send_response(status if asked and self.headers["Metadata"] == "true" else 400)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def metadata():
    with HTTPServer(("127.0.0.1", 0), ScheduledEvents) as server:
        server.events, server.fault = [], None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def facts(azure, metadata):
    need("curl")
    endpoint = f"http://127.0.0.1:{metadata.server_port}"
    driver = driver_of(azure, spot_price=0.02, metadata_endpoint=endpoint)
    return launch_of(driver, spot=True).offer.boot


def run(text):
    return subprocess.run(
        ["sh", "-c", text], timeout=30, check=False, capture_output=True, text=True
    )


def test_the_notice_command_succeeds_only_on_a_preemption(facts, metadata):
    assert (facts.metadata_addresses, facts.notice_seconds) == (("127.0.0.1",), 30)
    assert {port for _, port in facts.metadata_ports} == {80, 32526}
    for kinds in ([], ["Freeze"], ["Reboot", "Preempt"]):
        metadata.events = [{"EventType": kind, "Description": "not a Preempt"} for kind in kinds]
        assert (run(facts.notice_command).returncode == 0) == ("Preempt" in kinds)


def test_the_notice_check_passes_only_on_a_list_of_events_and_says_what_came(facts, metadata):
    for metadata.events in ([], [{"EventType": "Preempt"}]):
        assert run(facts.notice_check).returncode == 0
    for metadata.fault, said in [((410, "gone"), "410"), ((200, "<h1>Proxy</h1>"), "Proxy")]:
        done = run(facts.notice_check)
        assert done.returncode == 1 and said in done.stdout
