"""Which messages are sent and when, with the real core and store on a virtual clock."""

import asyncio
from dataclasses import replace

import pytest
from sqlalchemy import event, select

from dispatcher.core import events
from dispatcher.core.changes import Changes
from dispatcher.daemon.telemetry import Telemetry
from dispatcher.model.rules import Retention
from dispatcher.model.spec import JobSpec
from dispatcher.model.states import Outcome
from dispatcher.notify import alerts, digests
from dispatcher.notify.notifier import RETRY_WAITS, Notifier
from dispatcher.store import schema
from dispatcher.store.history import Selection
from dispatcher.store.logs import LogFiles
from dispatcher.store.replays import to_rerun
from dispatcher.store.retention import sweep
from tests.support.postgresql import both_stores
from tests.support.world import cloud_pool

POOLS = {"p": cloud_pool({"c": {"cpus": 4, "memory": "16GiB", "price": 3.6}}, max_workers=2)}
ALL = ["start", "end", "failure"]


class Lab:
    """A world with a notifier whose sends are recorded. `test_sending.py` has the real ones."""

    def __init__(self, world, directory):
        self.world, self.logs = world, LogFiles(directory / "logs")
        self.results = Telemetry().notifications
        self.sent, self.tries, self.dead = [], [], set()
        self._core, self._effects_seen = None, 0

    async def send(self, target, message):
        name = target.url.rpartition("/")[2]
        self.tries.append(name)
        if name in self.dead:
            return "connection refused"
        self.sent.append((name, message))
        return None

    async def messages(self):
        """What each target has got since the last call."""
        world = self.world
        if self._core is not world.core:
            self._core, queries = world.core, world.core.queries
            self.notifier = Notifier(
                world.store, world.history, self.logs, queries, self.results, "lab"
            )
            self.notifier._sender = self
        new, self._effects_seen = world.effects[self._effects_seen :], len(world.effects)
        raised = alerts.of_effects(new, world.config.rules, world.now)
        world.store.commit(Changes(), world.state.last_id, raised)
        await self.notifier.review(world.now)
        await asyncio.gather(*await self.notifier.poll(world.now))
        sent, self.sent = self.sent, []
        return sorted(sent, key=lambda each: each[0])

    async def titles(self):
        return [(to, each.title.removeprefix("[lab] ")) for to, each in await self.messages()]

    def submit(self, *jobs, user="ann", gates=()):
        new = [
            events.NewJob.of(JobSpec(image="x", **job), job_gate, self.world.now, user)
            for job_gate, job in ((job.pop("gate", None), job) for job in jobs)
        ]
        return self.world.send(events.Submitted(user, new, gates=gates))

    def rows(self):
        tables = schema.subscriptions, schema.subscribed_jobs, schema.outbox
        with self.world.history.reading() as db:
            return [row for table in tables for row in db.execute(select(table))]


@pytest.fixture
def make_lab(make_world, tmp_path):
    def make(pools=POOLS, ann=(), **rules):
        def to(*names):
            return {"notify": [f"json://127.0.0.1/{name}" for name in names]}

        users = {"ann": to("ann") | dict(ann), "bob": to("bob"), "admin": to("ops")}
        users["root"] = {"role": "admin", **to("ops")}
        return Lab(make_world(pools, users=users, **rules), tmp_path)

    return make


@both_stores
async def test_a_sweep_gives_one_message_of_each_kind_across_restarts(make_lab):
    lab = make_lab()
    world = lab.world
    sweep = lab.submit({"name": "fit-{{index}}", "array": 4, "notify": ALL})
    subject, jobs = f"Submission fit-{{{{index}}}} ({sweep.id})", sweep.jobs
    assert await lab.titles() == []
    world.boot()
    assert await lab.titles() == [("ann", f"{subject} started")]
    world.advance(100, step=100)
    world.end(jobs[0])
    lab.logs.write(world.attempt(jobs[2]).id, "stderr", 0, b"loading\nloss is NaN\n", 2**20)
    world.end(jobs[2], Outcome.FAILED, 3)
    world.restart_and_reconnect()
    ((_, failure),) = await lab.messages()
    assert failure.title == f"[lab] {subject} has a failure"
    assert "1 succeeded, 1 failed, 2 unfinished" in failure.body
    world.end(jobs[1], Outcome.FAILED, 4)
    assert await lab.titles() == []

    world.send(events.Cancelled([jobs[3]], "ann"))
    assert await lab.titles() == []  # Its cost is known only once it has stopped.
    world.end(jobs[3], Outcome.CANCELLED, None)
    ((to, end),) = await lab.messages()
    assert (to, end.title) == ("ann", f"[lab] {subject} ended: 1 succeeded, 2 failed, 1 cancelled")
    cost = sum(world.job(id).cost for id in jobs)
    assert cost > 0.05 and f"Cost: ${cost:.4f}." in end.body
    assert f"First failure: job fit-2 ({jobs[2]})\nParameters: index=2" in end.body
    assert end.body.endswith("stderr:\n| loading\n| loss is NaN")
    world.restart()
    assert (await lab.titles(), lab.rows()) == ([], [])


