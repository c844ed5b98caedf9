"""Gangs on the real daemon: what ranks see, whose files are kept, and what their user is shown."""

import json
import signal

import pytest

from tests.support.daemon import Daemon, local_pool
from tests.support.system import barrier, until

RANK = "$DISPATCHER_NODE_RANK"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gangs")
    (directory / "data").mkdir()
    pool = local_pool({"one": {"cpus": 1, "memory": "4GiB", "price": 1}}, min_workers=2)
    config = {"pools": {"here": pool | {"max_workers": 2}}, "storage": {"file_roots": ["data"]}}
    shared = Daemon(directory, config).start()
    shared.root = directory / "data"
    yield shared
    shared.clean_up()


def files(directory):
    found = (each for each in directory.rglob("*") if each.is_file())
    return {str(each.relative_to(directory)): each.read_text().strip() for each in found}


def phases(daemon, id):
    return [each["phase"] for each in daemon.client.job(id)["attempts"]]


def test_ranks_know_their_places_and_each_output_comes_from_its_own(daemon, tmp_path):
    said = "$DISPATCHER_NODES $PET_NODE_RANK $DISPATCHER_NODE_ADDRESSES $MASTER_ADDR:$MASTER_PORT"
    write = f"for file in first second logs/log saved/state; do echo {RANK} >$file; done"
    outputs = [{"path": "first"}, {"path": "second", "rank": 1}, {"path": "logs/", "rank": "all"}]
    job = daemon.run(
        f"echo {said}; {write}", nodes=2, outputs=outputs, checkpoint={"path": "saved/"}
    )
    second = daemon.cli("logs", job["id"], "--rank", 1)

    assert job["state"] == "succeeded"
    assert job["stdout"].startswith("2 0 127.0.0.1,127.0.0.1 127.0.0.1:2") and not job["stderr"]
    assert second.stdout == job["stdout"].replace("2 0", "2 1")
    assert not second.stderr
    assert not daemon.client.job_files(job["id"], checkpoint=True)
    assert daemon.http("GET", f"/api/v1/jobs/{job['id']}/logs?rank=2").status == 404
    daemon.client.download_job(job["id"], tmp_path / "back")
    assert files(tmp_path / "back") == {
        "first": "0",
        "second": "1",
        "logs/rank-0/log": "0",
        "logs/rank-1/log": "1",
    }
    assert "1 rank 1" in daemon.cli("show", job["id"]).stdout
    assert f"{job['attempts'][0]['worker']}+1" in daemon.cli("jobs", job["id"]).stdout
    header, row = daemon.client.workload(ids=[job["id"]]).splitlines()
    assert header.endswith(",nodes") and row.endswith(",2")


def test_an_ended_ranks_uploads_outlast_a_restart_and_rank_0_needs_none(daemon, tmp_path):
    script = f"echo {RANK} >out; [ {RANK} = 1 ] || {barrier(tmp_path / 'go')}"
    output = {"path": "out", "rank": 1, "url": f"file://{daemon.root}/late/out"}
    id = daemon.submit(script, nodes=2, outputs=[output])
    until(lambda: phases(daemon, id) == ["run", "vote"])
    refused = daemon.cli("exec", id, "--rank", 1, "--", "true")
    assert "has ended" in refused.stderr
    daemon.stop(signal.SIGKILL)
    daemon.start()
    (tmp_path / "go").touch()

    assert daemon.ended(id)["state"] == "succeeded"
    assert files(daemon.root / "late") == {"out": "1"}


def test_a_restarted_gang_resumes_from_its_save_and_drops_its_uploads(daemon, tmp_path):
    script = f"""
        cat saved/state; echo {RANK} >saved/state; echo $DISPATCHER_ATTEMPT >out/$DISPATCHER_ATTEMPT
        [ {RANK}$DISPATCHER_ATTEMPT != 01 ] || {{ {barrier(tmp_path / "go")}; exit 1; }}
    """
    output = {"path": "out/", "rank": "all", "url": f"file://{daemon.root}/again/"}
    id = daemon.submit(script, nodes=2, retries=1, outputs=[output], checkpoint={"path": "saved/"})
    until(lambda: phases(daemon, id) == ["run", "vote"])
    (tmp_path / "go").touch()

    assert daemon.ended(id)["state"] == "succeeded"
    assert [daemon.client.logs(id, rank=rank) for rank in (0, 1)] == [b"0\n", b"1\n"]
    until(lambda: files(daemon.root / "again") == {"rank-0/2": "2", "rank-1/2": "2"})


