"""Commands in a running attempt, under each real engine and none."""

import json
import os
import signal
import subprocess
import tempfile
import uuid
from hashlib import md5
from pathlib import Path

import pytest

from dispatcher.agent.base import processes
from tests.support.engines import IMAGE
from tests.support.system import need, sh, until

STATUS = "grep -E '^(Cap|NoNewPrivs)' /proc/self/status"
PRINT_CONTEXT = f'{STATUS}; echo "$PWD $HOME $PATH $PLAIN $TOKEN" | md5sum; cat made-by-the-job'
TERMINAL = {"name": "vt220", "rows": 30, "columns": 100}


def is_running(pattern):
    return not subprocess.call(["pgrep", "-f", pattern], stdout=subprocess.DEVNULL)


class StubbornCommand:
    """A command that ignores TERM, and leaves its variables and its session behind."""

    def __init__(self, runs, launcher=()):
        self._child = f"sleep {uuid.uuid4().int % 10**9}"
        script = f"trap '' TERM HUP; setsid {self._child} & wait"
        self.command = runs.exec("env", "-i", "/bin/sh", "-c", script, launcher=launcher)

    def is_running(self):
        return is_running(f"^{self._child}$")


def assert_terminal_follows_window_size(runs):
    sized = "until [ \"$(stty size)\" = '{}' ]; do sleep 0.02; done; echo {}"
    script = f"{sized.format('30 100', '$TERM')}; {sized.format('40 120', 'resized')}; read x"
    shell = runs.exec("sh", "-c", f"{script}; exit $x", terminal=TERMINAL)
    shell.printed(b"vt220\r\n")
    shell.send("resize", rows=40, columns=120)
    shell.printed(b"resized\r\n")
    shell.type(b"5\r")
    assert shell.result()["code"] == 5


@pytest.mark.parametrize("under", [None, "docker", "podman", "apptainer"], indirect=True)
def test_a_command_has_all_that_its_job_has_and_ends_with_its_client_or_its_job(runs, daemon):
    daemon.secret_values["token"] = b"s3cret-value"
    secrets = [{"name": "token", "env": "TOKEN", "path": None}]
    step = {"env": {"PLAIN": "a b"}, "workdir": "/new/place" if runs.engine else None}
    runs.start(f"echo here >made-by-the-job; {PRINT_CONTEXT}; sleep 600", step, secrets=secrets)
    runs.agent.until(lambda: runs.agent.logs["stdout"].endswith(b"here\n"))
    # Under Docker an agent is seldom root, and then cannot signal what is in a container.
    in_docker = runs.engine and runs.engine.name == "docker"
    launcher = [need("setpriv"), "--bounding-set=-all"] if in_docker else ()
    abandoned, outliving = StubbornCommand(runs, launcher), StubbornCommand(runs)
    missing = runs.exec("--no-such-program")
    command = runs.exec("sh", "-c", f"{PRINT_CONTEXT}; cat >&2; exit 7")
    command.type(everything := bytes(range(256)) + b"\x10\x11")
    command.send("eof")

    assert_terminal_follows_window_size(runs)
    same = runs.agent.logs["stdout"]
    assert command.result() == {"op": "exited", "code": 7, "stdout": same, "stderr": everything}
    result = missing.result()
    assert result["code"] == 127
    assert result["message"] == "'--no-such-program' could not be run: No such file or directory"
    assert b"s3cret" not in (runs.agent.attempts / runs.attempt / "entry.json").read_bytes()

    until(lambda: abandoned.is_running() and outliving.is_running())
    abandoned.command.process.communicate()
    until(lambda: not abandoned.is_running(), timeout=10)
    assert outliving.is_running()

    runs.agent.send("stop", attempt=runs.attempt)
    assert "the job's program has ended" in outliving.command.result()["message"]
    assert not outliving.is_running()
    assert runs.agent.result()["outcome"] == "cancelled"


