"""Each role against each way to name storage, on a daemon with real users."""

import contextlib
import copy
import os
import uuid
from pathlib import Path

import pytest

from dispatcher.client import ApiError
from tests.support.daemon import Daemon, token_of, users
from tests.support.s3 import Bucket
from tests.support.system import barrier, need, until

SECRET = "the-cohort"


class Lab:
    """Each user may write their own home and read `ref`, on disk and in a bucket."""

    def __init__(self, directory, s3_server):
        self.root, self.bucket = directory / "data", Bucket(s3_server)
        self.bases = {"file": str(self.root), "s3": self.bucket.url}
        for name in ("home/ann/x", "home/anna/x", "ref/x"):
            (self.root / name).parent.mkdir(parents=True)
            (self.root / name).write_text(SECRET)
            self.bucket.client.put_object(Bucket=self.bucket.name, Key=name, Body=SECRET.encode())
        (self.root / "home/bob").mkdir()
        grants = {
            "read": [f"{base}/ref/" for base in self.bases.values()],
            "write": [f"{base}/home/{{user}}/" for base in self.bases.values()],
        }
        storage = {"file_roots": ["data"], "buckets": [self.bucket.name], "users": grants}
        volumes = {"ref": {"path": str(self.root / "ref"), "users": ["ann"]}}
        pool = {"driver": "local", "allow_processes": ["ann", "bob"], "volumes": volumes}
        (directory / "password").write_text("x")
        login = {"username": "lab", "password_file": "password", "users": "ann"}
        self.config = {
            "storage": storage | {"s3": self.bucket.settings},
            "users": users(directory, ann={}, bob={}, vic={"role": "viewer"}),
            "registries": {"127.0.0.1:1": login},
            "reuse": {"across_users": True},
            "pools": {"here": pool},
        }
        self.daemon = Daemon(directory, self.config).start()

    def token(self, user):
        return self.daemon.token if user == "admin" else token_of(user)

    def submit(self, user, script, **job):
        client = self.daemon.client_for(self.token(user))
        return client.submit({"command": ["sh", "-ec", script], **job}).ids[0]

    def run(self, user, script, **job):
        ended = self.daemon.ended(id := self.submit(user, script, **job))
        return ended | {"stdout": self.daemon.client.logs(id).decode()}

    @contextlib.contextmanager
    def granting_only(self, user, url):
        config = copy.deepcopy(self.config)
        config["users"][user]["storage"] = {"write": [url]}
        self.daemon.configure(config)
        self.daemon.reload()
        try:
            yield
        finally:
            self.daemon.configure(self.config)
            self.daemon.reload()

    @contextlib.contextmanager
    def without_grants(self, apply):
        config = copy.deepcopy(self.config)
        del config["storage"]["users"]
        self.daemon.configure(config)
        apply()
        try:
            yield
        finally:
            self.daemon.configure(self.config)
            self.daemon.reload()


@pytest.fixture(scope="module")
def lab(tmp_path_factory, s3_server):
    lab = Lab(tmp_path_factory.mktemp("lab"), s3_server)
    yield lab
    lab.daemon.clean_up()
    lab.bucket.close()


def task(**files):
    held = {"resources": {"backend_parameters": {"priority": "0"}}}
    return {"executors": [{"image": "127.0.0.1:2/none", "command": ["true"]}], **held, **files}


def job(**keys):
    return {"command": ["true"], "priority": 0, **keys}


