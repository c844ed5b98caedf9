"""The real daemon and the real commands, as processes."""

import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dispatcher.client import Client
from tests.support import forked
from tests.support.postgresql import database_for
from tests.support.system import until

DISPATCHER = [sys.executable, "-m", "dispatcher"]
THIS_MACHINE = {"pools": {"here": {"driver": "local", "allow_processes": True}}}


def local_pool(types, **settings):
    return {"driver": "local", "allow_processes": True, "instance_types": types, **settings}


def token_of(user):
    return f"the-token-of-{user}-0123456789"


def users(directory, **sections):
    """The config's `users`, with their token files."""
    for name in sections:
        (directory / f"{name}.token").write_text(token_of(name))
    return {n: {"token_file": str(directory / f"{n}.token"), **s} for n, s in sections.items()}


def cli(*arguments, **options):
    words = list(map(str, arguments))
    if "LD_LIBRARY_PATH" in options.get("env", os.environ):  # Only a new program reads it.
        command = [*DISPATCHER, *words]
        done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    else:
        done = forked.run(words, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Daemon:
    ca_file = None

    def __init__(self, directory, config, database=None):
        self.database = database
        self.config_file = directory / "config.yaml"
        self.state_dir = directory / "state"
        self.log_file = directory / "daemon.log"
        self.process = None
        self.configure(config)

    def configure(self, config):
        places = {"listen": "127.0.0.1:0", "state_dir": str(self.state_dir)}
        self.config_file.write_text(json.dumps({**places, "database": self.database, **config}))

    def start(self, **options):
        url_file = self.state_dir / "url"
        url_file.unlink(missing_ok=True)
        arguments = ["serve", "--config", str(self.config_file)]
        with self.log_file.open("ab") as log:
            if options:
                self.process = subprocess.Popen([*DISPATCHER, *arguments], stderr=log, **options)
            else:
                self.process = forked.Forked(arguments, self.log_file)
        until(lambda: url_file.exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log_file.read_text()
        self.url = url_file.read_text().strip()
        self.token = (self.state_dir / "token").read_text().strip()
        self.client = self.client_for(self.token)
        return self

    def client_for(self, token):
        return Client(self.url, token, outage=60, ca_file=self.ca_file)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(60)

    def reload(self):
        """Returns the log entry that says how it went."""

        def verdicts():
            return [entry for entry in self.log() if entry["event"].startswith("config re")]

        before = len(verdicts())
        self.process.send_signal(signal.SIGHUP)
        return until(lambda: verdicts()[before:])[0]

    def log(self, event=None):
        entries = [json.loads(line) for line in self.log_file.read_text().split("\n")[:-1]]
        return [entry for entry in entries if event in (None, entry["event"])]

    def cli(self, *arguments, **options):
        return cli(*arguments, env=self.environment(), **options)

    def environment(self):
        return {**os.environ, "DISPATCHER_URL": self.url, "DISPATCHER_TOKEN": self.token}

    def http(self, method, path, body=None, **headers):
        if body is not None and not isinstance(body, bytes):
            body, headers = json.dumps(body), {"Content_Type": "application/json", **headers}
        headers = {"Authorization": f"Bearer {self.token}", **headers}
        sent = {name.replace("_", "-"): value for name, value in headers.items() if value}
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120)
        try:
            connection.request(method, path, body, sent)
            response = connection.getresponse()
            return Reply(response.status, dict(response.headers), response.read())
        finally:
            connection.close()

    def metric(self, name, prefix="dispatcher", **labels):
        """The sum of the samples that have these labels, or None if there are none."""
        families = text_string_to_metric_families(self.http("GET", "/metrics").body.decode())
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"{prefix}_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def submit(self, script=None, **job):
        if script:
            job["command"] = ["sh", "-c", script]
        return self.client.submit(job).ids[0]

    def ended(self, id):
        job = self.client.job(id, wait=120)
        assert job["ended_at"], job
        return job

    def run(self, script=None, **job):
        """The ended job, with its output under `stdout` and `stderr`."""
        id = self.submit(script, **job)
        job = self.ended(id)
        return {
            **job,
            **{name: self.client.logs(id, name).decode() for name in ("stdout", "stderr")},
        }

    def printed(self, id, text):
        """Waits until the job's stdout holds the text, and returns it all."""
        until(lambda: text.encode() in self.client.logs(id))
        return self.client.logs(id).decode()

    def clean_up(self):
        if self.process and self.process.poll() is None:
            self.stop(signal.SIGKILL)
        # Supervisors kill their jobs when their directories go.
        shutil.rmtree(self.state_dir / "pools", ignore_errors=True)
        log = self.log_file.read_text() if self.log_file.exists() else ""
        print(log[-20_000:])
        assert "Traceback" not in log


@pytest.fixture
def serve(tmp_path, database):
    """With PostgreSQL, all of a test's daemons share one store."""
    daemons = []

    def start(config=THIS_MACHINE, **options):
        directory = tmp_path / f"daemon-{len(daemons)}"
        directory.mkdir()
        daemons.append(Daemon(directory, config, database))
        return daemons[-1].start(**options)

    yield start
    for daemon in daemons:
        daemon.clean_up()


@pytest.fixture(scope="module")
def daemon(request, tmp_path_factory):
    """Shared by a module's tests: one worker with four CPUs. Tests must not stop it."""
    pool = local_pool({"four": {"cpus": 4, "memory": "8GiB", "price": 3.6}}, max_workers=1)
    directory = tmp_path_factory.mktemp("daemon")
    shared = Daemon(directory, {"pools": {"here": pool}}, database_for(request)).start()
    yield shared
    shared.clean_up()
