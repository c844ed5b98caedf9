"""Upgrades from the last release, whose own code is run from this repository's history."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from dispatcher.agent.base import processes
from dispatcher.estimate.apps import AppHistory
from dispatcher.model.hardware import Host
from dispatcher.model.states import JobState
from dispatcher.store import encodings, formats, postgresql, sqlite
from dispatcher.store.history import Selection
from tests.support.daemon import DISPATCHER, THIS_MACHINE, local_pool, token_of, users
from tests.support.engines import IMAGE
from tests.support.postgresql import both_stores
from tests.support.system import ROOT, barrier, sh, until
from tests.support.world import cloud_pool

RELEASE = "d2e726f"
FORMAT_OF_RELEASE = "1"

CPU = {"cpus": 1, "memory": "8GiB", "price": 1}
TYPES = {
    "cpu": CPU,
    "slow": CPU | {"price": 2, "gpu": {"model": "T4"}},
    "fast": CPU | {"price": 3, "gpu": {"model": "A10G"}},
}
OPEN = {"aws": cloud_pool(TYPES)}
CLOSED = {"aws": cloud_pool(TYPES, max_workers=0)}

FILL_STORE = """
import json, sys
from dataclasses import asdict
from pathlib import Path

from dispatcher.core import events
from dispatcher.model.spec import JobSpec
from dispatcher.store.history import Selection
from tests.support.world import World

directory, database, open_pools, closed_pools = json.loads(sys.argv[1])
world = World(Path(directory), open_pools, {}, database)


def submit(count=1, after=None, **job):
    spec = JobSpec(image="registry.invalid/app", spot="never", **job)
    new = events.NewJob.of(spec, 0 if after else None, world.now)
    gates, earlier = ([[after]], {after: world.job(after).state}) if after else ([], {})
    return world.send(events.Submitted("admin", [new] * count, gates=gates, earlier=earlier)).jobs


def run(seconds_by_type, **job):
    (id,) = submit(**job)
    (worker,) = world.boot()
    attempt = world.attempt(id)
    world.now += seconds_by_type[attempt.instance_type]
    world.end(id)
    world.advance(600, step=300)
    return attempt.shape, worker.host


# `fold` is much faster on one GPU model. `even` differs by no more than its jobs do.
GPU, hosts, shapes = {"gpu": 1}, {}, {}
for number in range(12):
    shapes["fold"], host = run({"slow": 8000, "fast": 1000}, app="fold", resources=GPU)
    hosts[host.type] = host
for seconds in (1000, 1500, 700, 1100, 800, 1400):
    shapes["even"], _ = run({"slow": seconds, "fast": seconds}, app="even", resources=GPU)

# The launch of a trial stores the speeds of an app that has no finished job.
untried = submit(40, app="untried", resources=GPU)
world.send(events.Cancelled(untried))
world.advance(1200, step=300)

world.restart(closed_pools)
variants = [{"name": "cpu"}, {"name": "gpu", "speed": 1.5, "resources": GPU}]
either = {"expected_runtime": "1h", "variants": variants}
submit(name="learned", app="fold", resources=GPU)
submit(name="variants", labels={"grant": "r01"}, **either)
submit(name="deadline", deadline="50m", **either)
(parent,) = submit(name="time", optimize="time", **either)
submit(name="dependent", after=parent, retries=2, priority=300)

speeds = world.store.load().speeds
report = {
    "now": world.now,
    "jobs": [asdict(job) for job in world.history.jobs(Selection(), limit=1000)],
    "counts": {app: each.count for app, each in speeds.items()},
    "hosts": {name: [host.cpu, host.gpu, host.type] for name, host in hosts.items()},
    "slowness": {
        app: {name: speeds[app].estimate(shape, host) for name, host in hosts.items()}
        for app, shape in shapes.items()
    },
    "sources": [
        module.__file__
        for name, module in sys.modules.items()
        if name.partition(".")[0] in ("dispatcher", "drivers")
    ],
}
world.close()
Path(directory, "report.json").write_text(json.dumps(report))
"""
"""A script for the release's code, which fills a store and reports what the store holds."""

RENAMED = {"due": "deadline", "hurried": "optimize_time", "overtime": "extra_grace"}
RENAMED |= {"apart": "anti_affinity", "like": "same_as"}
"""The fields of a shape that have had other names since the release."""