WAYS = {
    "input": ("read", lambda url: job(inputs=[{"path": "x", "url": f"{url}/x"}])),
    "directory": ("read", lambda url: job(inputs=[{"path": "x", "url": url}])),
    "reuse": ("read", lambda url: job(reuse=True, inputs=[{"path": "x", "url": f"{url}/x"}])),
    "array": (
        "read",
        lambda url: job(array=[{"u": url}], inputs=[{"path": "x", "url": "{{u}}/x"}]),
    ),
    "TES input": ("read", lambda url: task(inputs=[{"path": "/i/x", "url": f"{url}/x"}])),
    "output": ("write", lambda url: job(outputs=[{"path": "y", "url": f"{url}/y"}])),
    "pattern": ("write", lambda url: job(outputs=[{"path": "o/*", "url": f"{url}/"}])),
    "checkpoint": ("write", lambda url: job(checkpoint={"path": "c", "url": f"{url}/"})),
    "TES output": ("write", lambda url: task(outputs=[{"path": "/o/y", "url": f"{url}/y"}])),
}
ALLOWED = {
    "admin": {"home/ann": "read write", "home/anna": "read write", "ref": "read write"},
    "ann": {"home/ann": "read write", "home/anna": "", "ref": "read", "home": ""},
    "bob": {"home/ann": "", "ref": "read"},
    "vic": {"home/ann": "", "ref": ""},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("user", ALLOWED)
def test_a_role_may_name_only_the_storage_that_it_is_granted(lab, user, way):
    action, document = WAYS[way]
    route = "/ga4gh/tes/v1/tasks" if "TES" in way else "/api/v1/jobs"
    for base in lab.bases.values():
        for folder, allowed in ALLOWED[user].items():
            who = {"Authorization": f"Bearer {lab.token(user)}"}
            reply = lab.daemon.http("POST", route, document(f"{base}/{folder}"), **who)
            # On a machine without an engine, a task is refused only after its URLs have passed.
            is_taken = reply.status < 300 or reply.json["code"] == "impossible"
            assert is_taken == (action in allowed), (base, folder, reply.json)
            if not is_taken and user != "vic":
                assert f"{user} may not {action}" in reply.json["detail"]
                assert f'by adding "{base}/{folder}' in reply.json["detail"]
                assert f"to the list users.{user}.storage.{action}" in reply.json["detail"]


@pytest.mark.parametrize("scheme", ["file", "s3"])
def test_reads_writes_and_refusals_are_in_the_audit_log(lab, scheme):
    base = lab.bases[scheme]
    inputs, outputs = [{"path": "x", "url": f"{base}/ref/x"}], f"{base}/home/bob/{uuid.uuid4()}/"
    ended = lab.run(
        "bob", "cp x o/a; cp x o/b", inputs=inputs, outputs={"path": "o/", "url": outputs}
    )
    with pytest.raises(ApiError):
        lab.submit("bob", "true", inputs={"path": "x", "url": f"{base}/home/ann/x"})

    entries = [each for each in lab.daemon.log("audit") if each["user"] == "bob"]
    own = [each for each in entries if each.get("job") == ended["id"]]
    assert [(e["action"], e["url"].removeprefix("file://"), e["files"]) for e in own] == [
        ("read", f"{base}/ref/x", 1),
        ("write", outputs, 2),
    ]
    assert entries[-1]["action"] == "denied" and "home/ann/x" in entries[-1]["reason"]
    assert entries[-2]["action"] == "write"


def test_a_grant_leads_through_roots_links_and_through_no_others(lab):
    need("chown", root=True)
    (target := lab.root / "disk2/bob").mkdir(parents=True)
    (target / "x").write_text("moved")
    (link := lab.root / "linked").symlink_to("disk2/../disk2/bob")
    config = copy.deepcopy(lab.config)
    config["users"]["bob"]["storage"] = {"read": str(link)}
    lab.daemon.configure(config)
    lab.daemon.reload()
    inputs = {"path": "x", "url": f"{link}/x"}
    assert lab.run("bob", "cat x", inputs=inputs)["stdout"] == "moved"
    os.lchown(link, 1002, 1002)
    reason = lab.run("bob", "cat x", inputs=inputs)["reason"]
    assert "a link's target needs a grant" in reason["message"]


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("named", ["file", "folder/x", ""])
def test_a_link_gives_no_way_to_read_anothers_file(lab, named, reuse):
    (own := lab.root / "home/bob" / uuid.uuid4().hex).mkdir()
    (own / "file").symlink_to("../../ann/x")
    (own / "folder").symlink_to("../../ann")
    assert lab.run("ann", "cat x", inputs={"path": "x", "url": f"{lab.root}/home/ann/x"})["stdout"]

    inputs = {"path": "x", "url": f"{own}/{named}"}
    ended = lab.run("bob", "grep -r . x", inputs=inputs, reuse=reuse)

    assert (ended["state"], ended["stdout"]) == ("failed", "")
    assert "leads to a place that bob may not read" in ended["reason"]["message"]


@pytest.mark.parametrize("target", ["../../ann", "../../../ref"])
def test_a_link_gives_no_way_to_write_where_one_may_not(lab, target):
    (own := lab.root / "home/bob" / uuid.uuid4().hex).mkdir()
    outputs = {"path": "o/", "url": f"{own}/"}
    script = f"ln -s {target} {own}/in; mkdir o/in; echo bob >o/in/x"
    assert lab.run("bob", script, outputs=outputs)["state"] == "failed"
    assert (os.listdir(own / "in"), (own / "in/x").read_text()) == (["x"], SECRET)
    with pytest.raises(ApiError, match="leads to a place that bob may not write"):
        lab.submit("bob", "true", checkpoint={"path": "c", "url": f"{own}/in/"})


def test_reuse_copies_no_output_that_its_user_may_not_read(lab):
    def run(user, folder):
        outputs = {"path": "y", "url": f"{lab.root}/{folder}/{name}"}
        return lab.run(user, f"echo {name} >y", outputs=outputs, reuse=True)["reused"]

    name = uuid.uuid4().hex
    assert [run("ann", "home/ann"), run("bob", "home/bob")] == [False, False]
    name = uuid.uuid4().hex
    assert [run("admin", "ref"), run("bob", "home/bob")] == [False, True]


def test_a_reused_result_is_named_by_its_job_only_to_that_jobs_user(lab):
    script = f"echo {uuid.uuid4().hex}"
    first, own, other = (lab.run(user, script, reuse=True) for user in ("ann", "ann", "bob"))
    assert f"result of job {first['id']}," in own["reuse"]["message"]
    assert f"result of container {first['container']}," in other["reuse"]["message"]


def test_one_item_of_an_array_gets_nothing_from_the_grants_of_the_others(lab):
    for number in (0, 2):
        lab.config["users"]["bob"].setdefault("storage", {"read": []})
        lab.config["users"]["bob"]["storage"]["read"].append(f"{lab.root}/n/{number}")
    (lab.root / "n").mkdir()
    for number in range(3):
        (lab.root / f"n/{number}").write_text(SECRET)
    lab.daemon.configure(lab.config)
    lab.daemon.reload()
    inputs = {"path": "x", "url": f"{lab.root}/n/{{{{index}}}}"}
    array = {"command": ["cat", "x"], "array": 3, "inputs": inputs}
    ids = lab.daemon.client_for(token_of("bob")).submit(array).ids
    assert [lab.daemon.ended(id)["state"] for id in ids] == ["succeeded", "failed", "succeeded"]


def test_volumes_and_logins_name_their_users(lab):
    assert lab.run("ann", "cat ref/x", volumes={"ref": "ref"})["stdout"] == SECRET
    with pytest.raises(
        ApiError, match=r"pools.here.volumes.ref.users does not name bob.*\[ann, bob\]"
    ):
        lab.submit("bob", "true", volumes={"ref": "ref"})
    with pytest.raises(ApiError, match=r"registries.127.0.0.1:1.users does not name bob"):
        lab.submit("bob", "true", variants=[{"name": "v", "image": "127.0.0.1:1/private"}])


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "[::1]", "0x7f.1", "[::ffff:127.0.0.1]"]
)
def test_a_private_address_takes_an_entry_in_storage_hosts(lab, host):
    inputs = {"path": "x", "url": f"https://{host}:1/x"}
    with pytest.raises(ApiError, match=r"has a private address, and storage.hosts does not name"):
        lab.submit("bob", "true", inputs=inputs, priority=0)
    lab.submit("admin", "true", inputs=inputs, priority=0)