async def test_only_the_jobs_that_ask_count_and_a_lone_failure_is_told_once(make_lab):
    lab = make_lab()
    quiet, loud, fine = lab.submit({}, {"notify": ["end", "failure"]}, {}).jobs
    (never,) = lab.submit({"notify": "failure"}).jobs
    (cancelled,) = lab.submit({"notify": ALL, "priority": 0}, user="bob").jobs
    lab.world.boot()
    lab.world.end(quiet, Outcome.FAILED, 1)
    lab.world.end(never)
    assert await lab.titles() == []
    lab.world.end(loud, Outcome.FAILED, 1)
    lab.world.send(events.Cancelled([cancelled], "root"))
    (to_ann, to_bob) = await lab.messages()
    assert (to_ann[0], to_ann[1].title) == ("ann", f"[lab] Job {loud} failed")
    assert to_bob[1].title == f"[lab] Job {cancelled} was cancelled"
    assert "Cancelled by root." in to_bob[1].body
    assert not lab.world.job(fine).state.final and lab.rows() == []


async def test_an_attempt_that_is_retried_is_no_failure_and_no_second_start(make_lab):
    lab = make_lab()
    (job,) = lab.submit({"notify": ALL, "retries": 1}).jobs
    lab.world.boot()
    lab.world.end(job, Outcome.FAILED, 1)
    lab.world.end(job)
    assert await lab.titles() == [("ann", f"Job {job} started"), ("ann", f"Job {job} succeeded")]


@both_stores
async def test_a_job_that_never_ran_tells_of_the_failure_that_it_waited_for(make_lab):
    lab = make_lab()
    chain = {"name": "align"}, {"gate": 0}, {"gate": 1, "notify": "failure"}
    first, _, last = lab.submit(*chain, gates=[[0], [1]]).jobs
    lab.world.boot()
    lab.logs.write(lab.world.attempt(first).id, "stdout", 0, b"no index", 2**20)
    lab.world.end(first, Outcome.FAILED, 1)
    ((_, message),) = await lab.messages()
    assert (message.title, message.severity) == (f"[lab] Job {last} was cancelled", "failure")
    assert f"job align ({first})" in message.body and message.body.endswith("| no index")


async def test_an_admins_rerun_tells_each_owner_of_their_own_jobs(make_lab):
    lab = make_lab()
    job = {"notify": "end", "priority": 0}
    jobs = [lab.submit(dict(job), user=user).jobs[0] for user in ("ann", "bob", "ann")]
    lab.world.send(events.Cancelled(jobs))
    assert len(await lab.titles()) == 3
    new, *_ = to_rerun(lab.world.history, Selection(ids=jobs), 9, lab.world.now, False, False, id)
    again = lab.world.send(events.Submitted("admin", new))
    lab.world.send(events.Cancelled(again.jobs))
    assert await lab.titles() == [
        ("ann", f"Submission {again.id} ended: 2 cancelled"),
        ("bob", f"Job {again.jobs[1]} was cancelled"),
    ]


@both_stores
async def test_the_counts_outlast_retention_and_a_restore(make_lab):
    lab = make_lab()
    world = lab.world
    early, late = lab.submit({"notify": "end"}, {"notify": "end", "priority": 0}).jobs
    world.boot()
    world.end(early, Outcome.FAILED, 1)
    while sweep(world.store, lab.logs, Retention(jobs=1, logs=1), world.now + 10):
        pass
    assert world.job(early) is None
    world.back_up()
    world.send(events.Cancelled([late]))
    world.restore()
    assert await lab.titles() == []
    world.send(events.Cancelled([late]))
    ((_, end),) = await lab.messages()
    assert end.title.endswith("ended: 1 failed, 1 cancelled") and "past its retention" in end.body


def test_a_jobs_end_takes_the_same_statements_in_an_array_of_any_size(make_lab):
    lab = make_lab()
    small, large = (lab.submit({"array": n, "notify": ALL, "priority": 0}) for n in (3, 3000))
    assert len(lab.rows()) == 12
    statements, counts = [], []
    event.listen(
        lab.world._engine, "checkout", lambda db, *_: db.set_trace_callback(statements.append)
    )
    for submission in small, large:
        statements.clear()
        lab.world.send(events.Cancelled(submission.jobs[:1]))
        counts.append(len(statements))
        assert not any(each.startswith("SELECT") for each in statements)
    assert counts[0] == counts[1]


@both_stores
async def test_a_dead_target_gets_a_bounded_number_of_tries(make_lab):
    lab = make_lab()
    lab.dead.add("ann")
    lab.world.send(events.Cancelled(lab.submit({"notify": "end", "priority": 0}).jobs))
    for tries, wait in enumerate([*RETRY_WAITS, 10**6], 1):
        await lab.messages()
        lab.world.now += wait - 1
        await lab.messages()
        assert len(lab.tries) == tries
        lab.world.now += 1
    assert lab.rows() == [] and lab.results.labels("dropped")._value.get() == 1


