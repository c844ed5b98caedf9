import base64
import json
import shutil
import subprocess
import sys

import pytest

from dispatcher.agent import guard, protocol
from dispatcher.fleet.bundle import agent_bundle


class Agent:
    """The shipped zipapp as a process, spoken to in its own protocol."""

    def __init__(self, directory, epoch, launcher, python):
        bundle = agent_bundle()
        self.program = directory / f"{epoch}-{bundle.name}"
        self.program.write_bytes(bundle.content)
        self.attempts = directory / "agent" / "store" / "attempts"
        self.images = {}
        """Other names for images."""
        command = [*launcher, python, "-I", "-S", self.program, directory / "agent"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.logs = {"stdout": b"", "stderr": b""}
        self.send("hello", protocol=protocol.VERSION, store="store", epoch=epoch)
        self.greeting = self.receive()

    def send(self, op, **fields):
        self.process.stdin.write(protocol.encode(op, **fields))
        self.process.stdin.flush()

    def receive(self):
        message = json.loads(self.process.stdout.readline())
        if message["op"] == "log":
            self.logs[message["stream"]] += base64.b64decode(message["data"])
        return message

    def start(self, *steps, attempt="a-1", **order):
        """A step is a shell script, or the fields that differ from a plain process's."""
        plain = {"image": None, "keep_entrypoint": False, "env": {}, "workdir": None}
        plain |= {"ignore_failure": False}
        steps = [{"argv": ["sh", "-c", step]} if isinstance(step, str) else step for step in steps]
        limits = {"cpus": 1, "memory": 2**29, "gpus": [], "max_runtime": None, "stop_grace": 60}
        whole = {"steps": [plain | step for step in steps], "mounts": [], "engine": None}
        whole |= {"container": "c-1", "log_size": 2**26}
        for step in whole["steps"]:
            step["image"] = self.images.get(step["image"], step["image"])
        self.send("start", attempt=attempt, order=whole | limits | order)

    def next(self, op):
        while (message := self.receive())["op"] != op:
            pass
        return message

    def line(self):
        """Waits for a first whole line on stdout."""
        while b"\n" not in self.logs["stdout"]:
            assert self.receive()["op"] != "ended", self.logs
        return self.logs["stdout"].decode().partition("\n")[0]

    def result(self):
        message = self.next("ended")
        logs, self.logs = self.logs, dict.fromkeys(self.logs, b"")
        return message | {name: data.decode(errors="replace") for name, data in logs.items()}

    def run(self, *steps, attempt="a-1", **order):
        self.start(*steps, attempt=attempt, **order)
        result = self.result()
        self.send("forget", attempt=attempt)
        return result


@pytest.fixture
def connect(tmp_path):
    agents = []

    def new_agent(epoch=1, launcher=(), python=sys.executable):
        agents.append(Agent(tmp_path, epoch, launcher, python))
        return agents[-1]

    yield new_agent
    for agent in agents:
        agent.process.kill()
        agent.process.communicate()
    shutil.rmtree(tmp_path / "agent", ignore_errors=True)


@pytest.fixture
def notice(tmp_path):
    """Touching it announces a preemption. It is linked to as the boot script would."""
    (tmp_path / guard.NOTICE_LINK).symlink_to(file := tmp_path / "notice")
    return file


@pytest.fixture
def agent(connect):
    return connect()
