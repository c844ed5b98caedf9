"""A gang's checkpoint holds all ranks' files as they were at one moment, whatever ends the gang."""

import contextlib
import hashlib
import io
import itertools
import json
import signal
import tarfile
import threading
import uuid

import pytest

from tests.support.daemon import Daemon, local_pool
from tests.support.s3 import Bucket, refusal
from tests.support.system import barrier, until

NOTE = ".dispatcher-part.json"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, s3_server):
    directory = tmp_path_factory.mktemp("shards")
    (directory / "data").mkdir()
    pool = local_pool({"one": {"cpus": 1, "memory": "4GiB", "price": 1}}, min_workers=2)
    with contextlib.closing(Bucket(s3_server)) as bucket:
        storage = {"file_roots": ["data"], "buckets": [bucket.name], "s3": bucket.settings}
        config = {"pools": {"here": pool | {"max_workers": 2}}, "storage": storage}
        shared = Daemon(directory, config).start()
        shared.root, shared.bucket = directory / "data", bucket
        yield shared
        shared.clean_up()


class Gang:
    """Two ranks that run, in their checkpoint directories, whatever the test tells them to."""

    def __init__(self, daemon, orders, where, every, **job):
        self.daemon, self.orders, self.folder = daemon, orders, uuid.uuid4().hex
        self.run, self.numbers = 1, itertools.count()
        checkpoint = {"path": "saved/", "every": every}
        if top := {"file": daemon.root.as_uri(), "s3": daemon.bucket.url}.get(where):
            checkpoint["url"] = f"{top}/{self.folder}/"
        script = f"""
            cd saved; R=$DISPATCHER_NODE_RANK; order={orders}/$DISPATCHER_ATTEMPT.$R
            while :; do {barrier("$order")}; mv $order $order.sh; . $order.sh; done
        """
        self.id = daemon.submit(script, nodes=2, checkpoint=checkpoint, **job)

    def tell(self, rank, script):
        (self.orders / "new").write_text(script)
        (self.orders / "new").rename(self.orders / f"{self.run}.{rank}")

    def do(self, script, ranks=(0, 1)):
        """Run a script on the ranks, and return what each has printed."""
        answers = {rank: self.orders / f"answer-{next(self.numbers)}" for rank in ranks}
        for rank, answer in answers.items():
            self.tell(rank, f"{{ {script}; }} >{answer}.new; mv {answer}.new {answer}")
        until(lambda: all(answer.exists() for answer in answers.values()))
        return [answer.read_text() for answer in answers.values()]

    def sees(self):
        listings = self.do("grep -r . .")
        return [dict(line[2:].split(":") for line in each.split()) for each in listings]

    def saved(self):
        """Return the files in each part of the latest save, or None if it is being replaced."""
        parts = {}
        for file in self.daemon.client.job_files(self.id, checkpoint=True):
            reply = self.daemon.http("GET", f"/api/v1/jobs/{self.id}/files/{file['id']}")
            if reply.status != 200:
                return None
            with tarfile.open(fileobj=io.BytesIO(reply.body)) as tar:
                names = [each.name for each in tar if each.isfile() and each.name != NOTE]
                texts = {name: tar.extractfile(name).read().decode().strip() for name in names}
            parts[int(file["path"].removeprefix("checkpoint.rank-").removesuffix(".tar"))] = texts
        return parts

    def requeue(self):
        assert self.daemon.client.requeue(ids=[self.id]) == 1
        self.run += 1

    def lose(self, rank):
        worker = self.daemon.client.job(self.id)["attempts"][rank - 2]["worker"]
        self.daemon.client.command_worker(worker, "terminate")
        self.run += 1

    def cancel(self):
        self.daemon.client.cancel(ids=[self.id])
        until(lambda: all(each["outcome"] for each in self.daemon.client.job(self.id)["attempts"]))


@pytest.fixture
def start(daemon, tmp_path):
    gangs = []

    def started(where="kept", every="1h", **job):
        gangs.append(Gang(daemon, tmp_path, where, every, **job))
        return gangs[-1]

    yield started
    daemon.bucket.intercept = lambda call: None
    for gang in gangs:
        gang.cancel()


def step(number):
    return f"mkdir -p {number}; echo {number} >{number}/shard-$R; echo {number}-$R >rng"


def shards(*numbers):
    return {f"{n}/shard-{rank}": str(n) for n in numbers for rank in (0, 1)}


def part(rank, *numbers):
    return {f"{n}/shard-{rank}": str(n) for n in numbers} | {"rng": f"{numbers[-1]}-{rank}"}


@pytest.mark.parametrize("where", ["kept", "file", "s3"])
def test_each_rank_resumes_with_all_shards_and_its_own_state_again_and_again(start, where):
    gang = start(where)
    gang.do(step(1))
    gang.do("echo 1 >latest", [0])
    gang.requeue()
    assert gang.sees() == [shards(1) | {"latest": "1", "rng": f"1-{rank}"} for rank in (0, 1)]

    gang.do(step(2))
    gang.do("echo 2 >latest", [1])
    gang.requeue()
    assert gang.sees() == [shards(1, 2) | {"latest": "2", "rng": f"2-{rank}"} for rank in (0, 1)]
    assert gang.saved()[1] == part(1, 1, 2) | {"latest": "2"}

    gang.do("rm -r 1; echo later >rng", [0])
    gang.cancel()
    gang.id, gang.run = gang.daemon.client.rerun(ids=[gang.id], resume=True).ids[0], 1
    assert gang.sees() == [shards(2) | {"latest": "2", "rng": rng} for rng in ("later", "2-1")]
    assert gang.do("ls -A") == ["2\nlatest\nrng\n"] * 2

    daemon = gang.daemon
    if where == "file":  # Two saves of two parts, and an index for each job.
        assert len(list((daemon.root / gang.folder).iterdir())) == 6
    elif where == "s3":
        assert sum(bool(daemon.bucket.get(key)) for key in daemon.bucket.keys(gang.folder)) == 6


