"""A job's terminal, stdin and ports, under each real engine and none, and its idle timeout."""

import base64
import contextlib
import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from dispatcher.agent import protocol
from dispatcher.agent.base import processes
from tests.support import counterpart
from tests.support.engines import IMAGE
from tests.support.system import free_port, need, until

EVERY_ENGINE = pytest.mark.parametrize(
    "under", [None, "docker", "podman", "apptainer"], indirect=True
)
QUICK_CLOCK = {
    "supervisor.idle._CONTACT_TIMEOUT": 600,  # These agents get no pings.
    "supervisor.idle._LONGEST_TICK": 0.3,
    "supervisor.step_monitor._CHECK_INTERVAL": 0.05,
}


class Visit:
    """A second agent, which serves one `attach` or `forward`."""

    def __init__(self, runs, op, launcher=(), **fields):
        command = [*launcher, *runs.agent.process.args]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.output = b""
        who = {"protocol": protocol.VERSION, "store": "store", "epoch": 1}
        self.send(op, **who, attempt=runs.attempt, **fields)

    def send(self, op, **fields):
        if "data" in fields:
            fields["data"] = base64.b64encode(fields["data"]).decode()
        self.process.stdin.write(protocol.encode(op, **fields))
        self.process.stdin.flush()

    def receive(self):
        message = json.loads(self.process.stdout.readline())
        assert message["op"] != "refused", (message, self.output)
        self.output += base64.b64decode(message.get("data", ""))
        return message

    def next(self, op):
        while (message := self.receive())["op"] != op:
            pass
        return message

    def answers(self, keys, text):
        self.output = b""
        self.send("input", data=keys, offset=0)
        while text not in self.output:
            self.receive()

    def feed(self, data, start, end):
        """Sends that part of the data as stdin, and waits until the job has been given it."""
        for at in range(start, end, 2**15):
            self.send("input", offset=at, data=data[at : min(end, at + 2**15)])
        while self.next("received")["size"] < end:
            pass

    def close(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture
def visit():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **fields: stack.enter_context(
            contextlib.closing(Visit(*args, **fields))
        )


def started(runs, script, **spec):
    runs.start(script, spec=spec)
    runs.agent.until(lambda: runs.agent.heard[-1]["op"] == "started")


@EVERY_ENGINE
def test_a_terminal_outlasts_its_client(runs, visit):
    started(runs, "exec sh -i", terminal={"name": "vt220", "rows": 30, "columns": 100})
    first = visit(runs, "attach", offsets={"stdout": 0})
    sized = b"until stty size | grep %d; do sleep 0.02; done\r"
    first.answers(b"kept=$((6 * 7)); " + sized % 30, b"30 100")
    first.close()

    second = visit(runs, "attach", offsets={"stdout": -1000})
    second.answers(b"", b"30 100")
    second.send("resize", rows=40, columns=120)
    second.answers(sized % 40, b"40 120")
    second.answers(b'sh -c "echo $kept; exec sleep 600"\r', b"42\r\n")
    second.answers(b"\x03", b"^C")
    second.answers(b"exit $kept\r", b"")
    assert (result := runs.agent.result())["exit_code"] == 42, result["message"]


@EVERY_ENGINE
def test_stdin_is_exact_across_a_lost_connection_and_ends_only_when_whole(runs, visit):
    data = b"\x10\x11\x1e\x1d\x1e\x1f\x04" + os.urandom(2**20)
    started(runs, "md5sum", stdin=True)
    first = visit(runs, "attach", offsets={})
    first.feed(data, 0, 500_000)
    first.close()

    early = visit(runs, "attach", offsets={})
    assert early.next("received") == {"op": "received", "size": 500_000, "ended": False}
    early.send("eof", offset=len(data))
    assert b"refused" in early.process.stdout.read()

    second = visit(runs, "attach", offsets={})
    second.feed(data, 400_000, len(data))
    second.send("eof", offset=len(data))
    assert runs.agent.result()["stdout"] == f"{hashlib.md5(data).hexdigest()}  -\n"


@EVERY_ENGINE
def test_a_job_may_leave_its_stdin_unread(runs, visit):
    started(runs, "head -n 1", stdin=True)
    sender = visit(runs, "attach", offsets={})
    with contextlib.suppress(BrokenPipeError):
        for at in range(0, 2**24, 2**15):
            sender.send("input", offset=at, data=b"y\n" * 2**14)
    result = runs.agent.result()
    assert (result["outcome"], result["stdout"], result["stderr"]) == ("succeeded", "y\n", "")


def engine_clients(runs):
    """The engine's commands that are attached to the attempt's container, by subcommand."""
    found = {}
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            program, *words = file.read_text().rstrip("\0").split("\0")
            if program == runs.engine.name and runs.attempt in words[-1]:
                found |= dict.fromkeys({"start", "attach"} & set(words), int(file.parent.name))
    return found


@pytest.mark.parametrize("under", ["docker", "podman"], indirect=True)
def test_output_is_whole_if_the_engine_is_behind_when_a_job_exits_with_stdin_unread(runs, tmp_path):
    """More than the pipe to the job holds, and little enough that the client has sent it all."""
    unread = counterpart.inline("in", "y\n" * 80_000)
    (gate := tmp_path / "gate").mkdir()
    volumes = [{"source": str(gate), "target": "gate", "read_only": False}]
    script = "read y; sleep 0.5; echo $y; until [ -e gate/open ]; do sleep 0.05; done; seq 3"
    runs.start(script, {"stdin": "in"}, inputs=[unread], volumes=volumes)
    runs.agent.line()
    client = engine_clients(runs)["start"]
    os.kill(client, signal.SIGSTOP)
    try:
        (gate / "open").touch()
        until(lambda: runs.attempt not in runs.engine("ps", "--format={{.Names}}"))
    finally:
        os.kill(client, signal.SIGCONT)
    result = runs.agent.result()
    assert (result["outcome"], result["stdout"]) == ("succeeded", "y\n1\n2\n3\n")
    assert result["stderr"] == ""


@pytest.mark.parametrize(
    ("under", "client"),
    [("docker", "start"), ("podman", "start"), ("podman", "attach")],
    indirect=["under"],
)
def test_a_job_whose_stdin_the_engine_cut_short_publishes_nothing(runs, visit, daemon, client):
    """The supervisor learns of it only after the job has exited with 0."""
    runs.start("read x; echo $x; cat >out", spec={"stdin": True}, outputs=["out"])
    runs.agent.next("started")
    visit(runs, "attach", offsets={}).feed(b"x\nhalf", 0, 6)
    runs.agent.line()
    clients = engine_clients(runs)
    supervisor = int(processes.stat(clients["start"])[1])
    os.kill(supervisor, signal.SIGSTOP)
    try:
        os.kill(clients[client], signal.SIGKILL)
        until(lambda: runs.attempt not in runs.engine("ps", "--format={{.Names}}"))
    finally:
        os.kill(supervisor, signal.SIGCONT)
    assert (runs.agent.result()["outcome"], daemon.uploaded()) == ("lost", {})


@pytest.mark.parametrize("under", ["podman"], indirect=True)
@pytest.mark.parametrize("code", [125, 0])
def test_a_job_does_not_wait_for_a_stdin_that_podman_could_not_attach(new_runs, tmp_path, code):
    """Podman exits with 0 if it gets TERM as it starts."""
    (wrapper := tmp_path / "podman").write_text(
        f'#!/bin/sh\n[ "$1" = attach ] && exit {code}\nexec {need("podman")} "$@"'
    )
    wrapper.chmod(0o755)
    runs = new_runs(launcher=["env", f"PATH={tmp_path}:{os.environ['PATH']}"])
    result = runs("cat", spec={"stdin": True})
    assert (result["outcome"], "passing the job its stdin" in result["message"]) == ("lost", True)


@EVERY_ENGINE
def test_forward_reaches_the_jobs_loopback_and_none_of_the_workers_ports(runs, visit):
    port = free_port()
    serve = f"echo page >index.html; exec busybox httpd -f -p 127.0.0.1:{port}"
    runs.start(f"cd $(mktemp -d); {serve}")
    runs.agent.until(lambda: runs.agent.heard[-1]["op"] == "started")
    # Under Docker an agent is seldom root, and then cannot join a container's network.
    in_docker = runs.engine and runs.engine.name == "docker"
    launchers = [(), [need("setpriv"), "--bounding-set=-all"]] if in_docker else [()]
    for launcher in launchers:
        forward = visit(runs, "forward", launcher, port=port)
        forward.next("ready")
        for channel in range(3):
            forward.send("open", channel=channel)
        for channel in 2, 0, 1:
            forward.send("data", channel=channel, data=b"GET / HTTP/1.0\r\n\r\n")
            assert forward.next("eof")["channel"] == channel
        assert forward.output.count(b"\r\n\r\npage\n") == 3

    with socket.create_server(("127.0.0.1", 0)) as others:
        why = visit(runs, "forward", port=others.getsockname()[1]).receive()
    shares_network = not runs.engine or runs.engine.name == "apptainer"
    assert why["op"] == "waiting"
    assert ("belongs to another program" if shares_network else "nothing listens") in why["message"]

    runs.agent.send("stop", attempt=runs.attempt)
    assert runs.agent.result()["outcome"] == "cancelled"
    assert b"the job's program has ended" in forward.process.stdout.read()
    if runs.engine:
        until(lambda: not runs.engine.containers())


def test_forward_enters_a_rootless_containers_network(rootless, visit):
    script = "cd /tmp; echo page >index.html; exec httpd -f -p 127.0.0.1:8080"
    rootless.start(script, {"image": IMAGE}, {"engine": "podman"})
    rootless.agent.next("started")
    forward = visit(rootless, "forward", port=8080)
    forward.next("ready")
    forward.send("open", channel=0)
    forward.send("data", channel=0, data=b"GET / HTTP/1.0\r\n\r\n")
    forward.next("eof")
    assert forward.output.endswith(b"page\n")
    rootless.agent.send("stop", attempt=rootless.attempt)
    assert rootless.agent.result()["outcome"] == "cancelled"


def test_a_rootless_container_gets_its_stdin(rootless):
    data = counterpart.inline("in", "y\n" * 80_000)
    step = {"image": IMAGE, "stdin": "in"}
    assert rootless("wc -l", step, {"engine": "podman"}, inputs=[data])["stdout"] == "80000\n"


def test_the_last_reply_of_a_job_that_exits_arrives_whole(new_runs, visit):
    runs = new_runs(tuned={"shell.forward._DRAIN_TIMEOUT": 600})
    port = free_port()
    accept = f"c = (s := create_server(('127.0.0.1', {port}))).accept()[0]"
    reply = f"{accept}; c.recv(1); c.sendall(bytes(2**20 + 2**16))"
    started(runs, f'exec {sys.executable} -Sc "from socket import *; {reply}"')
    forward = visit(runs, "forward", port=port)
    forward.next("ready")
    forward.send("open", channel=0)
    forward.send("data", channel=0, data=b"?")
    while len(forward.output) < protocol.FORWARD_WINDOW:
        forward.receive()
    assert runs.agent.result()["outcome"] == "succeeded"
    forward.send("ack", channel=0, size=len(forward.output))
    forward.next("eof")
    assert len(forward.output) == 2**20 + 2**16


def test_a_port_that_the_job_has_given_up_is_not_followed_to_its_next_owner(runs, visit):
    port = free_port()
    started(runs, f"busybox httpd -f -p 127.0.0.1:{port} & echo $!; sleep 600")
    forward = visit(runs, "forward", port=port)
    forward.next("ready")
    os.kill(int(runs.agent.line()), 9)

    def take_port():
        with contextlib.suppress(OSError):
            return socket.create_server(("127.0.0.1", port))

    with until(take_port) as others:
        forward.send("open", channel=0)
        assert "belongs to another program" in forward.next("close")["message"]
        others.setblocking(False)
        with pytest.raises(BlockingIOError):
            others.accept()


def test_a_job_whose_sender_is_gone_is_stopped_without_eof_or_outputs(new_runs):
    runs = new_runs(tuned=QUICK_CLOCK | {"supervisor.idle.STDIN_TIMEOUT": 0.3})
    result = runs("cat >out; echo ended", spec={"stdin": True}, outputs=["out"])
    assert (result["outcome"], result.get("uploaded")) == ("idle", None)
    assert "its stdin was unfinished" in result["message"]


def test_a_visit_withdraws_the_idle_warning(new_runs, visit):
    runs = new_runs(tuned=QUICK_CLOCK | {"supervisor.idle._WARNING_SHARE": 0.9995})
    started(runs, "sleep 600", idle_timeout=600)
    warning = runs.agent.next("idle")["message"]
    assert "idle_timeout of 10m" in warning
    for visitor in (
        lambda: visit(runs, "attach", offsets={"stdout": 0}),
        lambda: visit(runs, "forward", port=1),
        lambda: runs.exec("cat"),
    ):
        process = visitor().process
        assert runs.agent.next("idle")["message"] is None
        process.terminate()
        process.communicate()
        assert runs.agent.next("idle")["message"] == warning
    assert f"dispatcher: {warning}\n".encode() in runs.agent.logs["stderr"]


def test_the_idle_clock_stands_still_while_the_dispatcher_is_away(new_runs, connect, tmp_path):
    """The job attends itself until its agent has gone, however slow the test."""
    runs = new_runs(tuned=QUICK_CLOCK)
    attended = f"{runs.agent.attempts}/*/attended"
    wait = f"while kill -0 {runs.agent.process.pid}; do touch {attended}; sleep 0.02; done"
    started(runs, f"{wait}; sleep 2.5; touch {tmp_path}/alive; sleep 600", idle_timeout=2)
    runs.agent.process.kill()
    runs.agent.process.wait()
    until((tmp_path / "alive").exists)

    agent = connect(epoch=2)
    agent.send("follow", attempt=runs.attempt, offsets={})
    assert agent.result()["outcome"] == "idle"
