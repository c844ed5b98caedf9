"""`exec` and `workers ssh`, from the command line through a real daemon."""

import contextlib
import json
import os
import select
import signal
import subprocess
import termios
from pathlib import Path

import aiohttp
import pytest

from dispatcher.client import Client
from tests.support.daemon import DISPATCHER, Daemon, local_pool
from tests.support.postgresql import only_postgresql
from tests.support.system import alive, barrier, until

ADA = "ada" * 8
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def start(daemon, *arguments, launcher=(), **streams):
    command = [*launcher, *DISPATCHER, *arguments]
    return subprocess.Popen(
        command, env={**daemon.environment(), "TERM": "vt220"}, **PIPES | streams
    )


def running_job(daemon, **job):
    id = daemon.submit("echo up; sleep 600", resources={"cpus": 0}, **job)
    daemon.printed(id, "up")
    return id


def carries_bytes_and_words(daemon, *arguments):
    data, words = os.urandom(3 * 2**20), ["--help", "a  b", "$(id)", "--"]
    script = 'cat; printf "[%s]" "$@" >&2; exit 3'
    client = start(daemon, *arguments, "--", "sh", "-c", script, "sh", *words)
    stdout, stderr = client.communicate(data)
    assert (client.returncode, stderr) == (3, b"[--help][a  b][$(id)][--]")
    assert stdout == data


