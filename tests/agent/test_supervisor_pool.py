"""A supervisor's process serves one attempt after another, and carries nothing over."""

import fcntl
import os
import signal

from dispatcher.agent.supervisor_pool import MAX_IDLE_SUPERVISORS
from tests.support.system import alive, barrier, until


def supervisor_of_a_job(agent, attempt="a-1"):
    return int(agent.run("echo $PPID", attempt=attempt)["stdout"])


def test_the_next_attempt_gets_the_same_process_and_nothing_else_of_the_last(agent):
    agent.start("echo $PPID; sleep 1000", max_runtime=1000)
    supervisor = int(agent.line())
    agent.send("stop", attempt="a-1")
    assert agent.result()["outcome"] == "cancelled"
    agent.send("stop", attempt="a-1")

    result = agent.run("echo $PPID; ls /proc/$$/fd", attempt="a-2")
    assert result["outcome"] == "succeeded"
    assert result["stdout"].split() == [str(supervisor), "0", "1", "2"]


def test_an_idle_supervisor_leaks_no_descriptors_and_lets_the_machine_power_off(agent):
    supervisor = supervisor_of_a_job(agent)
    before = len(os.listdir(f"/proc/{supervisor}/fd"))
    for number, step in enumerate(["echo out; echo err >&2", "exit 3", {"argv": ["missing"]}]):
        agent.run(step, attempt=f"b-{number}")
    assert len(os.listdir(f"/proc/{supervisor}/fd")) == before

    lock = os.open(agent.attempts, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(lock)


def test_an_idle_supervisor_that_is_killed_costs_no_attempt(agent):
    os.kill(first := supervisor_of_a_job(agent), signal.SIGKILL)
    until(lambda: not alive(first))
    assert supervisor_of_a_job(agent, "a-2") != first


def test_without_its_agent_a_supervisor_finishes_its_attempt_and_ends(connect, tmp_path):
    old = connect()
    supervisor_of_a_job(old)
    old.start(f"echo $PPID; {barrier(tmp_path / 'go')}; exit 3", attempt="a-2")
    busy = int(old.line())
    old.logs["stdout"] = b""
    idle = supervisor_of_a_job(old, "a-3")

    new = connect(epoch=2)
    until(lambda: not alive(idle))
    (tmp_path / "go").touch()
    new.send("follow", attempt="a-2", offsets={})
    assert new.result()["exit_code"] == 3
    until(lambda: not alive(busy))


def test_the_number_of_idle_supervisors_is_capped_after_a_burst(agent, tmp_path):
    count = MAX_IDLE_SUPERVISORS + 4
    for number in range(count):
        agent.start(f"echo $PPID; {barrier(tmp_path / 'go')}", attempt=f"a-{number}")
    while len(supervisors := agent.logs["stdout"].split()) < count:
        agent.receive()
    (tmp_path / "go").touch()
    until(lambda: sum(alive(int(pid)) for pid in supervisors) == MAX_IDLE_SUPERVISORS)


def test_a_busy_agent_keeps_all_its_supervisors(connect, tmp_path):
    agent = connect(tuned={"supervisor_pool._MAX_SURPLUS_WAIT": 3600})
    count = MAX_IDLE_SUPERVISORS + 4
    waves = []
    for wave in "ab":
        for number in range(count):
            agent.start(f"echo $PPID; {barrier(tmp_path / wave)}", attempt=f"{wave}-{number}")
        while len(supervisors := agent.logs["stdout"].split()) < count:
            agent.receive()
        (tmp_path / wave).touch()
        assert {agent.result()["outcome"] for _ in range(count)} == {"succeeded"}
        waves.append(set(supervisors))
    assert waves[0] == waves[1]
