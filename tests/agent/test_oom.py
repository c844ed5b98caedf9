"""A job has run out of memory if the kernel killed any of its processes, and only then."""

import contextlib
import os
import re
import shutil
import uuid
from pathlib import Path
from unittest.mock import Mock

import pytest

from dispatcher.agent.engine.docker import Docker
from dispatcher.agent.supervisor import kernel_log, oom
from dispatcher.agent.supervisor.sampling import memory_cgroup
from dispatcher.agent.supervisor.usage import UsageMeter
from tests.support.engines import IMAGE
from tests.support.system import lacking, until

LIMIT = {"memory": 32 * 2**20}
PIPE = "dd bs=48M count=1 </dev/zero | wc -c >n"
"""A pipeline whose first stage exceeds `LIMIT`, and which still exits with 0."""
engines = pytest.mark.parametrize(
    ("under", "any_runs"),
    [("docker", "root"), ("docker", "unprivileged"), ("podman", "root")],
    indirect=True,
)


@engines
def test_a_pipe_whose_first_stage_is_killed_publishes_nothing(any_runs, daemon):
    result = any_runs(PIPE, spec=LIMIT, outputs=["n"])
    assert (result["outcome"], daemon.uploaded()) == ("out_of_memory", {})
    assert result["usage"]["memory"] >= LIMIT["memory"]


@pytest.mark.parametrize(("under", "any_runs"), [("docker", "unprivileged")], indirect=True)
def test_a_job_that_hangs_once_its_worker_process_is_killed_is_stopped(any_runs):
    result = any_runs(f"cd /tmp; {PIPE}; sleep 1000", spec=LIMIT)
    assert result["outcome"] == "out_of_memory"


@pytest.mark.parametrize("under", ["docker", "podman"], indirect=True)
def test_a_job_may_opt_out_and_then_its_exit_code_decides(runs):
    spec = LIMIT | {"tolerate_oom": True}
    assert runs(f"cd /tmp; {PIPE}; sleep 1", spec=spec)["outcome"] == "succeeded"
    assert runs(f"cd /tmp; {PIPE}; exit 1", spec=spec)["outcome"] == "out_of_memory"


@pytest.mark.parametrize("under", [None, "docker", "podman", "apptainer"], indirect=True)
def test_a_neighbours_kill_is_not_held_against_a_job(runs, podman, tmp_path):
    (barrier := tmp_path / "gate").mkdir()
    volumes = [{"source": str(barrier), "target": "gate", "read_only": False}]
    runs.start("echo ready; until [ -e gate/open ]; do sleep 0.05; done; exit 137", volumes=volumes)
    runs.agent.line()
    greedy = "dd bs=48M count=1 </dev/zero >/dev/null; echo $?"
    options = "--rm", "--memory=32m", "--memory-swap=32m", "localhost/busybox:test"
    assert podman("run", *options, "sh", "-c", greedy, cwd=tmp_path) == "137\n"
    (barrier / "open").touch()
    assert runs.agent.result()["outcome"] == "failed"


def logged_kill(cgroup, scope="global_oom", microseconds=0):
    victim = f"task_memcg={cgroup},task=dd,pid=7,uid=0"
    return f"6,1,{microseconds},-;oom-kill:mems_allowed=0,{scope},{victim}\n"


@pytest.mark.parametrize(
    ("cgroup_is_there", "logged", "in_doubt"),
    [(False, "", True), (True, "", False), (False, logged_kill("/another"), False)],
)
def test_a_kill_as_a_container_ends_is_in_doubt_unless_something_says_whose_it_was(
    tmp_path, monkeypatch, cgroup_is_there, logged, in_doubt
):
    monkeypatch.setattr(oom, "_ONLY_IN_CGROUP_V2", tmp_path)
    monkeypatch.setattr(kernel_log, "_KERNEL_LOG", tmp_path / "kmsg")
    monkeypatch.setattr(oom.processes, "oom_kills", Mock(side_effect=[7, 7, 8]))
    if cgroup_is_there:
        (tmp_path / "memory.events").write_text("oom 0\noom_kill 0\n")
    (tmp_path / "kmsg").touch()
    meter = UsageMeter()
    meter.memory_cgroup = lambda: str(tmp_path)
    detector = oom.OomDetector(meter, "container", None)
    assert not (detector.check(ended=True) or detector.is_in_doubt())
    (tmp_path / "kmsg").write_text(logged)
    assert (detector.check(ended=True), detector.is_in_doubt()) == (False, in_doubt)
    assert detector.may_have_killed() == in_doubt


def test_the_kernels_log_is_read_by_position_whatever_its_clock_says(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_log, "_KERNEL_LOG", tmp_path / "kmsg")
    (tmp_path / "kmsg").write_text(logged_kill("/earlier", microseconds=10**15))
    log = kernel_log.KernelLog()
    with (tmp_path / "kmsg").open("a") as kernel:
        print(logged_kill("/later", microseconds=0), file=kernel, flush=True)
        assert [kill.cgroup for kill in log.kills()] == ["/later"]


