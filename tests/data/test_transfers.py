"""Inputs, outputs, secrets and roles, from end to end on a real daemon."""

import hashlib
import itertools
import os
import sqlite3
import sys
import threading
from pathlib import Path

import pytest

from dispatcher.client import ApiError
from tests.support.s3 import refusal
from tests.support.system import barrier, until

MiB = 2**20


def record(path, url, data):
    facts = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "replaced_by": None}
    return {"path": path, "url": url, "removed": False, **facts}


def test_every_kind_of_input_arrives_and_every_output_is_published_with_its_digest(site):
    bucket, root = site.bucket, site.root
    bucket.put("in/a b+c%é.txt", b"s3\n")
    bucket.put("tree/x/1", b"one\n")
    bucket.put("tree/x/", b"")
    bucket.put("tree-not/2", b"never\n")
    (root / "tree/deep").mkdir(parents=True)
    (root / "tree/deep/2").write_text("two\n")
    (root / "tree/link").symlink_to("deep/2")

    job = site.daemon.run(
        "find . -type f | sort; mkdir out/d.bam; cat a b/x/1 c/link in/d >all; "
        "touch out/empty.bam out/not; echo x >out/d.bam/x",
        inputs=[
            {"url": f"{bucket.url}/in/a b+c%é.txt", "path": "a"},
            {"url": f"{bucket.url}/tree", "path": "b"},
            {"url": f"file://{root}/tree/", "path": "c"},
            {"content": "inline\n", "path": "in/d"},
        ],
        outputs=[
            {"path": "all", "url": f"file://{root}/new/folder/"},
            {"path": "out/*.bam", "url": f"{bucket.url}/result"},
            {"path": "absent", "url": f"{bucket.url}/absent", "optional": True},
        ],
    )

    assert job["stdout"].split() == ["./a", "./b/x/1", "./c/deep/2", "./c/link", "./in/d"]
    assert job["outputs"] == [
        record("all", f"file://{root}/new/folder/all", b"s3\none\ntwo\ninline\n"),
        record("out/d.bam/x", f"{bucket.url}/result/d.bam/x", b"x\n"),
        record("out/empty.bam", f"{bucket.url}/result/empty.bam", b""),
    ]
    assert (root / "new/folder/all").read_text() == "s3\none\ntwo\ninline\n"
    assert {key: bucket.get(key) for key in bucket.keys("result")} == {
        "result/d.bam/x": b"x\n",
        "result/empty.bam": b"",
    }
    assert job["outputs"][0]["sha256"] in site.daemon.cli("show", job["id"]).stdout


def test_a_large_file_goes_straight_to_s3_in_parts_that_are_retried(site):
    bucket, data, tries = site.bucket, os.urandom(35 * MiB), itertools.count()
    bucket.put("large", data)
    bucket.intercept = lambda c: c.presigned and next(tries) % 3 == 0 and refusal(503, "SlowDown")

    job = site.daemon.run(
        "cp in out",
        inputs={"url": f"{bucket.url}/large", "path": "in"},
        outputs={"url": f"{bucket.url}/large-copy", "path": "out"},
    )

    assert job["outputs"] == [record("out", f"{bucket.url}/large-copy", data)]
    assert bucket.get("large-copy") == data
    bodies = [c for c in bucket.calls if c.method == "PUT" or "Range" in c.headers]
    assert all(c.presigned and "Authorization" not in c.headers for c in bodies)
    assert {c.query["partNumber"][0] for c in bodies if c.method == "PUT"} == {"1", "2", "3"}
    assert len({c.headers["Range"] for c in bodies if c.method == "GET"}) > 1


