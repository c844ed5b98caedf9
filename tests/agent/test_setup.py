"""Running a job's setup under real engines, and keeping its result."""

import json
import os
import signal
import uuid

import pytest

from dispatcher.agent.engine.image_store import image_store_for
from dispatcher.agent.image.setup import REPOSITORY
from tests.support.counterpart import data, inline
from tests.support.engines import ENTRYPOINT_IMAGE, IMAGE
from tests.support.system import until

STAMP = "cat /proc/sys/kernel/random/uuid > /stamp"


def under(*engines):
    return pytest.mark.parametrize("under", engines, indirect=True)


def setup(run, image=IMAGE, **fields):
    plain = {"files": [], "env": {}, "timeout": 600, "limited_by": "setup.timeout"}
    return {"setup": {"image": image, "run": run, "user": "ann", "mark": "m"} | plain | fields}


def results(engine):
    return engine("images", "--format={{.Repository}}:{{.Tag}}", REPOSITORY).split()


def containers(engine):
    return engine("ps", "--all", "--quiet", "--filter=name=-setup").split()


@pytest.fixture(autouse=True)
def no_results(under):
    """The engine is shared, and other tests may have run a setup."""
    for name in results(under):
        under("rmi", name)
    yield
    assert not containers(under)


@under("docker", "podman")
def test_jobs_that_arrive_together_share_one_run_until_a_named_file_changes(runs):
    install = setup(f"{STAMP}; cp list.txt /installed; ls > saw; echo installing")

    def start(packages, train):
        inputs = [inline("list.txt", packages), inline("src/train.py", train)]
        runs.start("cat /stamp /installed saw src/train.py", spec=install, inputs=inputs)

    for number in range(3):
        start("numpy\n", str(number))
    together = [runs.agent.result() for _ in range(3)]
    assert {each["outcome"] for each in together} == {"succeeded"}
    assert "".join(each["stderr"] for each in together).count("installing\n") == 1

    start("numpy\n", "edited")
    later = runs.agent.result()
    stamp, *rest = later["stdout"].split()
    assert (rest, later["stderr"]) == (["numpy", "list.txt", "saw", "edited"], "")
    assert "".join(each["stdout"] for each in together).count(stamp) == 3

    start("scipy\n", "edited")
    changed = runs.agent.result()
    assert changed["stdout"].split()[1] == "scipy" and stamp not in changed["stdout"]
    assert "Running setup, which sees list.txt.\ninstalling\n" in changed["stderr"]


@under("docker", "podman")
def test_the_result_keeps_the_images_settings_and_gets_no_secret(runs, image, daemon):
    passwd = {"etc/passwd": "root:x:0:0::/root:/bin/sh\nlab:x:1234:99::/home/lab:/bin/sh\n"}
    name = image(passwd | {"app/own": "own\n"}, "/app", "lab", env=["A=image"], name="settings")
    daemon.secret_values = {"token": b"hush-hush"}
    given = {
        "secrets": [{"name": "token", "env": "TOKEN", "path": "token"}],
        "inputs": [inline("/opt/ref", "")],
    }
    look = "id -u; id -g; pwd; env | grep -v ^HOSTNAME= | sort; test $(hostname) = $HOSTNAME"
    install = setup(
        "mkdir /opt\n"
        'echo "$(id -u) $(pwd) $A $USED [$TOKEN$(cat token 2>&-)]" $(env | grep ^LR) > /opt/saw',
        name,
        env={"USED": "used", "LR": "1"},
    )
    plain = runs(look, {"image": name}, **given)
    built = runs(f"{look}; cat own /opt/saw", {"image": name}, install, **given)
    assert plain["stdout"].startswith("1234\n99\n/app\n"), plain
    assert built["stdout"] == f"{plain['stdout']}own\n0 /app image used []\n", built


@under("podman")
def test_steps_run_the_images_own_entrypoint_and_share_what_setup_made(runs):
    steps = [
        {"image": IMAGE, "argv": ["sh", "-c", "test ! -e /stamp && cat made"]},
        {"image": ENTRYPOINT_IMAGE, "argv": []},
        {"image": ENTRYPOINT_IMAGE, "argv": ["word"], "keep_entrypoint": True},
    ]
    install = setup(f"{STAMP}; echo made > made", ENTRYPOINT_IMAGE)
    given = data(inputs=[inline("a", "")])
    result = runs.agent.run(*steps, engine=runs.engine.name, data=given, **install)
    assert result["stdout"] == "made\nentrypoint default\nentrypoint word\n", result