async def test_a_waiting_message_follows_the_config(make_lab):
    lab = make_lab()
    lab.dead |= {"ann", "bob"}
    for user in "ann", "bob":
        job = {"notify": "end", "priority": 0}
        lab.world.send(events.Cancelled(lab.submit(job, user=user).jobs))
    await lab.messages()
    lab.world.now += RETRY_WAITS[0]
    lab.world.reload(POOLS, users={"ann": {"notify": "json://127.0.0.1/mended"}})
    assert [to for to, _ in await lab.titles()] == ["mended"] and lab.rows() == []


async def test_a_flood_is_joined_into_digests_and_nothing_is_lost(make_lab):
    lab, jobs, got = make_lab(), [], []
    for _ in range(digests.BURST + 5):
        jobs += lab.submit({"notify": "end", "priority": 0}).jobs
        lab.world.send(events.Cancelled(jobs[-1:]))
        got += await lab.messages()
    assert len(got) == digests.BURST
    lab.world.now += digests.INTERVAL
    ((_, digest),) = await lab.messages()
    assert digest.title.endswith("and 4 more") and all(id in digest.body for id in jobs[-5:])

    many = [replace(got[0][1], title=f"job {n}") for n in range(5000)]
    joined = digests.digest([*many, replace(many[0], title="the bad one", severity="failure")])
    assert joined.title == "the bad one, and 5,000 more" and len(joined.body) < 13_000


async def test_a_budget_is_told_of_once_at_each_level_while_its_job_still_runs(make_lab):
    lab = make_lab(ann={"budget": {"amount": 10, "per": "month"}})
    world = lab.world
    lab.submit({"max_runtime": "2h20m", "resources": {"cpus": 4}})
    world.boot()
    world.advance(7000, step=3500)
    assert await lab.titles() == []
    for state, seconds in ("is near its end", 1100), ("is used up", 2000):
        world.advance(seconds, step=seconds)
        title = f"The budget of ann {state}"
        assert await lab.titles() == [("ann", title), ("ops", title)]
        world.restart_and_reconnect()
        world.advance(10)
        assert await lab.titles() == []


async def test_a_budget_that_lets_nothing_run_is_told_of_before_it_is_spent(make_lab):
    lab = make_lab(ann={"budget": {"amount": 10, "per": "day"}})
    lab.submit({"max_runtime": "10h"})
    for _ in range(2):
        (_, message), (other, _) = await lab.messages()
        assert message.title.endswith("does not cover the next job") and other == "ops"
        assert "submit it with a lower max_runtime" in message.body
        assert await lab.titles() == []
        lab.world.advance(86400, step=86400)


@both_stores
async def test_the_cost_cap_is_told_of_once_an_episode(make_lab):
    lab = make_lab(max_hourly_cost=4)
    world, whole = lab.world, {"resources": {"cpus": 4}}
    lab.submit(dict(whole))
    world.boot()
    assert await lab.titles() == []
    for _ in range(2):
        waiting = lab.submit({**whole, "array": 3}).jobs
        assert await lab.titles() == [("ops", "The cost cap holds back 3 jobs")]
        for _ in range(3):
            world.advance(3000, step=3000)
            assert await lab.titles() == []
        world.send(events.Cancelled(waiting))
        world.advance(3600, step=3600)


async def test_a_breaker_that_keeps_opening_is_one_episode(make_lab):
    lab = make_lab({"p": POOLS["p"] | {"boot_timeout": "1m", "max_workers": 5}})
    lab.submit({"array": 20})
    titles = []
    for _ in range(3):
        lab.world.advance(800)
        titles += await lab.titles()
    assert len(lab.world.log_events("launches paused")) > 1
    assert titles == [("ops", "Launches are paused in pool p")]


async def test_gpus_that_fail_together_give_one_message(make_lab):
    gpu = {"count": 2, "model": "T4", "memory": "16GiB"}
    lab = make_lab({"p": cloud_pool({"g": {"cpus": 4, "memory": "16G", "price": 1, "gpu": gpu}})})
    lab.submit({"resources": {"gpu": 1}})
    (worker,) = lab.world.boot()
    broken = [replace(each, fault="Xid 79", lasting=True) for each in worker.hardware.gpus]
    lab.world.send(events.GpusRead(worker.id, broken))
    ((to, message),) = await lab.messages()
    assert to == "ops" and f"dispatcher workers retest {worker.id}" in message.body
    assert all(f"{each.uuid} gets no more work: Xid 79" in message.body for each in broken)


async def test_a_gangs_failure_names_the_rank_that_caused_it(make_lab):
    lab = make_lab()
    world = lab.world
    (job,) = lab.submit({"nodes": 2, "notify": ["failure"]}).jobs
    world.boot()
    for rank, said in zip(world.job(job).attempts, (b"loss is NaN\n", b"no peer\n"), strict=True):
        lab.logs.write(rank.id, "stderr", 0, said, 2**20)
        world.now += 1
        world.send(events.AttemptEnded(rank.worker, rank.id, Outcome.FAILED, 3))
    ((_, failure),) = await lab.messages()
    assert "Reason: Rank 0: It exited" in failure.body
    assert "rank 0's stderr:\n| loss is NaN" in failure.body and "no peer" not in failure.body