@pytest.mark.parametrize("how", ["reload", "restart"])
def test_without_its_grant_a_running_job_finishes_and_a_queued_one_waits(lab, tmp_path, how):
    home, daemon = lab.root / "home/bob" / uuid.uuid4().hex, lab.daemon
    script = f"echo up; {barrier(tmp_path / 'go')}; echo done >y"
    running = lab.submit("bob", script, outputs={"path": "y", "url": f"{home}/first"})
    inputs = {"path": "x", "url": f"{home}/first"}
    queued = [lab.submit("bob", "cat x", inputs=inputs, after=running, reuse=r) for r in (0, 1)]
    daemon.printed(running, "up")

    with lab.without_grants(
        daemon.reload if how == "reload" else lambda: (daemon.stop(), daemon.start())
    ):
        (tmp_path / "go").touch()
        assert daemon.ended(running)["state"] == "succeeded"
        assert daemon.run("true")["state"] == "succeeded"
        for reason in (daemon.client.job(id)["reason"] for id in queued):
            assert reason["code"] == "no_grant" and "bob may not read" in reason["message"]
        assert daemon.client_for(token_of("bob")).users()[0]["queued"] >= 1
        assert "no_grant" in str(daemon.http("GET", "/api/v1/summary").json["waiting"])
        with pytest.raises(ApiError, match="bob may not write"):
            daemon.client.rerun(ids=[running])

    until(lambda: [daemon.client.logs(id) for id in queued] == [b"done\n"] * 2)