def peak_memory(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def test_a_file_far_larger_than_their_memory_passes_through_daemon_and_worker(site):
    with (site.root / "huge").open("wb") as file:
        file.truncate(256 * MiB)
    before = peak_memory(site.daemon.process.pid)

    job = site.daemon.run(
        "mv in out; echo $PPID",
        inputs={"url": f"{site.root}/huge", "path": "in"},
        outputs={"url": f"{site.root}/huge-copy", "path": "out"},
    )

    assert job["outputs"][0]["size"] == (site.root / "huge-copy").stat().st_size == 256 * MiB
    assert peak_memory(site.daemon.process.pid) - before < 96 * MiB
    assert peak_memory(int(job["stdout"])) < 128 * MiB


@pytest.mark.parametrize("url", ["{s3}/nothing", "file://{root}/nothing", "s3://absent/nothing"])
@pytest.mark.parametrize("reuse", [False, True])
def test_a_missing_input_is_named(site, url, reuse):
    url = url.format(s3=site.bucket.url, root=site.root)

    job = site.daemon.run("true", inputs={"url": url, "path": "in"}, reuse=reuse)

    assert (job["state"], job["reason"]["code"]) == ("failed", "setup_failed")
    assert url in job["reason"]["message"] and "does not exist" in job["reason"]["message"]
    assert len(job["attempts"]) == 1 - reuse


def test_a_missing_output_is_named_and_the_others_are_published(site):
    url = f"{site.bucket.url}/partial"
    outputs = [{"path": path, "url": f"{url}/"} for path in ("made", "forgotten", "log")]
    outputs[2]["when"] = "always"

    job = site.daemon.run("touch made log", outputs=outputs)

    assert job["state"] == "failed" and "forgotten" in job["reason"]["message"]
    assert site.bucket.keys("partial") == ["partial/log", "partial/made"]
    assert [output["path"] for output in job["outputs"]] == ["log", "made"]


@pytest.mark.parametrize("step", ["uploads", "partNumber", "uploadId"])
def test_a_failed_upload_is_named_and_leaves_nothing_behind(site, step):
    bucket = site.bucket
    site.daemon.run("true", outputs={"path": "x", "url": f"{bucket.url}/x", "optional": True})
    bucket.intercept = (
        lambda call: (  # The bucket has just passed its write check, and now refuses.
            step in call.query
            and call.method == ("PUT" if step == "partNumber" else "POST")
            and refusal(403, "AccessDenied")
        )
    )

    job = site.daemon.run("echo x >out", outputs={"path": "out", "url": f"{bucket.url}/denied"})

    assert (job["state"], job["outputs"], bucket.keys("denied")) == ("failed", [], [])
    assert f"{bucket.url}/denied" in job["reason"]["message"]
    assert "X-Amz" not in job["reason"]["message"]
    until(lambda: not bucket.unfinished_uploads())


def test_a_destination_that_cannot_be_fails_the_job_and_spares_the_link(site):
    (site.root / "blocked").mkdir()
    (site.root / "blocked" / "d").touch()
    before = len(site.daemon.log("worker unreachable"))

    outputs = {"path": "out/", "url": f"{site.root}/blocked/"}
    job = site.daemon.run("mkdir out/d; touch out/d/f out/good", outputs=outputs)

    assert job["state"] == "failed" and "is a file" in job["reason"]["message"]
    beside = f"file://{site.root}/blocked.{job['id']}"
    assert [file["url"] for file in job["outputs"]] == [f"{beside}/d/f", f"{beside}/good"]
    assert len(site.daemon.log("worker unreachable")) == before
    with pytest.raises(ApiError, match="too long"):
        site.daemon.submit("true", outputs={"path": "r", "url": f"{site.root}/{'x' * 300}"})


def test_two_outputs_with_one_destination_fail_the_job_and_both_are_kept(site):
    outputs = [{"path": f"{name}/r", "url": f"{site.root}/both/"} for name in "ab"]
    job = site.daemon.run("echo a >a/r; echo b >b/r", outputs=outputs)
    assert job["reason"]["code"] == "output_conflict"
    kept = {file.name: file.read_text() for file in (site.root / "both").iterdir()}
    assert kept == {"r": "a\n", f"r.{job['id']}.1": "b\n"}


def test_a_job_runs_until_its_outputs_are_published_and_a_crash_loses_none(site):
    bucket, reached, carry_on = site.bucket, threading.Event(), threading.Event()

    def hold_the_second(call):
        if call.method == "POST" and "uploadId" in call.query and call.path.endswith("b"):
            reached.set()
            return None if carry_on.is_set() else refusal(500, "InternalError")
        return None

    bucket.intercept = hold_the_second
    id = site.daemon.submit(
        "echo 1 >o/a; echo 2 >o/b", outputs={"path": "o/", "url": f"{bucket.url}/crash"}
    )
    until(lambda: reached.is_set() and bucket.keys("crash"))
    job = site.daemon.client.job(id)
    assert (job["state"], job["attempts"][0]["phase"]) == ("running", "publish")

    site.daemon.stop(9)
    carry_on.set()
    job = site.daemon.start().ended(id)

    assert (job["state"], len(job["attempts"]), len(job["outputs"])) == ("succeeded", 1, 2)
    assert bucket.get("crash/b") == b"2\n"


def test_a_job_that_ends_while_the_daemon_is_down_uploads_when_it_is_back(site, tmp_path):
    id = site.daemon.submit(
        f"echo up; {barrier(tmp_path / 'go')}; echo kept >out",
        outputs={"path": "out", "url": f"{site.root}/outage"},
    )
    site.daemon.printed(id, "up")
    [running] = site.daemon.client.job(id)["attempts"]
    site.daemon.stop(9)
    (tmp_path / "go").touch()
    marks = f"pools/*/*/*/attempts/{running['id']}/uploading"
    [mark] = until(lambda: list(site.daemon.state_dir.glob(marks)))
    # The worker's note of the exit is put back, as if the outage had lasted an hour.
    mark.write_text(str(float(mark.read_text()) - 3600))

    job = site.daemon.start().ended(id)

    assert job["state"] == "succeeded"
    assert (site.root / "outage").read_text() == "kept\n"
    [attempt] = job["attempts"]
    assert attempt["exited_at"] == attempt["started_at"]


def test_an_upload_that_arrives_from_a_worker_that_was_given_up_overwrites_nothing(site):
    bucket, held, release = site.bucket, [], threading.Event()

    def hold_the_first(call):
        if call.method == "PUT" and not held:
            held.append(call)
            release.wait(120)
        # Its upload is not even aborted in time.
        return call.method == "DELETE" and not release.is_set() and refusal(500, "InternalError")

    bucket.intercept = hold_the_first
    output = {"path": "out", "url": f"{bucket.url}/contested"}
    id = site.daemon.submit("echo $DISPATCHER_ATTEMPT >out", outputs=output)
    until(lambda: held)
    site.daemon.client.command_worker(
        site.daemon.client.job(id)["attempts"][0]["worker"], "terminate"
    )
    job = site.daemon.ended(id)
    release.set()
    stale = {"Bucket": bucket.name, "Key": "contested", "UploadId": held[0].query["uploadId"][0]}
    until(lambda: bucket.client.list_parts(**stale).get("Parts"))

    assert [attempt["outcome"] for attempt in job["attempts"]] == ["lost", "succeeded"]
    assert bucket.get("contested") == b"2\n"
    site.daemon.run("false")
    until(lambda: not bucket.unfinished_uploads())


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"inputs": {"url": "file:///etc/passwd", "path": "x"}}, "storage.file_roots"),
        ({"outputs": {"url": "s3://other/x", "path": "x"}}, "storage.buckets"),
        (
            {
                "inputs": {"url": "s3://{{b}}/x", "path": "x"},
                "array": [{"b": "absent"}, {"b": "abc"}],
            },
            "s3://abc/x",
        ),
        ({"inputs": {"url": "https://localhost/x", "path": "x"}}, "storage.hosts"),
        ({"secrets": {"name": "tokn", "env": "T"}}, "token"),
        ({"aws_role": "admin"}, "aws_roles"),
        ({"volumes": {"scratch": "s"}}, "has no volume scratch"),
    ],
)
def test_what_the_config_does_not_offer_is_refused_at_submission(site, job, words):
    with pytest.raises(ApiError) as refused:
        site.daemon.submit("true", **job)
    assert refused.value.status == 422 and words in str(refused.value)


