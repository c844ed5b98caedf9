"""What the agent saves on short attempts changes none of their results."""

import os
import shutil

import pytest

from tests.support.engines import IMAGE
from tests.support.system import until


def test_an_attempt_in_a_forgotten_ones_files_has_nothing_of_it(connect, tmp_path):
    agent = connect()
    agent.start({"argv": ["sh", "-c", "exit 3"], "env": {"LONG": "x" * 20_000}}, attempt="a-1")
    assert agent.result()["exit_code"] == 3
    os.link(agent.attempts / "a-1" / "order.json", tmp_path / "first")
    agent.send("stop", attempt="a-1")
    # In one write, since an agent that falls idle deletes its spare files.
    agent.process.stdin.write(b'{"op": "forget", "attempt": "a-1"}\n')
    agent.start(f'until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo "[$LONG]"', attempt="a-2")
    assert agent.next("started")["attempt"] == "a-2"
    assert (agent.attempts / "a-2" / "order.json").samefile(tmp_path / "first")
    assert not (agent.attempts / "a-2" / "result.json").exists()
    (tmp_path / "go").touch()
    result = agent.result()
    assert (result["attempt"], result["outcome"], result["stdout"]) == ("a-2", "succeeded", "[]\n")

    agent.send("forget", attempt="a-2")
    until(lambda: not [*agent.attempts.iterdir(), *(agent.attempts.parent / "spare").iterdir()])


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
