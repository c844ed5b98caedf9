"""Commands in a running attempt, under each real engine and none."""

import os
import subprocess
import uuid

import pytest

from tests.support.system import need, until

WAYS = [None, "docker", "podman", "apptainer"]
every_way = pytest.mark.parametrize("under", WAYS, indirect=True)
STATUS = "grep -E '^(Cap|NoNewPrivs)' /proc/self/status"
SURROUNDINGS = f'{STATUS}; echo "$PWD $HOME $PATH $PLAIN $TOKEN" | md5sum; cat made-by-the-job'


def stubborn():
    """A command that leaves its session and its variables behind, and how to tell that it runs."""
    word = f"{uuid.uuid4().int % 10**9}"
    script = f"trap '' TERM HUP; setsid sleep {word} & echo up; wait"

    def is_running():
        return not subprocess.call(["pgrep", "-xf", f"sleep {word}"], stdout=subprocess.DEVNULL)

    return ("env", "-i", "/bin/sh", "-c", script), is_running


@every_way
def test_a_command_shares_all_that_its_job_has_and_ends_with_it(runs, daemon):
    daemon.secret_values["token"] = b"s3cret-value"
    secrets = [{"name": "token", "env": "TOKEN", "path": None}]
    step = {"env": {"PLAIN": "a b"}, "workdir": "/new/place" if runs.engine else None}
    runs.start(f"echo here >made-by-the-job; {SURROUNDINGS}; sleep 600", step, secrets=secrets)
    runs.agent.until(lambda: runs.agent.logs["stdout"].endswith(b"here\n"))
    assert b"s3cret" not in (runs.agent.attempts / runs.attempt / "entry.json").read_bytes()

    command = runs.exec("sh", "-c", f"{SURROUNDINGS}; cat >&2; exit 7")
    command.type(everything := bytes(range(256)) + b"\x10\x11")
    command.send("eof")
    missing = runs.exec("--no-such-program")
    argv, is_running = stubborn()
    left = runs.exec(*argv)

    assert command.result() == {
        "op": "exited",
        "code": 7,
        "stdout": runs.agent.logs["stdout"],
        "stderr": everything,
    }
    result = missing.result()
    assert result["code"] == 127
    assert result["message"] == "'--no-such-program' could not be run: No such file or directory"
    until(is_running)
    runs.agent.send("stop", attempt=runs.attempt)
    assert "its program has ended" in left.result()["message"]
    assert not is_running()
    assert runs.agent.result()["outcome"] == "cancelled"
    assert runs.exec("true").result()["message"] == "its program has ended"


@every_way
def test_a_command_has_a_terminal_if_asked_and_is_killed_when_its_client_goes(runs):
    runs.start("echo up; sleep 600")
    runs.agent.line()
    # Under Docker, an agent is seldom root, and then cannot signal what is in a container.
    in_docker = runs.engine and runs.engine.name == "docker"
    launcher = [need("setpriv"), "--bounding-set=-sys_ptrace,-kill,-chown"] if in_docker else ()
    argv, is_running = stubborn()
    abandoned = runs.exec(*argv, launcher=launcher)
    sized = "until [ \"$(stty size)\" = '{}' ]; do sleep 0.02; done; echo {}"
    script = f"{sized.format('30 100', '$TERM')}; {sized.format('40 120', 'resized')}; read x"
    terminal = {"name": "vt220", "rows": 30, "columns": 100}
    shell = runs.exec("sh", "-c", f"{script}; exit $x", terminal=terminal)

    shell.printed(b"vt220\r\n")
    shell.send("resize", rows=40, columns=120)
    shell.printed(b"resized\r\n")
    shell.type(b"5\r")
    assert shell.result()["code"] == 5

    until(is_running)
    abandoned.process.communicate()
    until(lambda: not is_running(), timeout=10)
    runs.agent.send("stop", attempt=runs.attempt)
    assert runs.agent.result()["outcome"] == "cancelled"


def test_a_dispatcher_that_has_been_replaced_can_neither_open_a_command_nor_keep_one(runs, connect):
    runs.start("echo up; sleep 600")
    runs.agent.line()
    earlier = runs.exec("sh", "-c", "echo up; sleep 600")
    earlier.printed(b"up")

    connect(epoch=2)

    for command in earlier, runs.exec("true"):
        assert "a newer dispatcher has this worker" in command.result()["message"]


def test_a_command_on_its_jobs_gpu_is_no_stranger_there(nvidia, watchful):
    uuids = nvidia.install(2)
    (agent := watchful()).measure()
    agent.start("echo up; sleep 600", gpus=uuids[:1])
    agent.line()
    command = agent.exec("a-1", ["sh", "-c", "echo $$ $CUDA_VISIBLE_DEVICES; cat"])
    command.printed(b"\n")
    pid, visible = command.output["stdout"].decode().split()
    assert visible == uuids[0]

    nvidia.set(0, processes=f"{pid} 1")
    nvidia.set(1, processes=f"{os.getpid()} 1")
    assert not agent.gpus_once(lambda readings: readings[1]["busy"])[0]["busy"]
    command.process.communicate()
