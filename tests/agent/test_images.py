"""Pulling images from a real registry, and evicting them."""

import contextlib
import os
import shutil
import uuid

import pytest

from dispatcher.agent.engine.image_store import SifImageStore
from tests.support.engines import IMAGE, new_podman
from tests.support.registry_front import CUT, Front
from tests.support.system import until

MiB = 2**20
FAST_RETRIES = {"image.pull.INITIAL_BACKOFF": 0.05}


def under(*engines):
    return pytest.mark.parametrize("under", engines, indirect=True)


@pytest.fixture
def new_front(registry):
    with contextlib.ExitStack() as stack:

        def made(engine):
            stack.enter_context((front := Front(registry, engine)).server)
            return front

        yield made


@pytest.fixture
def fresh(registry):
    """Return a function that pushes an image that no engine has, and that holds its own name."""

    def pushed(size=0):
        name = uuid.uuid4().hex
        return registry.push(name, "1", files={"name": name, "bulk": os.urandom(size)})

    return pushed


def start(agent, engine, *sources, script="cat /name", **spec):
    name = sources[-1]["reference"]
    images = {name: {"sources": list(sources), "mark": name}}
    step = {"image": name, "argv": ["sh", "-c", script]}
    agent.start(step, attempt=f"a-{uuid.uuid4()}", engine=engine.name, images=images, **spec)


def run(agent, *arguments, **spec):
    start(agent, *arguments, **spec)
    return agent.result()


def launcher(engine):
    return ["env", *(f"{name}={value}" for name, value in engine.env.items())]


def test_f20_many_jobs_on_two_workers_pull_once_each(connect, new_front, fresh, tmp_path):
    with new_podman() as first, new_podman() as second:
        (front := new_front(first)).allowed = 3
        source, agents = front.source(fresh()), []
        for engine in (first, second):
            (directory := tmp_path / engine.directory.name).mkdir()
            agents.append(connect(launcher=launcher(engine), directory=directory))
            for _ in range(4):
                start(agents[-1], engine, source)
        assert {agent.result()["outcome"] for agent in agents * 4} == {"succeeded"}
        assert run(agents[0], first, source)["outcome"] == "succeeded"
        assert front.pulls == 2


@under("docker", "podman", "apptainer")
def test_f20_a_missing_image_fails_at_once_and_a_busy_registry_is_waited_for(
    under, connect, new_front, fresh, registry
):
    agent, front = connect(tuned=FAST_RETRIES), new_front(under)
    missing = front.source(f"{registry.address}/missing:1")
    result = run(agent, under, missing)
    assert (result["outcome"], front.pulls) == ("setup_failed", 1)
    assert missing["reference"] in result["message"]

    front.refusals = [429, 503]
    assert run(agent, under, front.source(fresh()))["outcome"] == "succeeded"
    assert not front.refusals


@under("docker")
def test_a_pull_whose_connection_is_cut_is_tried_again_but_not_for_long(
    under, connect, new_front, registry
):
    agent, front = connect(tuned=FAST_RETRIES | {"image.pull.MAX_DISCONNECTS": 1}), new_front(under)
    front.refusals = [CUT] * 3
    result = run(agent, under, front.source(registry.push("cut", "1")))
    assert (result["outcome"], front.refusals) == ("setup_failed", [CUT])


@pytest.mark.parametrize("tag", ["", ":1.0"])
def test_apptainer_is_given_a_digest_without_the_tag_that_it_would_refuse(tmp_path, tag):
    source = {"reference": f"host:5000/tool{tag}@sha256:ab", "insecure": False}
    argv, _ = SifImageStore(tmp_path).pull_command(source, None, tmp_path)
    assert argv[-1] == "docker://host:5000/tool@sha256:ab"