@pytest.mark.parametrize("way", ["file", "directory", "destination", "loop"])
def test_no_link_in_a_file_root_leads_out_of_it(site, tmp_path, way):
    (tmp_path / "private").write_text("private")
    (folder := site.root / f"links-{way}").mkdir()
    (folder / "link").symlink_to(
        {"destination": tmp_path, "loop": "."}.get(way, tmp_path / "private")
    )
    data = {"inputs": {"url": f"{folder}/link" if way == "file" else str(folder), "path": "in"}}
    if way == "destination":
        with pytest.raises(ApiError, match="leads outside"):
            site.daemon.submit("true", outputs={"url": f"{folder}/link/private", "path": "out"})
        data = {"outputs": {"url": f"{folder}/", "path": "out/"}}

    job = site.daemon.run(
        "mkdir -p out/link; echo replaced >out/link/private; grep -r . in; true", **data
    )

    assert job["state"] == "failed" and f"{folder}/link" in job["reason"]["message"]
    assert "private" not in job["stdout"] and (tmp_path / "private").read_text() == "private"


def test_a_link_that_a_job_leaves_does_not_publish_the_workers_files(site):
    job = site.daemon.run(
        "ln -s /etc/passwd out", outputs={"path": "out", "url": f"{site.root}/stolen"}
    )

    assert job["state"] == "failed" and "out" in job["reason"]["message"]
    assert not (site.root / "stolen").exists()