def end_with_input_unread(runs, engine, terminal=None):
    """Has a command print and exit while the engine's client is stopped, and returns its result.

    The input is more than the command's stdin holds, and little enough for a client to send it all.
    """
    gate = f"/tmp/{uuid.uuid4()}"
    script = f"read y; sleep 0.5; echo $y; until [ -e {gate} ]; do sleep 0.05; done; seq 3"
    command = runs.exec("ash", "-c", f"stty raw -echo 2>&-; echo up; {script}", terminal=terminal)
    command.printed(b"up\n")
    for _ in range(7):
        command.type(b"y\n" * 10_000)
    command.printed(b"y\n")
    clients = sh("pgrep", "-f", f"^{engine} exec .*{gate}").split()  # Two, if it is rootless.
    processes.send_signal(map(int, clients), signal.SIGSTOP)
    try:
        runs.exec("touch", gate).result()
        until(lambda: sh("pgrep", "-f", gate).split() == clients)
    finally:
        processes.send_signal(map(int, clients), signal.SIGCONT)
    return command.result()


WHOLE = {"op": "exited", "code": 0, "stdout": b"up\ny\n1\n2\n3\n", "stderr": b""}


@pytest.mark.parametrize("under", ["docker", "podman"], indirect=True)
def test_output_is_whole_if_the_engine_lags_when_a_command_leaves_stdin_unread(runs):
    runs.start("rm /bin/sh /bin/cat && echo up; sleep 600")
    runs.agent.line()
    assert end_with_input_unread(runs, runs.engine.name) == WHOLE
    assert end_with_input_unread(runs, runs.engine.name, TERMINAL) == WHOLE


@pytest.mark.parametrize("under", ["podman"], indirect=True)
def test_a_command_copies_more_than_any_buffer_holds(runs):
    runs.start("echo up; sleep 600")
    runs.agent.line()
    command = runs.exec("sh", "-c", "read x; head -c 3000000 /dev/zero >&2; echo up; md5sum")
    command.type(b"go\n")
    command.printed(b"up\n")
    data = os.urandom(3_000_000)
    for start in range(0, len(data), 60_000):
        command.type(data[start : start + 60_000])
    command.send("eof")
    result = command.result()
    assert result["stdout"].split()[1].decode() == md5(data).hexdigest()
    assert result["stderr"] == bytes(3_000_000)


@pytest.mark.parametrize(
    ("under", "is_root"),
    [("docker", True), ("docker", False), ("podman", True)],
    indirect=["under"],
)
def test_a_command_whose_client_goes_is_killed_before_its_input_ends(runs, is_root):
    runs.start("echo up; sleep 600")
    runs.agent.line()
    launcher = () if is_root else [need("setpriv"), "--bounding-set=-all"]
    ended = f"/tmp/{uuid.uuid4()}"
    many = "for i in $(seq 300); do sleep 600 & done"  # These are signalled before the reader.
    seconds = uuid.uuid4().int % 10**9
    forking = f"while :; do sleep {seconds} & usleep 20000; done"
    script = f"trap '' HUP; read x; {many}; {forking} & (yes & read x; : >{ended}); wait"
    command = runs.exec("sh", "-c", script, launcher=launcher)
    command.type(b"go\n")
    command.printed(b"y\n")
    started = {pid: processes.identity(pid) for pid in processes.descendants(command.process.pid)}
    assert started
    command.process.communicate()
    until(lambda: not any(processes.is_running(*each) for each in started.items()))
    until(lambda: not is_running(f"sleep {seconds}"))
    assert runs.exec("test", "-e", ended).result()["code"] == 1


@pytest.mark.parametrize("under", ["podman"], indirect=True)
def test_a_command_under_podman_is_killed_even_if_its_tag_cannot_be_read(runs, tmp_path):
    """A rootless agent cannot read the variables of another user of the container."""
    runs.start("echo up; sleep 600")
    runs.agent.line()
    without_tag = engine_wrapper(runs, tmp_path, 'shift 2; set -- exec "$@"')
    sleep = f"sleep {uuid.uuid4().int % 10**9}"
    script = f"echo [$DISPATCHER_EXEC]; {sleep}"
    command = runs.exec("sh", "-c", script, "the-command", launcher=without_tag)
    command.printed(b"[]")
    command.process.communicate()
    until(lambda: not is_running(sleep))


