import json
import signal
import subprocess
import sys
import uuid

import pytest

from tests.support.daemon import DISPATCHER, cli
from tests.support.system import alive, sh, until

BATCH = """
- {{name: good, app: {app}, command: [echo, fine], labels: {{kind: a}}}}
- {{name: "bad\\e[2J", app: {app}, command: [sh, -c, "seq 3 >&2; exit 2"], labels: {{kind: b}}}}
"""


def test_a_batch_from_submit_to_logs(daemon):
    app = f"x{uuid.uuid4()}"
    submitted = daemon.cli("submit", "-", "--wait", input=BATCH.format(app=app))
    good, bad = submitted.stdout.split()
    assert submitted.returncode == 1
    assert "failed: It exited with code 2." in submitted.stderr

    table = daemon.cli("jobs", "--app", app).stdout.splitlines()
    assert [row.split()[:4] for row in table[1:]] == [
        [good, "good", "succeeded", "0"],
        [bad, r"bad\x1b[2J", "failed", "2"],
    ]
    submission = json.loads(daemon.cli("show", good, "--json").stdout)["submission"]
    chosen = daemon.cli("jobs", "--submission", submission, "--state", "failed,queued", "--json")
    assert [job["id"] for job in json.loads(chosen.stdout)["items"]] == [bad]
    assert daemon.cli("wait", "--app", app, "--label", "kind=a").returncode == 0
    assert daemon.cli("wait", good, bad).returncode == 1
    assert "echo fine" in daemon.cli("show", good).stdout
    assert daemon.cli("logs", good).stdout == "fine\n"
    assert daemon.cli("logs", "-f", "--tail", "1", bad).stderr == "3\n"
    assert daemon.cli("why", bad).stdout == "failed (failed): It exited with code 2.\n"
    worker = daemon.cli("workers").stdout.splitlines()[1].split()
    assert worker[1:4] == ["here", "four", "ready"]
    shown = daemon.cli("workers", "show", worker[0]).stdout
    assert "7,936 MiB" in shown and "[]" not in shown and "False" not in shown


def test_cancel_takes_a_selection_and_never_everything_by_default(daemon):
    label = str(uuid.uuid4())
    doomed = daemon.submit("true", priority=0, labels={"k": label})
    spared = daemon.submit("true", priority=0)
    assert daemon.cli("cancel").returncode == 2
    nothing = daemon.cli("cancel", "--app", "")
    assert (nothing.stdout, "no job matches" in nothing.stderr) == ("cancelled 0 jobs\n", True)
    assert daemon.cli("cancel", "--label", f"k={label}").stdout == "cancelled 1 job\n"
    assert [daemon.client.job(id)["state"] for id in (doomed, spared)] == ["cancelled", "queued"]
    waited = daemon.cli("wait", spared, "--timeout", "0.1s")
    assert (waited.returncode, f"{spared} waits: Its priority is 0" in waited.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["submit", "-"], "stdin: line 1: comand: unknown key; did you mean command?"),
        (["submit", "none.yaml"], "none.yaml: No such file or directory"),
        (["show", "j-none"], "there is no job 'j-none'"),
        (
            ["why", "s-123"],
            "there is no job 's-123'; for a submission's jobs, use `dispatcher jobs --submission`",
        ),
        (["show", "w-123"], "there is no job 'w-123'; for a worker, use `dispatcher workers show`"),
        (["wait", "s-123"], "there is no job 's-123'; for a submission, use --submission"),
        (
            ["jobs", "--state", "faild"],
            "state[0]: 'faild' is not known; use 'queued', 'running', 'succeeded', 'failed' or "
            "'cancelled'",
        ),
        (["jobs", "--label", "k"], "--label 'k' has no value; write KEY=VALUE"),
        (
            ["run", "--memory", "8", "true"],
            "resources.memory: 8 would be 8 bytes; add a unit, as in 8GiB",
        ),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(daemon, arguments, message):
    done = daemon.cli(*arguments, input="comand: [x]")
    assert (done.returncode, done.stdout, done.stderr) == (2, "", f"dispatcher: {message}\n")


