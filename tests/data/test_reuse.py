"""Reuse: which jobs count as identical, and how each gets its copy of the outputs."""

import uuid

import pytest

from tests.support.s3 import refusal
from tests.support.system import barrier, until


@pytest.fixture
def job(site):
    """A reusable job that no other test has run."""
    name = uuid.uuid4().hex
    (site.root / name).write_text("first")
    return {
        "app": name,
        "command": ["sh", "-c", f"cat in >out; date +%N | tee -a out # {name}"],
        "inputs": [{"url": f"{site.root}/{name}", "path": "in"}],
        "outputs": [{"url": f"{site.root}/{name}.out", "path": "out"}],
        "reuse": True,
    }


def to(job, url):
    return job | {"outputs": [{"url": str(url), "path": "out"}]}


def test_a_hundred_identical_jobs_run_once_and_each_gets_its_copy(site, job):
    daemon, before = site.daemon, site.daemon.metric("attempts_total")
    saved = daemon.metric("reuse_saved_dollars_total")

    sweep = daemon.client.submit(to(job, site.root / "hundred/{{index}}") | {"array": 100})
    assert daemon.client.wait(submission=sweep.id, timeout=120)["succeeded"] == 100

    jobs = list(daemon.client.jobs(submission=sweep.id))
    assert daemon.metric("attempts_total") - before == 1
    assert sum(each["reused"] for each in jobs) == 99 == sum(not each["cost"] for each in jobs)
    copies = [path.read_text() for path in (site.root / "hundred").iterdir()]
    assert copies == [f"first{daemon.client.logs(sweep.ids[-1]).decode()}"] * 100
    cost = sum(each["cost"] for each in jobs)
    assert daemon.metric("reuse_saved_dollars_total") - saved == pytest.approx(99 * cost, rel=1e-3)
    report = daemon.client.cost(["pool"], app=job["app"], since="yesterday")
    assert report["reuse_saving"] == pytest.approx(99 * cost, rel=1e-3)
    assert (len(report["items"]), report["total"]["total"]) == (1, pytest.approx(cost, rel=1e-3))


def test_outputs_are_copied_between_any_two_stores(site, job):
    places = [f"{site.bucket.url}/{job['app']}/{n}" for n in range(3)]
    first = site.daemon.run(**to(job, places[0]))
    content = site.bucket.get(f"{job['app']}/0")

    within_s3 = site.daemon.run(**to(job, places[1]))
    to_file = site.daemon.run(**job)
    for n in range(2):
        assert site.bucket.get(f"{job['app']}/{n}") == content
        site.bucket.put(f"{job['app']}/{n}", b"spoilt")
    from_file = site.daemon.run(**to(job, places[2]))

    for later in (within_s3, to_file, from_file):
        assert (later["reused"], later["container"]) == (True, first["container"])
        assert later["outputs"][0]["sha256"] == first["outputs"][0]["sha256"]
    assert site.bucket.get(f"{job['app']}/2") == content
    assert not site.bucket.unfinished_uploads()


def test_new_bytes_run_again_and_why_names_the_field_while_the_same_bytes_do_not(site, job):
    first, source = site.daemon.run(**job), site.root / job["app"]
    source.write_text("first")
    assert site.daemon.run(**job)["reused"]

    source.write_text("other")
    changed = site.daemon.run(**to(job, site.root / "changed"))

    assert not changed["reused"] and (site.root / "changed").read_text().startswith("other")
    assert (
        f"job {first['id']}, differs in inputs.in." in site.daemon.cli("why", changed["id"]).stdout
    )
    inline = job | {"inputs": [{"content": "other", "path": "in"}]}
    assert site.daemon.run(**inline)["container"] == changed["container"]


def test_a_success_whose_output_was_changed_or_deleted_is_not_reused(site, job):
    output = site.root / f"{job['app']}.out"
    runs = [site.daemon.run(**job)]
    output.write_text("edited")
    runs.append(site.daemon.run(**job))
    output.unlink()
    runs.append(site.daemon.run(**job))

    assert len({run["container"] for run in runs}) == 3
    assert "changed or gone" in runs[2]["reuse"]["message"]


def test_an_object_that_was_edited_with_its_metadata_kept_is_not_taken_for_the_old_one(site, job):
    bucket, url = site.bucket, f"{site.bucket.url}/{job['app']}"
    reader = {"command": ["cat", "in"], "inputs": {"url": url, "path": "in"}}
    site.daemon.run(**to(job, url))
    size = len(site.daemon.run(**reader)["stdout"])
    where = {"Bucket": bucket.name, "Key": job["app"]}
    bucket.client.put_object(
        **where, Body=b"x" * size, Metadata=bucket.client.head_object(**where)["Metadata"]
    )

    assert site.daemon.run(**reader)["stdout"] == "x" * size
    assert not site.daemon.run(**job)["reused"]


def test_a_store_that_is_down_holds_up_only_its_own_jobs_which_say_so(site, job):
    daemon = site.daemon
    daemon.run(**job)
    site.bucket.intercept = lambda call: refusal(503, "SlowDown")
    stuck = daemon.client.submit(to(job, f"{site.bucket.url}/down/{{{{index}}}}") | {"array": 40})
    until(lambda: "503" in str(daemon.client.job(stuck.ids[-1])["reason"]))

    assert daemon.run(**to(job, site.root / "up"))["reused"]
    assert daemon.client.cancel(submission=stuck.id) == 40