NOT_STORED = {"stake", "over_budget", "pace"}
"""The fields of an attempt that the release kept only in memory."""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A function that gives the `subprocess` options with which Python imports the release."""
    git = ["git", "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", f"{RELEASE}^{{commit}}"], check=False).returncode:
        pytest.skip(f"git does not have the released commit {RELEASE}; fetch the whole history")
    directory = tmp_path_factory.mktemp("release")
    sh(*git, "archive", "--output", directory / "release.tar", RELEASE)
    sh("tar", "-xf", "release.tar", cwd=directory)
    return lambda: {"cwd": directory, "env": os.environ | {"PYTHONPATH": str(directory)}}


def format_of(state_dir, database):
    opened = postgresql.connect(database) if database else sqlite.reading(state_dir / "store.db")
    with opened as engine, engine.begin() as db:
        return formats.format_of(db, "the store")


def assert_kept(old, new, path=""):
    """Check that every value in the release's JSON is in today's, which may have more keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            if key not in NOT_STORED:
                assert_kept(value, new[RENAMED.get(key, key)], f"{path}.{key}")
    elif isinstance(old, list):
        for index, (one, other) in enumerate(zip(old, new, strict=True)):
            assert_kept(one, other, f"{path}[{index}]")
    else:
        assert old == new, path


@both_stores
def test_a_released_store_keeps_its_queue_its_history_and_its_speeds(
    release, make_world, tmp_path, database
):
    arguments = json.dumps([str(tmp_path), database, OPEN, CLOSED])
    sh(sys.executable, "-c", FILL_STORE, arguments, **release())
    old = SimpleNamespace(**json.loads((tmp_path / "report.json").read_text()))
    assert all(path.startswith(f"{release()['cwd']}/") for path in old.sources)
    assert format_of(tmp_path / "state", database) == FORMAT_OF_RELEASE
    assert old.counts == {"fold": 12, "even": 6, "untried": 0}

    world = make_world(CLOSED)
    world.now = old.now
    world.restart()

    records = world.history.jobs(Selection(), limit=1000)
    assert_kept(old.jobs, [asdict(job) for job in records])
    apps = world.store.load().apps
    assert {app: each.speeds.count for app, each in apps.items()} == old.counts
    shapes = {job.app: job.attempts[0].shape for job in records if job.attempts}
    for app, by_type in old.slowness.items():
        for name, slowness in by_type.items():
            assert apps[app].speeds.raw_slowness(shapes[app], Host(*old.hosts[name])) == slowness
    assert apps["fold"].speeds.models_differ("gpu", "default")
    assert not apps["even"].speeds.models_differ("gpu", "default")
    assert encodings.dump_app(apps["untried"]) == encodings.dump_app(AppHistory())

    queued = {job.name: job.id for job in records if job.state is JobState.QUEUED}
    best = world.projections(world.state.jobs.container_of[queued["learned"]].shape)[0]
    assert best.projected_runtime == pytest.approx(1000, rel=0.15)
    world.reload(OPEN)
    world.boot()
    attempts = {name: world.job(id).attempts for name, id in queued.items()}
    placed = {name: [(a.variant, a.instance_type) for a in each] for name, each in attempts.items()}
    assert placed == {
        "learned": [("default", "fast")],
        "variants": [("cpu", "cpu")],
        "deadline": [("gpu", "slow")],
        "time": [("gpu", "slow")],
        "dependent": [],
    }
    world.end(queued["time"])
    world.boot()
    dependent = world.state.jobs.container_of[queued["dependent"]]
    assert (dependent.state, dependent.priority, dependent.retries) == (JobState.RUNNING, 300, 2)


def test_a_process_that_the_released_daemon_started_finishes_under_todays(
    release, serve, tmp_path, database
):
    (root := tmp_path / "data").mkdir()
    daemon = serve(THIS_MACHINE | {"storage": {"file_roots": [str(root)]}}, **release())
    script = f"""
        echo $$ >>{tmp_path}/starts; echo before | tee result; echo warning >&2
        {barrier(tmp_path / "stopped")}
        echo between | tee -a result; touch {tmp_path}/went-on
        {barrier(tmp_path / "upgraded")}
        echo after | tee -a result
    """
    id = daemon.submit(script, outputs=[{"path": "result", "url": f"{root}/result"}])
    daemon.printed(id, "before")
    assert daemon.stop() == 0
    assert format_of(daemon.state_dir, database) == FORMAT_OF_RELEASE

    (tmp_path / "stopped").touch()
    until((tmp_path / "went-on").exists)
    daemon.start()
    assert format_of(daemon.state_dir, database) == formats.latest()
    daemon.printed(id, "between")
    assert daemon.client.job(id)["state"] == "running"
    (tmp_path / "upgraded").touch()

    job = daemon.ended(id)
    assert job["state"] == "succeeded", job
    assert len(job["attempts"]) == len((tmp_path / "starts").read_text().split()) == 1
    assert daemon.client.logs(id) == (root / "result").read_bytes() == b"before\nbetween\nafter\n"
    assert daemon.client.logs(id, "stderr") == b"warning\n"
    assert daemon.run("echo new")["stdout"] == "new\n"