def test_an_output_whose_path_is_too_long_fails_only_its_own_job(lab, tmp_path):
    neighbour = lab.submit("ann", f"echo up; {barrier(tmp_path / 'go')}")
    lab.daemon.printed(neighbour, "up")
    script = (
        f"echo x >o/kept; cd o; for n in $(seq 21); do mkdir {'d' * 200}; cd -P d*; done; echo >f"
    )
    home = lab.root / "home/bob" / uuid.uuid4().hex
    ended = lab.run("bob", script, outputs={"path": "o/", "url": f"{home}/"})
    assert ended["state"] == "failed" and "nested too deeply" in ended["reason"]["message"], ended
    assert len(ended["attempts"]) == 1 and (home / "kept").exists()

    (tmp_path / "go").touch()
    assert [a["outcome"] for a in lab.daemon.ended(neighbour)["attempts"]] == ["succeeded"]
    assert not lab.daemon.log("worker unreachable")


@pytest.mark.parametrize("kind", ["file", "s3"])
def test_an_output_whose_url_is_taken_is_kept_though_only_that_file_is_granted(lab, kind):
    url = f"{lab.bases[kind]}/only-{uuid.uuid4().hex}"
    with lab.granting_only("bob", url):
        outputs = [{"path": name, "url": url} for name in "ab"]
        ended = lab.run("bob", "echo a >a; echo b >b", outputs=outputs)
    assert ended["reason"]["code"] == "output_conflict"
    assert sorted(file["url"].removeprefix("file://") for file in ended["outputs"]) == [
        url,
        f"{url}.{ended['id']}.1",
    ]


def contents_of(*ended):
    """Return what is now at the URLs of these jobs' outputs, with None for a directory."""
    paths = [Path(file["url"].removeprefix("file://")) for job in ended for file in job["outputs"]]
    return {None if path.is_dir() else path.read_text() for path in paths}


@pytest.mark.parametrize("file_first", [True, False])
@pytest.mark.parametrize(
    ("path", "below", "content"),
    [
        ("d", "", "x\n"),
        ("d/x*", "", "x\n"),
        ("d/x", "/", "x\n"),
        ("d", "/s/t", "x\n"),
        ("e", "", None),
    ],
)
def test_a_file_and_a_directory_at_one_granted_url_are_both_kept(
    lab, path, below, content, file_first
):
    url = f"{lab.root}/only-{uuid.uuid4().hex}"
    outputs = [{"path": "b", "url": url}, {"path": path, "url": f"{url}{below}"}]
    with lab.granting_only("bob", url):
        script = "mkdir -p d e; echo x >d/x; echo b >b"
        ended = lab.run("bob", script, outputs=outputs if file_first else outputs[::-1])
    assert ended["reason"]["code"] == "output_conflict", ended["reason"]
    assert contents_of(ended) == {"b\n", content}