@under("docker", "podman", "apptainer")
def test_a_login_is_traded_for_a_token_however_the_image_spells_its_registry(
    under, connect, new_front, fresh, daemon
):
    agent, front = connect(), new_front(under)
    host = front.address.replace("127.0.0.1", "localhost")
    # Google's registries take a whole JSON file for a password.
    front.login = daemon.logins[host] = {"username": "_json_key", "password": '{\n"a": "b,$c"\n}'}
    front.token = "granted"
    source = front.source(fresh(), login=True, registry=host)
    source["reference"] = source["reference"].replace("127.0.0.1", "LocalHost")

    result = run(agent, under, source)

    assert result["outcome"] == "succeeded", result["message"]


@under("docker", "podman", "apptainer")
def test_a_login_is_asked_for_only_to_pull_and_a_digest_is_pulled_and_evicted(
    under, connect, new_front, fresh, registry, daemon
):
    agent, front = connect(), new_front(under)
    front.login = daemon.logins[front.address] = {"username": "me", "password": 'p:a"ss'}
    by_digest = f"{fresh().removesuffix(':1')}@{registry.last_digest}"
    assert run(agent, under, front.source(by_digest))["outcome"] == "setup_failed"
    source = front.source(by_digest, login=True)
    for _ in range(2):
        assert run(agent, under, source)["stdout"] in by_digest
        assert (daemon.count("login"), front.pulls) == (1, 1)

    other = front.source(fresh(), login=True)
    assert run(agent, under, other, cache_size=1)["outcome"] == "succeeded"
    cache_keys = [list(message["marks"]) for message in agent.heard if message["op"] == "cached"]
    assert cache_keys[-2:] == [[source["reference"]], [other["reference"]]]
    if under.name == "apptainer":
        assert len(list(agent.attempts.parent.glob("images/*"))) == 1
    else:
        assert IMAGE.partition(":")[0] in (listed := under("images"))
        assert source["reference"].partition("@")[0] not in listed


@under("docker")
def test_a_mirror_comes_first_and_the_registry_serves_when_that_fails(
    under, connect, new_front, fresh
):
    agent, mirror, origin = connect(), new_front(under), new_front(under)
    for expected in [(1, 0), (1, 1)]:
        image = fresh()
        result = run(agent, under, mirror.source(image), origin.source(image))
        assert (result["outcome"], (mirror.pulls, origin.pulls)) == ("succeeded", expected)
        mirror.allowed = 0


@under("docker")
def test_those_that_wait_for_a_pull_share_its_failure_but_not_its_cancel(
    under, connect, new_front, fresh, daemon
):
    def waiting():
        """Count the attempts that have come as far as looking for their image."""
        return len(list(agent.attempts.glob("*/scratch")))

    agent, front = connect(), new_front(under)
    source = front.source(fresh(), login=True)
    daemon.replies["login"] += [None, None]
    start(agent, under, source)
    agent.until(lambda: daemon.asked)
    [first] = agent.attempts.iterdir()
    for _ in range(3):
        start(agent, under, source)
    until(lambda: waiting() == 4)
    agent.send("stop", attempt=first.name)
    assert agent.result()["outcome"] == "cancelled"
    agent.until(lambda: daemon.count("login") == 2)
    agent.send("answer", serial=2, error="ECR refuses.")
    assert [agent.result()["outcome"] for _ in range(3)] == ["setup_failed"] * 3
    assert daemon.count("login") == 2


def test_f19_six_large_images_take_turns_on_a_small_disk(connect, new_front, fresh):
    with new_podman(size=30 * MiB) as engine:
        agent = connect(launcher=launcher(engine), directory=engine.directory)
        front = new_front(engine)
        for _ in range(6):
            start(agent, engine, front.source(fresh(8 * MiB)), cache_size=2**40)
        results = [agent.result() for _ in range(6)]
        assert [(r["outcome"], r["message"]) for r in results] == [("succeeded", None)] * 6


def fill_disk(ballast):
    with contextlib.suppress(OSError), ballast.open("ab", 0) as file:
        while True:
            file.write(bytes(4096))