def test_kept_parts_count_against_the_quota_only_while_a_save_names_them(start, daemon):
    gang = start()
    for _ in range(3):
        gang.do("head -c 1000000 /dev/urandom >state")
        gang.requeue()
    gang.do("true")
    gang.cancel()
    (held,) = [each for each in daemon.client.kept_files()["largest"] if each["job"] == gang.id]
    assert 4_000_000 < held["size"] < 4_100_000
    used = daemon.client.kept_files()["used"]
    daemon.client.remove_files(ids=[gang.id])
    assert daemon.client.kept_files()["used"] <= used - held["size"]
    assert gang.saved() == {}


def test_a_lost_rank_leaves_the_last_whole_save_in_force(start, daemon):
    gang = start("file", every="1s")
    gang.do(step(1))
    until(lambda: gang.saved() == {0: part(0, 1), 1: part(1, 1)})
    gang.do("exec 3>rng; echo half >&3", [1])  # No round passes while this is half written.
    gang.do(step(2), [0])
    gang.lose(1)

    assert gang.sees() == [shards(1) | {"rng": f"1-{rank}"} for rank in (0, 1)]
    index = json.loads(next((daemon.root / gang.folder).glob("*.json")).read_text())
    named = {(rank, each["slot"]) for save in index["saves"] for rank, each in save.items()}
    until(lambda: len(list((daemon.root / gang.folder).iterdir())) == 1 + len(named))


def test_rank_0_saves_without_a_lost_rank_that_never_wrote_even_after_a_resume(start):
    gang = start()
    for number in "1", "2":
        gang.do("true")
        gang.do(f"rm -f model-*; echo {number} >model-{number}", [0])
        gang.lose(1)
        assert gang.sees() == [{f"model-{number}": number}] * 2
        assert gang.saved() == {0: {f"model-{number}": number}}


def test_a_rank_that_has_succeeded_keeps_its_place_in_later_saves(start):
    gang = start(every="1s")
    gang.do("true")
    gang.tell(1, f"{step(1)}; exit 0")
    until(lambda: gang.daemon.client.job(gang.id)["attempts"][1]["outcome"])
    gang.do(step(2), [0])
    until(lambda: gang.saved() == {0: part(0, 2), 1: part(1, 1)})


def test_a_rank_that_fails_on_a_save_sends_all_to_the_whole_save_before(start):
    gang = start()
    for number in 1, 2:
        gang.do(step(number))
        gang.requeue()
    gang.do("true")
    gang.tell(1, "exit 1")
    gang.run += 1
    assert gang.sees() == [shards(1) | {"rng": f"1-{rank}"} for rank in (0, 1)]


def test_no_save_mixes_moments_while_the_ranks_step_on(start, tmp_path):
    """The ranks take turns, so at any moment rank 0 is at rank 1's step, or at the next."""
    gang = start(every="1s")
    for rank in 0, 1:
        turn = f"{tmp_path}/turn"
        gang.tell(
            rank,
            f"""n=0; while :; do
                {barrier(f"{turn}-$((2 * n + R))")}; echo $n >../next; mv ../next step
                [ $((n % 5))$R != 41 ] || sleep 1; touch {turn}-$((2 * n + R + 1)); n=$((n + 1))
            done""",
        )
    (tmp_path / "turn-0").touch()
    seen = set()

    def has_seen_enough():
        if len(parts := gang.saved() or {}) == 2:
            seen.add((int(parts[0]["step"]), int(parts[1]["step"])))
        return len(seen) >= 2

    until(has_seen_enough)
    assert all(first - second in (0, 1) for first, second in seen), seen


def test_a_daemon_killed_between_two_parts_keeps_the_last_save_and_leaks_nothing(start, daemon):
    gang, bucket = start("s3", every="1s"), daemon.bucket
    gang.do(step(1))
    until(lambda: gang.saved() == {0: part(0, 1), 1: part(1, 1)})
    (key,) = [key for key in bucket.keys(gang.folder) if key.endswith(".json")]
    before = bucket.get(key)
    reached, killed = threading.Event(), threading.Event()

    def stall(call):
        if call.method == "POST" and ".rank-1." in call.target and "uploadId" in call.target:
            reached.set()
            killed.wait(90)
            return refusal(503, "SlowDown")
        return None

    gang.do("exec 3>rng", [1])
    gang.do(step(2), [0])
    bucket.intercept = stall
    gang.do(f"{step(2)}; exec 3>&-", [1])
    assert reached.wait(90)
    daemon.stop(signal.SIGKILL)
    bucket.intercept = lambda call: None
    killed.set()

    assert bucket.get(key) == before
    for rank, each in json.loads(before)["saves"][0].items():
        stored = bucket.get(key.replace(".json", f".rank-{rank}.{each['slot']}.tar"))
        assert hashlib.sha256(stored).hexdigest() == each["sha256"]
    daemon.start()
    until(lambda: gang.saved() == {0: part(0, 1, 2), 1: part(1, 1, 2)})
    until(lambda: not bucket.unfinished_uploads())
    gang.requeue()
    assert gang.sees() == [shards(1, 2) | {"rng": f"2-{rank}"} for rank in (0, 1)]
