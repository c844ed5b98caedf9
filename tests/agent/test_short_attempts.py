"""What the agent saves on short attempts changes none of their results."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from dispatcher.agent.base import processes
from tests.support.engines import IMAGE
from tests.support.system import alive, barrier, until


def test_an_attempt_in_a_forgotten_ones_files_has_nothing_of_it(connect, tmp_path):
    agent = connect(tuned={"spare_directories.MAX_WAIT": 3600, "attempt.COMMIT_WAIT": 3600})
    agent.start({"argv": ["sh", "-c", "exit 3"], "env": {"LONG": "x" * 20_000}}, attempt="a-1")
    assert agent.result()["exit_code"] == 3
    os.link(agent.attempts / "a-1" / "order.json", tmp_path / "first")
    agent.send("stop", attempt="a-1")
    agent.send("forget", attempt="a-1")
    agent.start(f'until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo "[$LONG]"', attempt="a-2")
    assert agent.next("started")["attempt"] == "a-2"
    assert (agent.attempts / "a-2" / "order.json").samefile(tmp_path / "first")
    assert not (agent.attempts / "a-2" / "result.json").exists()
    (tmp_path / "go").touch()
    result = agent.result()
    assert (result["attempt"], result["outcome"], result["stdout"]) == ("a-2", "succeeded", "[]\n")


def python(code):
    return f"{sys.executable} -I -S -c 'import os; {code}'"


LEFTOVERS = [
    "true",
    "touch .profile",
    "touch ../beside",
    "chmod 500 .",
    "chmod 777 . .. ../..",
    "cd ..; rmdir home; ln -s / home",
    python('os.setxattr(".", "user.note", b"x")'),
]


def test_the_next_attempts_home_is_as_good_as_new(connect):
    agent = connect(tuned={"spare_directories.MAX_WAIT": 3600, "attempt.COMMIT_WAIT": 3600})
    look = "stat -c '%F %a' . .. ../..; ls -A . ..; " + python('print(os.listxattr("."))')
    new = agent.run(look, attempt="a-0")["stdout"]
    for number, script in enumerate(LEFTOVERS):
        assert agent.run(f"{script}; echo earlier", attempt=f"b-{number}")["stdout"] == "earlier\n"
        assert agent.run(look, attempt=f"c-{number}")["stdout"] == new, script


def test_a_job_that_keeps_printing_keeps_no_spare_directory(agent):
    agent.start("while :; do echo; sleep 0.01; done", attempt="a-1")
    agent.run("true", attempt="a-2")
    agent.send("ping")
    agent.next("pong")
    agent.until(lambda: not any((agent.attempts.parent / "spare").iterdir()))
    agent.send("stop", attempt="a-1")
    assert agent.result()["outcome"] == "cancelled"


def cut_the_power(agent):
    """Leave the records as a later boot finds them."""
    agent.process.kill()
    agent.process.wait()
    boot = json.loads((mark := agent.attempts.parent / "boot").read_text())
    for record in mark, *agent.attempts.glob("*/result.json"):
        record.write_text(record.read_text().replace(boot.strip(), "an earlier boot"))


def test_an_attempt_of_which_a_power_cut_left_no_trace_does_not_run_twice(connect, tmp_path):
    script = f"echo ran >>{tmp_path}/runs"
    (first := connect()).start(f"{script}; echo $PPID")
    os.kill(supervisor := int(first.result()["stdout"]), signal.SIGKILL)
    until(lambda: not alive(supervisor))
    cut_the_power(first)
    shutil.rmtree(first.attempts / "a-1")

    (second := connect()).start(script, again=True)
    assert second.result()["outcome"] == "lost"
    assert second.run("true", attempt="a-2")["outcome"] == "succeeded"
    third = connect()  # The dispatcher has not heard of the loss.
    third.send("follow", attempt="a-1", offsets={})
    assert third.result()["outcome"] == "lost"
    assert third.run("true", attempt="a-3", again=True)["outcome"] == "succeeded"
    assert (tmp_path / "runs").read_text() == "ran\n"


def outcome_after_a_power_cut(connect, agent):
    cut_the_power(agent)
    (later := connect()).send("follow", attempt="a-1", offsets={})
    return later.result()["outcome"]


def is_synced(agent):
    return (agent.attempts / "a-1" / "synced-a-1").exists()


@pytest.mark.parametrize("sync_after, outcome", [(0, "failed"), (3600, "lost")])
def test_after_a_power_cut_only_a_synced_result_counts(connect, sync_after, outcome):
    tuned = {"supervisor.supervisor._SYNC_AFTER": sync_after, "attempt.COMMIT_WAIT": 3600}
    (agent := connect(tuned=tuned)).start("echo $PPID; exit 3")
    os.kill(supervisor := int(agent.result()["stdout"]), signal.SIGKILL)
    until(lambda: not alive(supervisor))
    assert outcome_after_a_power_cut(connect, agent) == outcome


def test_a_result_that_the_dispatcher_leaves_uncommitted_is_synced(connect):
    (agent := connect(tuned={"supervisor.supervisor._SYNC_AFTER": 3600})).start("exit 3")
    until(lambda: is_synced(agent))
    assert outcome_after_a_power_cut(connect, agent) == "failed"


def test_a_supervisor_whose_agent_has_gone_syncs_its_result(connect, tmp_path):
    agent = connect(tuned={"supervisor.supervisor._SYNC_AFTER": 3600})
    agent.start(f"echo; {barrier(tmp_path / 'go')}; exit 3")
    agent.line()
    agent.process.kill()
    agent.process.wait()
    (tmp_path / "go").touch()
    until(lambda: is_synced(agent))
    assert outcome_after_a_power_cut(connect, agent) == "failed"


def test_a_result_that_is_left_from_the_directorys_last_attempt_does_not_count(connect):
    (first := connect()).start("true")
    first.result()
    (first.attempts / "a-1").rename(first.attempts / "a-2")
    (second := connect()).send("follow", attempt="a-2", offsets={})
    assert second.result()["outcome"] == "lost"


@pytest.mark.parametrize("under", ["docker"], indirect=True)
@pytest.mark.parametrize("context_is_known", [True, False])
def test_docker_is_asked_on_its_socket_or_else_by_its_command(
    under, connect, tmp_path, context_is_known
):
    refusal = "" if context_is_known else '[ "$1" = context ] && exit 1'
    (spy := tmp_path / "docker").write_text(
        f'#!/bin/sh\necho "$1 $2" >>{tmp_path}/calls\n{refusal}\n'
        f'DOCKER_HOST={under.env["DOCKER_HOST"]} exec {shutil.which("docker")} "$@"\n'
    )
    spy.chmod(0o755)
    agent = connect(launcher=["env", "-u", "DOCKER_HOST", f"PATH={tmp_path}:{os.environ['PATH']}"])
    agent.start({"image": IMAGE, "argv": ["sh", "-c", "exit 3"]}, engine="docker")
    result = agent.result()
    assert (result["outcome"], result["exit_code"]) == ("failed", 3)
    questions = {"image inspect", "container inspect", "events --since=1"}
    asked = questions & set((tmp_path / "calls").read_text().splitlines())
    assert asked == (set() if context_is_known else questions)


@pytest.mark.parametrize("under", ["podman"], indirect=True)
def test_podman_is_asked_for_an_image_again_only_once_its_images_change(under, connect, tmp_path):
    (spy := tmp_path / "podman").write_text(
        f'#!/bin/sh\necho "$1 $2" >>{tmp_path}/calls\nexec {shutil.which("podman")} "$@"\n'
    )
    spy.chmod(0o755)
    agent = connect(launcher=["env", f"PATH={tmp_path}:{os.environ['PATH']}"])
    tag = "localhost/moving:test"

    def build(version):
        under("create", "--name=moving", IMAGE, "true")
        under("commit", f"--change=ENV=VERSION={version}", "moving", tag)
        under("rm", "moving")
        return under("image", "inspect", "--format={{.Id}}", tag).strip()

    def version_run(attempt):
        agent.run({"image": tag, "argv": ["true"]}, attempt=attempt, engine="podman")
        [origin] = [each for each in agent.heard if each["op"] == "origins"][-1]["origins"]
        return origin["version"].removeprefix("sha256:")

    first = build(1)
    assert [version_run("a-1"), version_run("a-2")] == [first, first]
    assert (tmp_path / "calls").read_text().splitlines().count("image inspect") == 1
    second = build(2)
    assert version_run("a-3") == second != first
    under("rmi", first, second)


def test_attempts_beyond_one_for_each_cpu_wait_their_turn_and_can_be_stopped(connect, tmp_path):
    agent = connect(tuned={"supervisor_pool.STARTUP_SECONDS": 3600})
    for number in range(len(os.sched_getaffinity(0)) + 1):
        agent.start("sleep 600", attempt=f"a-{number}")
        agent.next("started")
    agent.start(f"touch {tmp_path}/stopped", attempt="a-stopped")
    agent.start("true", attempt="a-next")
    agent.send("stop", attempt="a-stopped")
    assert agent.result()["outcome"] == "cancelled"
    assert not (agent.attempts / "a-next").exists()

    agent.send("stop", attempt="a-0")
    results = {each["attempt"]: each["outcome"] for each in (agent.result(), agent.result())}
    assert results == {"a-0": "cancelled", "a-next": "succeeded"}
    assert not (tmp_path / "stopped").exists()


def test_long_attempts_hold_up_no_others(agent):
    names = {f"a-{number}" for number in range(3 * len(os.sched_getaffinity(0)) + 3)}
    for name in names:
        agent.start("sleep 600", attempt=name)
    assert {agent.next("started")["attempt"] for _ in names} == names


def test_a_childs_record_names_no_later_process_and_none_of_another_boot():
    earlier = processes.moment()
    time.sleep(0.03)  # The kernel keeps start times in hundredths of a second.
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert processes.has_had_pid_since(child.pid, now := processes.moment())
        assert processes.has_had_pid_since(child.pid, processes.identity(child.pid))
        assert not processes.has_had_pid_since(child.pid, earlier)
        assert not processes.has_had_pid_since(child.pid, now.replace("-", "_"))
    assert not processes.has_had_pid_since(child.pid, now)


def test_an_attempt_whose_supervisor_dies_at_once_is_still_known_to_have_started(connect):
    agent = connect(tuned={"supervisor.steps._ANNOUNCE_AFTER": 3600})
    agent.start("until [ -s ../../process.json ]; do :; done; kill -9 $PPID; sleep 600")
    assert agent.result()["outcome"] == "lost"
    assert [message["op"] for message in agent.heard][-2:] == ["started", "ended"]