def test_an_attempt_that_arrives_at_a_full_disk_waits_for_pulls(connect, new_front, fresh, daemon):
    with new_podman(size=30 * MiB) as engine:
        agent = connect(launcher=launcher(engine), directory=engine.directory)
        ballast = engine.directory / "ballast"
        daemon.replies["login"].append(None)
        start(agent, engine, new_front(engine).source(fresh(), login=True))
        agent.until(lambda: daemon.asked)
        fill_disk(ballast)  # As that pull might.
        agent.start({"argv": ["true"]}, attempt="a-waits")
        agent.start({"argv": ["true"]}, attempt="a-stopped")
        agent.send("stop", attempt="a-stopped")
        result = agent.result()
        assert (result["attempt"], result["outcome"]) == ("a-stopped", "cancelled")
        ballast.unlink()
        result = agent.result()
        assert (result["attempt"], result["outcome"]) == ("a-waits", "succeeded")

        agent.send("answer", serial=1, error="ECR refuses.")
        assert agent.result()["outcome"] == "setup_failed"
        fill_disk(ballast)
        agent.start({"argv": ["true"]}, attempt="a-refused")
        result = agent.result()
        ballast.unlink()
        assert result["outcome"] == "lost"
        assert "No space left on device" in result["message"]


def test_a_failure_beside_a_pull_that_overflowed_is_not_the_jobs_own(
    connect, new_front, fresh, tmp_path
):
    with new_podman(size=4 * MiB) as engine:
        agent = connect(launcher=launcher(engine), directory=engine.directory)
        script = f"touch {tmp_path}/began; until [ -e {tmp_path}/go ]; do sleep 0.05; done; exit 1"
        agent.start({"argv": ["sh", "-c", script]}, attempt="a-neighbour")
        until((tmp_path / "began").exists)
        result = run(agent, engine, new_front(engine).source(fresh(5 * MiB)))
        assert result["outcome"] == "setup_failed"
        (tmp_path / "go").touch()
        result = agent.result()
        assert (result["outcome"], result["blameless"]) == ("lost", True)
        assert result["message"] == "Another job's image filled its worker's disk."

        agent.start({"argv": ["false"]}, attempt="a-later")
        assert agent.result()["outcome"] == "failed"


def test_a_container_that_finds_the_disk_full_waits_for_pulls_and_then_says_so(
    connect, new_front, fresh, daemon, tmp_path
):
    (spy := tmp_path / "podman").write_text(
        f'#!/bin/sh\necho $1 >>{tmp_path}/calls\nexec {shutil.which("podman")} "$@"\n'
    )
    spy.chmod(0o755)
    with new_podman(size=30 * MiB) as engine:
        agent = connect(launcher=[*launcher(engine), f"PATH={tmp_path}:{os.environ['PATH']}"])
        front, ballast = new_front(engine), engine.directory / "ballast"
        wanted = front.source(fresh())
        assert run(agent, engine, wanted)["outcome"] == "succeeded"
        daemon.replies["login"].append(None)
        start(agent, engine, front.source(fresh(), login=True))
        agent.until(lambda: daemon.asked)
        fill_disk(ballast)  # As that pull might.
        (tmp_path / "calls").write_text("")
        start(agent, engine, wanted)
        until(lambda: (tmp_path / "calls").read_text().split().count("rm") == 1)
        ballast.unlink()
        agent.send("answer", serial=1, error="ECR refuses.")
        results = [agent.result() for _ in range(2)]
        assert sorted(each["outcome"] for each in results) == ["setup_failed", "succeeded"], results

        fill_disk(ballast)
        result = run(agent, engine, wanted)
        ballast.unlink()
        assert (result["outcome"], result["message"]) == ("lost", "Its worker's disk is full.")


def test_an_image_that_can_never_fit_says_so(connect, new_front, fresh):
    with new_podman(size=4 * MiB) as engine:
        agent = connect(launcher=launcher(engine))
        result = run(agent, engine, new_front(engine).source(fresh(5 * MiB)))
        assert result["outcome"] == "setup_failed"
        assert "disk is full" in result["message"]