def test_a_secret_reaches_the_job_and_nothing_that_others_can_read(site, tmp_path):
    daemon = site.daemon
    uses = [{"name": "token", "env": "TOKEN"}, {"name": "token", "path": "key"}]
    script = f"echo $TOKEN | rev; rev key; echo is $TOKEN; echo up; {barrier(tmp_path / 'go')}"
    id = daemon.submit(script, secrets=uses, reuse=True)
    printed = daemon.printed(id, "up")
    command_lines = b"".join(_read(path) for path in Path("/proc").glob("[0-9]*/cmdline"))
    (tmp_path / "go").touch()
    daemon.ended(id)

    assert printed == "esroh-tcerroc\nesroh-tcerroc\nis ***\nup\n"
    daemon.cli("backup", "--config", daemon.config_file, tmp_path / "copy.db")
    with sqlite3.connect(tmp_path / "copy.db") as store:
        dump = "".join(store.iterdump()).encode()
    api = daemon.http("GET", f"/api/v1/jobs/{id}").body
    assert id.encode() in dump and b"TOKEN" in api and b"TOKEN" in command_lines
    assert b"correct-horse" not in dump + api + daemon.log_file.read_bytes() + command_lines


def _read(path):
    try:
        return path.read_bytes()
    except OSError:
        return b""


def test_a_job_has_its_roles_credentials_and_not_the_daemons(site):
    code = "import boto3; c = boto3.Session().get_credentials(); print(c.method, c.access_key[:4])"

    job = site.daemon.run(
        command=[sys.executable, "-c", code],
        aws_role="trainer",
        env={"AWS_EC2_METADATA_DISABLED": "true"},
    )

    assert job["stdout"] == "custom-process ASIA\n", job


def test_run_takes_data_on_its_command_line(site):
    (site.root / "words").write_text("b\na\n")
    data = f"--input=in={site.root}/words", f"--output=out={site.root}/sorted", "--volume=ref=ref"
    command = (
        "run",
        *data,
        "--secret=T=token",
        "--reuse",
        "--",
        "sh",
        "-c",
        "sort in ref/genome >out; echo ${#T}",
    )

    first, second = site.daemon.cli(*command), site.daemon.cli(*command)

    assert (first.returncode, first.stdout, second.stdout) == (0, "13\n", "13\n")
    assert (site.root / "sorted").read_text() == "ACGT\na\nb\n"
    assert "It reuses the result of job j-" in second.stderr and "reuses" not in first.stderr