def slow_podman(directory, conmon=":", before_runc=":", after_runc=":"):
    """Returns a launcher under which Podman runs these scripts around its real helpers."""
    (directory / "monitor").write_text(
        f'#!/bin/sh\ncase "$*" in *--exec-attach*) {conmon} ;; esac\nexec {need("conmon")} "$@"\n'
    )
    (directory / "runc").write_text(
        f'#!/bin/sh\n{before_runc}\n{need("runc")} "$@" && {after_runc}\n'
    )
    sh("chmod", "+x", directory / "monitor", directory / "runc")
    (directory / "conf").write_text(f"""
        {Path(os.environ["CONTAINERS_CONF"]).read_text()}
        conmon_path = ["{directory}/monitor"]
        [engine.runtimes]
        runc = ["{directory}/runc"]
    """)
    return ["env", f"CONTAINERS_CONF={directory}/conf"]


@pytest.mark.parametrize("under", ["podman"], indirect=True)
def test_the_first_output_is_kept_if_podmans_client_is_slow_to_attach(runs, tmp_path):
    runs.start("echo up; sleep 600")
    runs.agent.line()
    pause_client = "sleep 0.3; kill -STOP $PPID; { sleep 1; kill -CONT $PPID; } &"
    launcher = slow_podman(tmp_path, conmon=pause_client, after_runc="sleep 0.3")
    command = runs.exec("sh", "-c", "echo first; cat", launcher=launcher)
    assert printed_with_input(command) == b"first\ninput\n"


@pytest.mark.parametrize("under", ["podman"], indirect=True)
def test_input_typed_ahead_and_never_read_does_not_hold_up_a_terminals_output(runs, tmp_path):
    runs.start("echo up; sleep 600")
    runs.agent.line()
    launcher = slow_podman(tmp_path, before_runc="sleep 0.5")
    script = "stty raw -echo; sleep 0.5; head -c 1000000 /dev/zero"
    command = runs.exec("sh", "-c", script, terminal=TERMINAL, launcher=launcher)
    for _ in range(7):
        command.type(b"y\n" * 10_000)
    result = command.result()
    assert (result["code"], result["stdout"].count(0)) == (0, 1_000_000)


def printed_with_input(command):
    command.type(b"input\n")
    command.send("eof")
    result = command.result()
    assert (result["code"], result["stderr"]) == (0, b"")
    return result["stdout"]


@pytest.mark.parametrize("under", ["podman"], indirect=True)
@pytest.mark.parametrize(("user", "script"), [("1234", "true"), ("0", "rm /bin/sh")])
def test_a_command_opens_its_streams_as_any_user_and_with_no_shell(runs, image, user, script):
    runs.start(f"{script} && echo up; sleep 600", {"image": image({}, user=user)})
    runs.agent.line()
    assert printed_with_input(runs.exec("cat", "/dev/stdin")) == b"input\n"
    assert runs.exec("ash", "-c", "echo no >/dev/stderr").result()["stderr"] == b"no\n"


@pytest.mark.parametrize("under", ["podman"], indirect=True)
def test_a_command_keeps_the_variables_that_a_shell_would_drop_or_reset(runs, image):
    runs.start("echo up; sleep 600", {"image": image({}, env=["a.b=c", "IFS=:"])})
    runs.agent.line()
    assert {b"a.b=c", b"IFS=:"} <= set(runs.exec("env").result()["stdout"].split())