def test_deleted_copies_are_gone_through_once_and_not_for_each_job(site, job):
    def sweep(folder):
        destination = f"{site.bucket.url}/{job['app']}/{folder}/{{{{index}}}}"
        id = site.daemon.client.submit(to(job, destination) | {"array": 10}).id
        assert site.daemon.client.wait(submission=id, timeout=120)["succeeded"] == 10

    sweep("old")
    site.daemon.run(**job)
    for key in site.bucket.keys(f"{job['app']}/old"):
        site.bucket.client.delete_object(Bucket=site.bucket.name, Key=key)
    site.bucket.calls.clear()
    sweep("new")

    assert sum("/old/" in call.path for call in site.bucket.calls) <= 30


def test_a_failure_is_never_reused_and_hides_no_older_success(site, job, tmp_path):
    job["command"][2] += f"\n[ ! -e {tmp_path}/fail ]"
    output, good = site.root / f"{job['app']}.out", site.daemon.run(**job)
    output.rename(tmp_path / "aside")
    (tmp_path / "fail").touch()
    failures = [site.daemon.run(**job) for _ in range(2)]
    (tmp_path / "aside").rename(output)

    assert [(run["state"], run["reused"]) for run in failures] == [("failed", False)] * 2
    assert site.daemon.run(**job)["container"] == good["container"]


def test_outputs_that_the_requester_may_no_longer_name_are_not_handed_over(site, job):
    site.daemon.run(**to(job, f"{site.bucket.url}/closed/out"))
    narrower = site.config["storage"] | {"buckets": [f"{site.bucket.name}/open"]}
    site.daemon.configure(site.config | {"storage": narrower})
    site.daemon.reload()
    try:
        assert not site.daemon.run(**job)["reused"]
    finally:
        site.daemon.configure(site.config)
        site.daemon.reload()


def test_when_the_first_is_cancelled_the_second_gets_the_outputs_and_it_none(site, job, tmp_path):
    daemon = site.daemon
    job["command"][2] += f"\n{barrier(tmp_path / 'go')}"
    first = daemon.submit(**to(job, site.root / "cancelled"))
    daemon.printed(first, "\n")
    second = daemon.submit(**job)
    until(lambda: daemon.client.job(second)["container"])

    daemon.client.cancel(ids=[first])
    (tmp_path / "go").touch()

    ended = daemon.ended(second)
    assert (ended["state"], len(ended["attempts"])) == ("succeeded", 1)
    assert ended["container"] == daemon.client.job(first)["container"]
    assert not (site.root / "cancelled").exists()
    assert f"shares the run of job {second}," in daemon.client.job(first)["reuse"]["message"]


def test_a_shared_container_keeps_its_checkpoint_when_its_first_job_leaves(site, tmp_path):
    daemon, script = (
        site.daemon,
        f"cat ckpt/n && exit; echo saved >ckpt/n; {barrier(tmp_path / 'go')}; false",
    )
    first, second = (
        daemon.submit(
            script,
            reuse=True,
            retries=1,
            checkpoint={"path": "ckpt", "url": f"{site.root}/{n}", "every": 1},
        )
        for n in ("ckpt-a", "ckpt-b")
    )
    until(lambda: list(site.root.glob("ckpt-?/*.tar")) and daemon.client.job(second)["container"])
    stays = first if daemon.client.job(first)["reused"] else second

    daemon.client.cancel(ids=list({first, second} - {stays}))
    (tmp_path / "go").touch()

    assert daemon.ended(stays)["state"] == "succeeded"


@pytest.mark.parametrize("store", ["versioned", "plain", "file"])
def test_an_attempt_gets_the_bytes_that_were_pinned_or_none(site, job, store):
    daemon, bucket, write = site.daemon, site.bucket, (site.root / job["app"]).write_bytes
    if store != "file":
        status = {"Status": "Enabled" if store == "versioned" else "Suspended"}
        bucket.client.put_bucket_versioning(Bucket=bucket.name, VersioningConfiguration=status)
        job["inputs"][0]["url"] = f"{bucket.url}/{job['app']}"

        def write(data):
            bucket.put(job["app"], data)

    write(f"pinned {store}".encode())
    id = daemon.submit(**job, priority=0)
    until(lambda: daemon.client.job(id)["reuse"])
    write(b"later")
    daemon.client.set_priority(id, 1)

    ended = daemon.ended(id)
    if store == "versioned":
        assert (site.root / f"{job['app']}.out").read_text().startswith("pinned")
    else:
        assert ended["state"] == "failed"
        assert f"{job['inputs'][0]['url']} changed after" in ended["reason"]["message"]


def test_a_secrets_value_counts(site, job):
    job["secrets"] = [{"name": "token", "env": "T"}]
    assert [site.daemon.run(**job)["reused"] for _ in range(2)] == [False, True]

    site.secret.write_text("rotated")

    assert site.daemon.run(**job)["reuse"]["differs"] == ["secrets.env.T"]


@pytest.mark.parametrize("volume", ["ref", "unversioned"])
def test_a_job_that_cannot_be_pinned_runs_and_says_why(site, job, volume):
    _, second = (site.daemon.run(**job, volumes={volume: "ref"}) for _ in range(2))

    assert (second["state"], second["reused"]) == ("succeeded", volume == "ref")
    assert ("has no declared version" in second["reuse"]["message"]) == (volume != "ref")


def test_a_job_that_may_be_reused_does_not_see_its_id(site):
    script = "echo ${DISPATCHER_JOB_ID-none}"
    assert site.daemon.run(script, reuse=True)["stdout"] == "none\n"
    assert site.daemon.run(script)["stdout"].startswith("j-")
