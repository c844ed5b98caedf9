"""The notice command runs only against a server on loopback."""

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
        self.send_response(200 if asked and self.headers["Metadata"] == "true" else 400)
        self.end_headers()
        self.wfile.write(
            json.dumps({"DocumentIncarnation": 1, "Events": self.server.events}).encode()
        )

    def log_message(self, *_):
        pass


@pytest.fixture
def metadata():
    with HTTPServer(("127.0.0.1", 0), ScheduledEvents) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_the_notice_command_succeeds_only_on_a_preemption(azure, metadata):
    need("curl")
    endpoint = f"http://127.0.0.1:{metadata.server_port}"
    driver = driver_of(azure, spot_price=0.02, metadata_endpoint=endpoint)
    facts = launch_of(driver, spot=True).offer.boot
    assert facts.metadata_addresses == ("127.0.0.1",)
    for kinds in ([], ["Freeze"], ["Reboot", "Preempt"]):
        metadata.events = [{"EventType": kind, "Description": "not a Preempt"} for kind in kinds]
        done = subprocess.run(["sh", "-c", facts.notice_command], timeout=30, check=False)
        assert (done.returncode == 0) == ("Preempt" in kinds)