@under("docker", "podman")
def test_no_other_user_gets_the_result_by_any_name(runs, under, registry):
    anns = runs("cat /stamp", spec=setup(STAMP))["stdout"]
    (name,) = results(under)
    id = under("image", "inspect", "--format={{.Id}}", name).strip().removeprefix("sha256:")
    store = image_store_for(under.name, under.directory)
    for reference in (name, id, id[:12], f"sha256:{id}"):
        assert store.find_setup(reference) and not store.find(reference)
    under("tag", name, alias := f"{registry.address}/never-pushed:1")
    named = runs("cat /stamp", {"image": alias})
    under("rmi", alias)
    assert (named["outcome"], named["stdout"]) == ("setup_failed", "")
    bobs = runs("cat /stamp", spec=setup(STAMP, user="bob"))["stdout"]
    assert anns and bobs and anns != bobs


@under("podman")
def test_a_failure_reaches_those_who_waited_and_is_then_tried_again(runs, under):
    install = setup(f"{STAMP}; until test -e /go; do sleep .05; done; cat /stamp; false; echo on")
    agent = runs.agent

    def fail(attempt):
        until(lambda: under("ps", "--quiet", f"--filter=name={attempt}-setup").strip())
        under("cp", __file__, f"dispatcher-{attempt}-setup:/go")

    runs.start("true", spec=install)
    first = runs.attempt
    agent.until(lambda: b"Running setup" in agent.logs["stderr"])
    runs.start("true", spec=install)
    agent.until(lambda: b"Waiting for another job" in agent.logs["stderr"])
    fail(first)
    both = [agent.result(), agent.result()]
    for result in both:
        assert (result["outcome"], result["own_setup_failed"]) == ("setup_failed", True)
        assert result["message"].startswith("Its setup exited with code 1.")
    lines = "".join(each["stderr"] for each in both).splitlines()
    stamps = [line for line in lines if not line.startswith("dispatcher: ")]
    assert len(stamps) == 2 and stamps[0] == stamps[1]

    runs.start("true", spec=install)
    fail(runs.attempt)
    assert stamps[0] not in agent.result()["stderr"]
    assert not results(under)


@under("docker", "podman")
def test_setup_is_bounded_in_time_and_memory(runs):
    late = runs("true", spec=setup("sleep 600", timeout=0.2))
    assert late["message"] == "Its setup ran past its limit of 0.2s; raise setup.timeout."
    greedy = runs("true", spec=setup("tail /dev/zero") | {"memory": 2**25})
    assert "ran out of memory, having asked for 32 MiB" in greedy["message"]
    assert late["outcome"] == greedy["outcome"] == "setup_failed"


@under("docker", "podman")
def test_a_cancel_or_a_crash_leaves_nothing_and_a_waiting_job_takes_over(runs, under):
    agent, install = runs.agent, setup("echo begun; sleep 600")
    runs.start("true", spec=install)
    first = runs.attempt
    agent.until(lambda: b"begun" in agent.logs["stderr"])
    runs.start("true", spec=install)
    agent.until(lambda: b"Waiting for another job" in agent.logs["stderr"])
    agent.send("stop", attempt=first)
    assert agent.next("ended")["outcome"] == "cancelled"

    agent.until(lambda: agent.logs["stderr"].count(b"begun") == 2)
    client, *_ = json.loads((agent.attempts / runs.attempt / "process.json").read_text())
    with open(f"/proc/{client}/stat") as status:
        supervisor = int(status.read().rpartition(")")[2].split()[1])
    os.kill(supervisor, signal.SIGKILL)
    assert agent.result()["outcome"] == "lost"
    assert not containers(under) and not results(under)


@under("docker", "podman")
def test_results_count_towards_the_cache_and_are_evicted(runs, under):
    for mark in ("old", "new"):
        install = setup(f"head -c 1000000 /dev/urandom > /{uuid.uuid4()}", mark=mark)
        assert runs("true", spec=install | {"cache_size": 1_500_000})["outcome"] == "succeeded"
    cached = [each["marks"] for each in runs.agent.heard if each["op"] == "cached"][-1]
    assert cached.keys() == {"new"} and 1_000_000 <= cached["new"] < 1_100_000
    assert len(results(under)) == 1


@under("docker")
def test_an_agent_that_is_not_root_runs_setup(unprivileged):
    install = setup("cp a /installed; mkdir -m 700 made; echo b > made/b")
    result = unprivileged("cat /installed made/b", spec=install, inputs=[inline("a", "a\n")])
    assert result["stdout"] == "a\nb\n", result