@pytest.mark.parametrize("under", ["podman"], indirect=True)
def test_a_command_gets_its_stdin_through_podmans_service(runs):
    runs.start("echo up; sleep 600")
    runs.agent.line()
    with tempfile.TemporaryDirectory() as directory:
        host = f"unix://{directory}/socket"
        with subprocess.Popen(["podman", "system", "service", "--time=0", host]) as service:
            try:
                until(lambda: os.listdir(directory))
                command = runs.exec("cat", launcher=["env", f"CONTAINER_HOST={host}"])
                assert printed_with_input(command) == b"input\n"
            finally:
                service.terminate()
                # The service has conmon stay for five minutes after the command's end.
                subprocess.call(["pkill", "-KILL", "-f", f"conmon .*{runs.attempt}.*--exit-delay"])


def engine_wrapper(runs, directory, script):
    """Returns a launcher that runs `script` just before the engine's `exec` of `the-command`."""
    (wrapper := directory / runs.engine.name).write_text(
        f"#!/bin/sh\nengine={need(runs.engine.name)}\n"
        f'case "$*" in *the-command) {script} ;; esac\nexec $engine "$@"\n'
    )
    wrapper.chmod(0o755)
    return ["env", f"PATH={directory}:{os.environ['PATH']}"]


def exec_after(runs, directory, script):
    launcher = engine_wrapper(runs, directory, script)
    return runs.exec("echo", "the-command", launcher=launcher).result()


@pytest.mark.parametrize("under", ["docker", "podman"], indirect=True)
def test_a_container_that_ends_just_before_a_command_starts_gives_no_exit_code(runs, tmp_path):
    runs.start("echo up; sleep 600")
    runs.agent.line()
    entry = runs.agent.attempts / runs.attempt / "entry.json"
    context, client, _ = json.loads(until(lambda: entry.exists() and entry.read_text()))
    name = context["container"]
    os.kill(client, signal.SIGSTOP)  # The step's client has yet to notice the end.
    try:
        result = exec_after(runs, tmp_path, f"$engine stop --time=0 {name} >/dev/null")
    finally:
        os.kill(client, signal.SIGCONT)
    assert (result["op"], result["message"]) == ("refused", "the job's program has ended")


@pytest.mark.parametrize("under", ["podman"], indirect=True)
def test_podmans_own_failure_is_told_from_a_commands(runs, tmp_path):
    runs.start("echo up; sleep 600")
    runs.agent.line()
    for option in "--user=absent", "--workdir=/absent":
        result = exec_after(runs, tmp_path, f'shift; set -- exec {option} "$@"')
        assert result["op"] == "refused"
        assert result["message"] == "the engine could not run the command"
        assert b"absent" in result["stderr"]
    for error, code in (b"Error: mine\n", 255), (b"Error: crun: OCI runtime error\n", 3):
        result = runs.exec("sh", "-c", f"printf '{error.decode()}' >&2; exit {code}").result()
        assert result == {"op": "exited", "code": code, "stdout": b"", "stderr": error}


def test_a_command_in_a_rootless_container_gets_its_stdin(rootless):
    rootless.start("echo up; sleep 600", {"image": IMAGE}, {"engine": "podman"})
    rootless.agent.line()
    assert printed_with_input(rootless.exec("cat")) == b"input\n"
    assert rootless.exec("sh", "-c", "exit 3").result()["code"] == 3
    assert end_with_input_unread(rootless, "podman") == WHOLE
    rootless.agent.send("stop", attempt=rootless.attempt)
    rootless.agent.result()


def test_a_dispatcher_that_has_been_replaced_can_neither_open_a_command_nor_keep_one(runs, connect):
    runs.start("echo up; sleep 600")
    runs.agent.line()
    earlier = runs.exec("sh", "-c", "echo up; sleep 600")
    earlier.printed(b"up")

    connect(epoch=2)

    for command in earlier, runs.exec("true"):
        assert "a newer dispatcher has this worker" in command.result()["message"]


def test_a_command_on_its_jobs_gpu_does_not_mark_the_gpu_busy(nvidia, watchful):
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