@contextlib.contextmanager
def in_terminal(daemon, *arguments):
    """Gives a function that types a line and awaits some text, the terminal, and the client."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (30, 100))
    before, streams = termios.tcgetattr(ours), dict.fromkeys(PIPES, theirs)
    client = start(daemon, *arguments, launcher=["setsid", "--ctty"], **streams)

    def answers(line, text):
        os.write(ours, f"{line}\r".encode())
        seen = b""
        while text.encode() not in seen:
            assert select.select([ours], [], [], 30)[0], seen
            seen += os.read(ours, 4096)

    try:
        until(lambda: termios.tcgetattr(ours) != before)
        yield answers, ours, client
        assert termios.tcgetattr(ours) == before
    finally:
        client.kill()
        client.wait()
        os.close(ours)
        os.close(theirs)


def is_a_shell_in_a_terminal(daemon, *arguments):
    with in_terminal(daemon, *arguments) as (answers, terminal, client):
        answers("echo $TERM $(stty size)", "vt220 30 100")
        termios.tcsetwinsize(terminal, (40, 120))
        answers("until stty size | grep 40; do sleep 0.02; done", "40 120")
        answers("sh -c 'echo $((6 * 7)); exec sleep 600'", "42\r\n")
        answers("\x03", "^C")
        answers("exit 4", "")
        assert client.wait(30) == 4


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    (token := (directory := tmp_path_factory.mktemp("daemon")) / "ada").write_text(ADA)
    pool = local_pool({"four": {"cpus": 4, "memory": "8GiB", "price": 1}}, allow_processes=["ada"])
    config = {"pools": {"here": pool}, "users": {"ada": {"token_file": str(token)}}}
    shared = Daemon(directory, config | {"reuse": {"across_users": True}}).start()
    yield shared
    shared.clean_up()


def test_exec_carries_bytes_words_and_the_exit_code(daemon):
    carries_bytes_and_words(daemon, "exec", running_job(daemon))


def test_an_argument_that_is_not_utf8_is_named(daemon):
    done = daemon.cli("exec", running_job(daemon), "--", "ls", os.fsdecode(b"caf\xe9"))
    assert done.returncode == 125
    assert r"the argument caf\xe9 is not UTF-8" in done.stderr


async def test_a_user_enters_their_own_running_job_and_that_is_logged(daemon):
    ada, job = Client(daemon.url, ADA), {"command": ["sh", "-c", "echo up; sleep 600"]}
    own, held = ada.submit([job, job | {"priority": 0}]).ids
    daemon.printed(own, "up")
    worker = daemon.client.job(own)["attempts"][0]["worker"]

    async def talk(client, *path, **opening):
        socket = client.socket(*path)
        async with (
            aiohttp.ClientSession(headers=socket.headers) as session,
            session.ws_connect(socket.url) as line,
        ):
            await line.send_json(opening)
            *output, last = [message.data async for message in line]
        return b"".join(output), *json.loads(last).values()

    command = ["printenv", "DISPATCHER_JOB_ID"]
    assert await talk(ada, "jobs", own, "exec", command=command) == (
        b"\1%s\n" % own.encode(),
        0,
        None,
    )
    assert "must be a list" in (await talk(ada, "jobs", own, "exec", command="ls -l"))[2]
    assert await talk(daemon.client, "workers", worker, "ssh", command=["false"]) == (b"", 1, None)
    logged = [(each["user"], each["command"]) for each in daemon.log("shell opened")]
    assert logged[-2:] == [("ada", command), ("admin", ["false"])]

    done = daemon.cli("exec", held, "true")
    assert (done.returncode, done.stdout) == (125, "")
    assert f"job {held} is not running" in done.stderr


def test_a_user_cannot_reach_into_a_result_that_others_may_reuse(daemon):
    job = {"command": ["sh", "-c", "echo up; sleep 600"], "reuse": True}
    daemon.printed(id := Client(daemon.url, ADA).submit(job).ids[0], "up")
    reply = daemon.http("GET", f"/api/v1/jobs/{id}/exec", Authorization=f"Bearer {ADA}")
    assert (reply.status, "only an admin" in reply.json["detail"]) == (403, True)


def is_not_buffered_without_end_and_goes_with_its_client(daemon, tmp_path):
    script = f"echo $$ >{tmp_path}/pid; exec yes"
    client = start(daemon, "exec", running_job(daemon), "sh", "-c", script)
    assert client.stdout.readline() == b"y\n"
    pid = int((tmp_path / "pid").read_text())

    os.set_blocking(stdin := client.stdin.fileno(), False)
    taken = 0
    while select.select([], [stdin], [], 0.3)[1]:
        taken += os.write(stdin, bytes(2**16))
        assert taken < 2**27
    assert int(Path(f"/proc/{pid}/io").read_text().split()[3]) < 2**27

    client.kill()
    client.communicate()
    until(lambda: not alive(pid), timeout=30)


def test_neither_way_is_buffered_without_end_and_the_command_goes_with_its_client(daemon, tmp_path):
    is_not_buffered_without_end_and_goes_with_its_client(daemon, tmp_path)


@only_postgresql
def test_a_follower_relays_a_command_as_faithfully(serve, tmp_path):
    _leader, follower = serve(), serve()
    carries_bytes_and_words(follower, "exec", running_job(follower))
    is_not_buffered_without_end_and_goes_with_its_client(follower, tmp_path)


def test_a_lab_machine_is_entered_over_ssh_and_so_are_its_jobs(lab, serve):
    daemon = serve(lab.config(lab.add_host()))
    (machine,) = lab.machines
    machine.sh("cd /dev; mkdir pts; mount -t devpts -o ptmxmode=666 none pts; ln -s pts/ptmx .")
    machine.sh("mknod -m 666 /dev/tty c 5 0")
    job = running_job(daemon)
    worker = daemon.client.workers()[0]["id"]
    ways = ("exec", job), ("workers", "ssh", worker)
    abandoned = [start(daemon, *way, "sh", "-c", "id -un; exec sleep 601") for way in ways]

    carries_bytes_and_words(daemon, *ways[1])
    is_a_shell_in_a_terminal(daemon, *ways[1])

    for client in abandoned:
        assert client.stdout.readline() == b"lab\n"
        client.send_signal(signal.SIGINT)
        assert client.communicate() == (b"", b"")
    until(lambda: not machine.sh("pgrep -xf 'sleep 601' || true"), timeout=30)


def test_a_held_worker_whose_boot_script_failed_can_be_looked_at(cloud, serve):
    small = {"m5.large": {"cpus": 2, "memory": "8GiB", "price": 0.096}}
    script = f"{barrier('/tmp/go')}; echo clue >/tmp/evidence; false"
    daemon = serve(cloud.config(small, boot_script=script, min_workers=1))
    worker = until(lambda: [w for w in daemon.client.workers() if w["address"]])[0]["id"]
    daemon.client.command_worker(worker, "hold")
    (machine,) = until(lambda: list(cloud.machines.values()))
    machine.sh("touch /tmp/go")
    until(lambda: "user data has ended" in machine.console.read_text())

    done = daemon.cli("workers", "ssh", worker, "cat", "/tmp/evidence")
    assert (done.returncode, done.stdout) == (0, "clue\n")
