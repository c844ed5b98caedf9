import contextlib
import signal
import socket
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from dispatcher.client import ApiError
from tests.support.daemon import THIS_MACHINE, cli, local_pool
from tests.support.engines import IMAGE
from tests.support.postgresql import only_sqlite
from tests.support.system import barrier, free_port, until


@only_sqlite
def test_a_second_daemon_on_the_same_store_is_refused(serve):
    daemon = serve()
    second = cli("serve", "--config", daemon.config_file)
    assert second.returncode == 1
    assert f"another dispatcher (process {daemon.process.pid}) is using" in second.stderr
    assert daemon.run("true")["state"] == "succeeded"


def test_a_port_in_use_gets_a_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (tmp_path / "c.yaml").write_text(f"listen: 127.0.0.1:{taken.getsockname()[1]}")
        done = cli("serve", "--config", tmp_path / "c.yaml")
    assert done.returncode == 1
    assert "Address already in use; change listen" in done.stderr


@only_sqlite
def test_its_secrets_are_for_its_own_user_and_stay_out_of_the_log(serve):
    daemon = serve(umask=0)
    daemon.run("true", env={"KEY": "hunter2"})
    for name in ("token", "store.db", "store.db-wal"):
        assert stat.S_IMODE((daemon.state_dir / name).stat().st_mode) == 0o600
    assert daemon.log("attempt ended")
    assert not any(secret in daemon.log_file.read_text() for secret in (daemon.token, "hunter2"))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_loses_and_repeats_nothing_and_clients_ride_it_out(serve, tmp_path, how):
    one_slot = local_pool({"t": {"cpus": 1, "memory": "2GiB"}}, max_workers=1)
    daemon = serve({"listen": f"127.0.0.1:{free_port()}", "pools": {"p": one_slot}})
    runs, go, done = tmp_path / "runs", tmp_path / "go", tmp_path / "done"
    running = daemon.submit(f"echo >>{runs}; echo before; {barrier(go)}; echo after; touch {done}")
    queued = daemon.submit("true")
    follower = daemon.client.stream_logs(running)
    assert next(follower) == b"before\n"

    with ThreadPoolExecutor() as pool:
        rest = pool.submit(b"".join, follower)
        waiter = pool.submit(daemon.client.wait, ids=[running, queued], timeout=120)
        assert daemon.stop(how) == (0 if how == signal.SIGTERM else -how)
        go.touch()
        until(done.exists)
        daemon.start()
        assert (rest.result(), waiter.result()["succeeded"]) == (b"after\n", 2)
    assert runs.read_text() == "\n"


def test_a_reload_takes_a_good_config_and_keeps_the_old_one_for_a_bad(serve):
    def pools(cpus):
        return {"pools": {"p": local_pool({"t": {"cpus": cpus, "memory": "2GiB"}})}}

    daemon = serve(pools(1))
    with pytest.raises(ApiError, match="has 1 CPU; the job needs 2"):
        daemon.submit("true", resources={"cpus": 2})

    daemon.configure(pools(2))
    assert daemon.reload()["event"] == "config reloaded"
    daemon.configure(pools("many"))
    assert "pools.p.instance_types.t.cpus: 'many' is not a number" in daemon.reload()["error"]
    daemon.configure({**pools(1), "listen": "127.0.0.1:1"})
    assert "listen: changing this takes a restart" in daemon.reload()["error"]

    assert daemon.run("true", resources={"cpus": 2})["state"] == "succeeded"
    assert daemon.metric("config_reloads_total", result="refused") == 2


def test_default_max_runtime_stops_a_job_that_sets_none(serve):
    daemon = serve({**THIS_MACHINE, "scheduling": {"default_max_runtime": "0.2s"}})
    assert daemon.run("sleep 1000")["reason"]["code"] == "timed_out"
    assert daemon.run("sleep 0.5", max_runtime="1h")["state"] == "succeeded"


def test_this_machines_gpus_are_measured_before_the_first_job_is_judged(nvidia, serve):
    uuids = nvidia.install(2)
    nvidia.fail(0, memory=15)
    daemon = serve()
    with pytest.raises(ApiError, match=r"has 1 working GPU .*GPU is lost"):
        daemon.submit("true", resources={"gpu": 2})
    assert (
        daemon.run("echo $CUDA_VISIBLE_DEVICES", resources={"gpu": 1})["stdout"] == f"{uuids[1]}\n"
    )
    assert daemon.run("echo ${CUDA_VISIBLE_DEVICES-unset}")["stdout"] == "\n"
    assert [gpu["healthy"] for gpu in daemon.client.workers()[0]["gpus"]] == [False, True]
    assert daemon.metric("gpus", model="NVIDIA A10G", state="faulty") == 1


def test_jobs_lists_the_part_of_a_gpu_that_a_job_held(nvidia, serve):
    nvidia.install(1)
    daemon = serve()
    for gpus in 0.5, 1:
        daemon.run("true", resources={"gpu": gpus})
    header, *rows = map(str.split, daemon.cli("jobs").stdout.splitlines())
    assert sorted(row[header.index("GPUS")] for row in rows) == ["0.5", "1"]


def test_a_pool_runs_images_under_the_engine_that_it_names(podman, docker, serve, monkeypatch):
    for name, value in (podman.env | docker.env).items():
        monkeypatch.setenv(name, value)
    daemon = serve({"pools": {"here": {"driver": "local", "engine": "podman"}}})
    assert daemon.run("echo $container", image=IMAGE)["stdout"] == "podman\n"
    with pytest.raises(ApiError, match="allow_processes: true in pool here"):
        daemon.submit("true")


@only_sqlite
def test_a_failed_commit_accepts_nothing_and_the_daemon_recovers_by_itself(serve, tmp_path):
    daemon = serve()
    running = daemon.submit(f"echo up; {barrier(tmp_path / 'go')}")
    daemon.printed(running, "up")
    store = sqlite3.connect(daemon.state_dir / "store.db", isolation_level=None)
    store.execute(
        "CREATE TRIGGER t BEFORE UPDATE ON identity BEGIN SELECT RAISE(FAIL, 'full'); END"
    )

    with pytest.raises(ApiError, match="the store failed: full"):
        daemon.submit(f"touch {tmp_path}/ran")
    assert [daemon.http("GET", path).status for path in ("/readyz", "/healthz")] == [503, 200]
    (tmp_path / "go").touch()
    store.execute("DROP TRIGGER t")
    store.close()

    assert [attempt["outcome"] for attempt in daemon.ended(running)["attempts"]] == ["succeeded"]
    assert daemon.client.counts().total() == 1
    assert not (tmp_path / "ran").exists()


@only_sqlite
def test_the_watchdog_is_fed_only_while_the_loop_turns(serve, monkeypatch):
    """A commit that waits for a lock stops the loop, though the daemon still answers requests."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + systemd.getsockname()[1:].decode())
        daemon = serve()
        assert systemd.recv(100).startswith(b"READY=1")
        daemon.run("true")

        def fed():
            systemd.settimeout(2)
            with contextlib.suppress(TimeoutError):
                return systemd.recv(100) == b"WATCHDOG=1"

        store = sqlite3.connect(daemon.state_dir / "store.db", isolation_level=None)
        with ThreadPoolExecutor() as pool:
            store.execute("BEGIN IMMEDIATE")
            pool.submit(daemon.submit, "true")
            until(lambda: not fed())
            assert daemon.http("GET", "/metrics").status == 200
            store.close()
        until(fed)