def test_a_failed_gang_publishes_only_what_is_always_wanted(daemon, tmp_path):
    script = f"""
        echo {RANK} | tee model >logs/log
        [ {RANK} = 0 ] || {{ {barrier(tmp_path / "go")}; exit 3; }}
    """
    url = f"file://{daemon.root}/failed"
    outputs = [{"path": "model", "url": f"{url}/model"}]
    outputs.append({"path": "logs/", "url": f"{url}/", "rank": "all", "when": "always"})
    id = daemon.submit(script, nodes=2, outputs=outputs)
    until(lambda: phases(daemon, id) == ["vote", "run"])
    assert daemon.cli("exec", "--rank", 1, id, "--", "cat", "model").stdout == "1\n"
    (tmp_path / "go").touch()

    assert daemon.ended(id)["reason"]["message"] == "Rank 1: It exited with code 3."
    until(lambda: files(daemon.root / "failed") == {"rank-0/log": "0", "rank-1/log": "1"})


def test_two_ranks_that_write_one_url_lose_neither_file(daemon):
    url = f"file://{daemon.root}/clash/out"
    outputs = [{"path": "a", "url": url}, {"path": "b", "url": url, "rank": 1}]
    job = daemon.run(f"echo {RANK} | tee a >b", nodes=2, outputs=outputs)
    assert job["reason"]["code"] == "output_conflict"
    assert sorted(files(daemon.root / "clash").values()) == ["0", "1"]


def test_run_follows_rank_0_and_shows_the_rank_that_failed(daemon, tmp_path):
    mark = tmp_path / "said"
    script = f"""
        [ {RANK} = 1 ] || {{ echo leading; touch {mark}; exec sleep 600; }}
        {barrier(mark)}; rm {mark}; echo loss is NaN >&2; exit 3
    """
    done = daemon.cli("run", "--nodes", 2, "--retries", 1, "--", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (3, "leading\n" * 2)
    assert done.stderr.count("the last lines of rank 1's stderr:\nloss is NaN\n") == 2
    assert "Rank 1: It exited with code 3. Attempt 2 follows." in done.stderr


def test_one_node_is_a_gang_of_one(daemon):
    job = daemon.run(f"echo $DISPATCHER_NODES {RANK} $MASTER_ADDR", nodes=1)
    assert job["stdout"] == "1 0 127.0.0.1\n"


@pytest.mark.parametrize(
    ("output", "why"),
    [
        ({"path": "a", "rank": 2}, "the last rank is 1"),
        ({"path": "a", "rank": "last"}, "is not a rank"),
        ({"path": "a", "rank": "all"}, "a directory or a pattern"),
    ],
)
def test_an_output_from_no_rank_is_refused(daemon, output, why):
    job = {"command": ["true"], "nodes": 2, "outputs": [output]}
    assert why in json.dumps(daemon.http("POST", "/api/v1/jobs", job).json)


def test_a_rank_that_fails_on_a_checkpoint_sends_the_gang_to_the_save_before(daemon, tmp_path):
    ready = tmp_path / "ready"
    script = f"""
        case {RANK}-$DISPATCHER_ATTEMPT-$(cat saved/state) in
        0-1-) echo good >saved/state; exit 1 ;;
        0-2-good) echo broken >saved/state; exit 1 ;;
        0-?-broken) echo resuming >>saved/state; touch {ready}; exec sleep 600 ;;
        1-?-broken) {barrier(ready)}; exit 2 ;;
        *) cat saved/state; : ;;
        esac
    """
    job = daemon.run(script, nodes=2, retries=2, checkpoint={"path": "saved/"})
    assert (job["state"], job["stdout"], job["attempts"][-1]["number"]) == (
        "succeeded",
        "good\n",
        4,
    )