def test_a_kill_that_docker_heard_of_only_after_the_exit_is_found(docker, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", docker.env["DOCKER_HOST"])
    engine = Docker.detect()
    for script, was_killed in [(f"cd /tmp; {PIPE}; sleep 1", True), ("true", False)]:
        id = docker(
            "create", "--memory=32m", "--memory-swap=32m", IMAGE, "sh", "-c", script
        ).strip()
        docker("start", "--attach", id)
        details = engine.inspect(id)
        docker("rm", id)
        details["State"]["OOMKilled"] = False
        assert engine.saw_oom_kill(details, tmp_path) == was_killed


def test_the_cgroup_of_a_process_that_has_ended_does_not_clear_a_job(tmp_path, monkeypatch):
    """Under cgroup v1 an ended process shows in the root cgroup, which counts no kill."""
    (tmp_path / "memory.oom_control").write_text("oom_kill_disable 0\nunder_oom 0\noom_kill 0\n")
    monkeypatch.setattr(kernel_log, "_KERNEL_LOG", tmp_path / "kmsg")
    monkeypatch.setattr(oom, "_shared_cgroup", lambda: str(tmp_path / "agent"))
    monkeypatch.setattr(oom, "memory_cgroup", lambda pid: str(tmp_path))
    monkeypatch.setattr(oom.processes, "descendants", lambda pid: [pid])
    monkeypatch.setattr(oom.processes, "oom_kills", Mock(side_effect=[7, 8]))
    detector = oom.OomDetector(UsageMeter(), None, 2**30)
    assert (detector.check(ended=True), detector.is_in_doubt()) == (False, True)


@pytest.mark.parametrize(
    ("scope", "at_own_limit"),
    [("oom_memcg=/pod/c1", True), ("oom_memcg=/pod", False), ("global_oom", False)],
)
def test_a_kill_for_a_shortage_outside_the_container_is_not_at_its_limit(
    tmp_path, monkeypatch, scope, at_own_limit
):
    (tmp_path / "kmsg").touch()
    monkeypatch.setattr(kernel_log, "_KERNEL_LOG", tmp_path / "kmsg")
    detector = oom.OomDetector(UsageMeter(), "c1", None)
    (tmp_path / "kmsg").write_text(logged_kill("/pod/c1", scope))
    assert detector.was_at_own_limit() == at_own_limit


@pytest.fixture
def memory_limited_launcher():
    """A launcher for an agent that shares 200 MiB with its jobs, as under a unit's MemoryMax."""
    own = Path(memory_cgroup(os.getpid()))
    if not (own / "memory.limit_in_bytes").exists():
        own = Path("/sys/fs/cgroup")
    try:
        (cgroup := own / f"test-{uuid.uuid4().hex}").mkdir()
    except OSError:
        lacking("root, to make a cgroup")
    size = str(200 * 2**20)
    settings = {"limit_in_bytes": size, "swappiness": "0", "max": size, "swap.max": "0"}
    for name, value in settings.items():
        if (file := cgroup / f"memory.{name}").exists():
            file.write_text(value)
    yield ["sh", "-c", f'echo $$ >{cgroup}/cgroup.procs; exec "$@"', "sh"]

    def removed():
        with contextlib.suppress(OSError):  # The agent's processes are still forking and exiting.
            for pid in (cgroup / "cgroup.procs").read_text().split():
                Path(cgroup.parent, "cgroup.procs").write_text(pid)
            cgroup.rmdir()
            return True

    until(removed)


@pytest.mark.parametrize("under", [None, "apptainer"], indirect=True)
@pytest.mark.parametrize("reads_the_kernels_log", [True, False])
def test_an_oom_kill_is_detected_in_a_job_without_a_cgroup_of_its_own(
    memory_limited_launcher, new_runs, daemon, reads_the_kernels_log
):
    no_kmsg = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount --bind /dev/null /dev/kmsg; exec "$@"',
        "sh",
    ]
    runs = new_runs(launcher=memory_limited_launcher + ([] if reads_the_kernels_log else no_kmsg))
    result = runs(PIPE.replace("48M", "400M"), outputs=["n"])
    assert (result["outcome"], daemon.uploaded()) == ("out_of_memory", {})


@pytest.mark.parametrize("under", ["apptainer"], indirect=True)
def test_an_oom_kill_is_detected_under_apptainers_own_limit(under, new_runs, daemon, tmp_path):
    """Without systemd, Apptainer sets a limit only if its config says so, which `-c` can name."""
    real = Path(shutil.which("apptainer"))
    config = (real.parents[1] / "etc/apptainer/apptainer.conf").read_text()
    (tmp_path / "conf").write_text(
        re.sub(r"(?m)^systemd cgroups.*", "systemd cgroups = no", config)
    )
    (wrapper := tmp_path / "apptainer").write_text(
        f'#!/bin/sh\nexec {real} -c {tmp_path}/conf "$@"'
    )
    wrapper.chmod(0o755)
    runs = new_runs(launcher=["env", f"PATH={tmp_path}:{os.environ['PATH']}"])
    pipe, spec = PIPE.replace("48M", "200M"), {"memory": 128 * 2**20}

    # Its cgroup may be gone before it can be read. The daemon then runs the job again.
    result = runs(pipe, spec=spec, outputs=["n"])
    assert result["outcome"] == "out_of_memory" or result["blameless"]
    assert daemon.uploaded() == {}

    result = runs(f"{pipe}; sleep 1000", spec=spec, outputs=["n"])
    assert (result["outcome"], daemon.uploaded()) == ("out_of_memory", {})
    assert result["usage"]["memory"] >= spec["memory"]