def test_run_streams_both_logs_and_exits_with_the_jobs_code(daemon):
    done = daemon.cli("run", "--env", "A=b c", "--", "sh", "-c", "echo $A; echo e >&2; exit 42")
    assert (done.returncode, done.stdout) == (42, "b c\n")
    assert done.stderr.endswith("e\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--cpus", "64", "true"], "has 4 CPUs; the job needs 64"),
        (["no-such-program"], "could not start"),
        (["--priority", "0", "--max-wait", "2s", "true"], "Its priority is 0"),
    ],
)
def test_run_exits_with_125_when_the_job_gives_no_code(daemon, arguments, words):
    name = str(uuid.uuid4())
    done = daemon.cli("run", "--app", name, *arguments)
    assert done.returncode == 125
    assert words in done.stderr
    assert daemon.client.counts(app=name, states=["queued", "running"]).total() == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupting_run_cancels_its_job(daemon, number):
    command = [*DISPATCHER, "run", "--", "sh", "-c", "echo $DISPATCHER_JOB_ID; sleep 1000"]
    with subprocess.Popen(
        command,
        env=daemon.environment(),
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as run:
        id = run.stdout.readline().strip()
        run.send_signal(number)
        assert run.wait() == 128 + number
    assert daemon.client.job(id)["state"] == "cancelled"


def test_run_needs_no_config_and_no_daemon_and_leaves_nothing_behind(tmp_path):
    done = cli("run", "--", "echo", "hello")
    assert (done.returncode, done.stdout) == (0, "hello\n")
    assert "starting a daemon for this job" in done.stderr
    assert not list(tmp_path.glob("xdg/dispatcher/runs/*"))


def test_a_killed_run_takes_its_own_daemon_and_job_with_it(tmp_path):
    command = [*DISPATCHER, "run", "--", "sh", "-c", "echo $$; sleep 1000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        job = int(run.stdout.readline())
        run.kill()
    until(lambda: not alive(job) and not list(tmp_path.glob("xdg/dispatcher/runs/*")))


def test_run_never_falls_back_to_this_machine_when_another_daemon_was_named(monkeypatch):
    monkeypatch.setenv("DISPATCHER_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("DISPATCHER_TOKEN", "x")
    done = cli("run", "--", "echo", "hello")
    assert (done.returncode, done.stdout) == (125, "")
    assert "no answer from the dispatcher at http://127.0.0.1:9" in done.stderr


def test_clients_find_the_daemon_in_the_state_directory_and_give_its_token_to_no_other(
    serve, tmp_path, monkeypatch
):
    assert "dispatcher serve" in cli("jobs").stderr
    (tmp_path / "xdg").mkdir()
    (tmp_path / "xdg" / "dispatcher").symlink_to(serve().state_dir)
    assert cli("jobs").returncode == 0
    monkeypatch.setenv("DISPATCHER_URL", "http://127.0.0.1:9")
    assert "set DISPATCHER_TOKEN" in cli("jobs").stderr


def test_client_commands_import_none_of_the_daemons_libraries():
    loaded = sh(
        sys.executable, "-c", "import sys, dispatcher.cli.main; print(*sys.modules)"
    ).split()
    heavy = {"aiohttp", "asyncssh", "boto3", "pydantic", "sqlalchemy", "yaml", "structlog"}
    assert "dispatcher.client" in loaded
    assert not heavy & set(loaded)


def test_a_reader_that_leaves_early_gets_no_complaint(daemon):
    environment = {k: v for k, v in daemon.environment().items() if k != "PYTHONUNBUFFERED"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*DISPATCHER, "pools"], env=environment, **pipes) as command:
        command.stdout.close()
        assert command.stderr.read() == b""