@both_stores
def test_a_users_batch_goes_through_the_upgrade_whole(
    release, podman, serve, tmp_path, monkeypatch
):
    for name, value in podman.env.items():
        monkeypatch.setenv(name, value)
    (root := tmp_path / "data").mkdir()
    (gates := tmp_path / "gates").mkdir()
    (root / "seed").write_text("seed\n")
    pool = local_pool({"two": {"cpus": 2, "memory": "8GiB", "price": 36}}, max_workers=1)
    volume = {"path": str(gates), "read_only": False}
    pool |= {"allow_processes": ["ann"], "engine": "podman", "volumes": {"gates": volume}}
    account = {"budget": {"amount": 500}, "default_max_runtime": "1h"}
    config = {
        "pools": {"paid": pool},
        "storage": {"file_roots": [str(root)]},
        "users": users(tmp_path, ann=account),
    }
    daemon = serve(config, **release())

    def submit(name, script, **job):
        job |= {"command": ["sh", "-c", f"({script}) | tee result"], "name": name}
        job |= {"outputs": [{"path": "result", "url": f"{root}/{name}"}]}
        return daemon.client_for(token_of("ann")).submit(job).ids[0]

    def step(name, gate, place=gates, **job):
        script = f"echo {name} >>{place}/starts; echo before; {barrier(place / gate)}; echo after"
        return submit(name, script, **job)

    reusable = {"reuse": True, "inputs": [{"url": f"{root}/seed", "path": "seed"}]}
    copying = f"echo first >>{gates}/starts; cat seed"
    ids = {"first": submit("first", copying, **reusable)}
    daemon.ended(ids["first"])
    in_container = {"place": Path("/gates"), "image": IMAGE, "volumes": {"gates": "/gates"}}
    ids["process"] = step("process", "stopped")
    ids["container"] = step("container", "upgraded", **in_container)
    for name in ("process", "container"):
        daemon.printed(ids[name], "before")
    ids["queued"] = step("queued", "upgraded", **in_container)
    reads = [{"url": f"{root}/container", "path": "in"}]
    ids["dependent"] = submit("dependent", "cat in", after=[ids["container"]], inputs=reads)
    cost_of_first = daemon.client.job(ids["first"])["cost"]
    assert daemon.stop() == 0
    (gates / "stopped").touch()

    # These are the grants that the changelog asks for.
    config["storage"]["users"] = {"write": [f"{root}/"]}
    config["users"]["ann"] |= {"uid": 1204, "gid": 1200}
    volume["users"] = ["*"]
    (gates / "starts").chmod(0o666)
    daemon.configure(config)
    daemon.start()
    daemon.ended(ids["process"])
    assert daemon.client.job(ids["container"])["state"] == "running"
    (gates / "upgraded").touch()

    ids["again"] = submit("again", copying, **reusable)
    jobs = {name: daemon.ended(id) for name, id in ids.items()}
    for name, job in jobs.items():
        expected = b"seed\n" if name in ("first", "again") else b"before\nafter\n"
        assert (job["state"], len(job["attempts"])) == ("succeeded", 1), job
        assert daemon.client.logs(job["id"]) == (root / name).read_bytes() == expected
    started = sorted((gates / "starts").read_text().split())
    assert started == ["container", "first", "process", "queued"]
    assert (jobs["again"]["reused"], jobs["again"]["cost"]) == (True, 0)
    assert jobs["first"]["cost"] == cost_of_first > 0
    yesterday = datetime.now(UTC).date() - timedelta(days=1)
    spending = daemon.client.cost(user="ann", since=yesterday.isoformat())["total"]
    assert spending["work"] == pytest.approx(sum(job["cost"] for job in jobs.values()), abs=1e-5)


def test_the_release_takes_back_a_worker_that_has_todays_attempts(release, serve, tmp_path):
    daemon = serve(THIS_MACHINE, **release())
    before = daemon.run("echo before")["id"]
    assert daemon.stop() == 0
    daemon.start()
    script = f"echo $$ >>{tmp_path}/pids; echo up; {barrier(tmp_path / 'stopped')}"
    for each in script, f"{script}; exec sleep 600":
        daemon.printed(daemon.submit(each, resources={"cpus": 0.1}), "up")
    assert daemon.stop() == 0
    (tmp_path / "stopped").touch()

    copy = daemon.state_dir / "store.db.format-1"
    restore = [*DISPATCHER, "restore", "--config", daemon.config_file, copy]
    subprocess.run(restore, check=True, **release())
    daemon.start(**release())

    assert daemon.client.job(before)["state"] == "succeeded"
    assert daemon.run("echo after")["stdout"] == "after\n"
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    until(lambda: all(map(processes.has_ended, pids)))
    assert daemon.run("echo again")["stdout"] == "again\n"
    assert [worker["state"] for worker in daemon.client.workers()] == ["ready"]
