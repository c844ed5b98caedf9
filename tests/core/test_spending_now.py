"""What the overview reads from the core: spending up to now, and why work waits."""

import pytest

from dispatcher.core import accounts, events
from dispatcher.model.money import day_of
from dispatcher.model.spec import JobSpec
from dispatcher.model.states import WorkerState
from dispatcher.store import costs
from tests.support.world import cloud_pool

TYPES = {"two": {"cpus": 2, "memory": "8GiB", "price": 3.6}}


def assert_agrees_with_the_report(world):
    today = range(day_of(world.now), day_of(world.now) + 1)

    def reported(**filters):
        query = costs.CostQuery(today, **filters)
        return world.history.ask(costs.report, query, world.now).total["total"]

    queries = world.core.queries
    assert queries.bill_today(world.now) == pytest.approx(reported())
    assert queries.spending(["ann"], world.now)["ann"].today == pytest.approx(reported(user="ann"))
    return reported()


def test_todays_cost_is_the_reports_through_midnight_a_workers_end_and_a_restart(make_world):
    world = make_world({"p": cloud_pool(TYPES)}, users={"ann": {}})
    world.now = (day_of(world.now) + 1) * 86400 - 100
    world.send(events.Tick())
    job = world.submit(user="ann")
    world.advance(20)
    (worker,) = world.boot()
    world.start(job)
    world.advance(30)
    assert assert_agrees_with_the_report(world) == pytest.approx(0.05)
    assert world.core.queries.spending(["ann"], world.now)["ann"].accruing == pytest.approx(0.03)

    world.advance(60)
    assert assert_agrees_with_the_report(world) == pytest.approx(0.01)
    accounts.charge_traffic(world.state, world.state.attempts[world.attempt(job).id], worker, 2)
    world.end(job)
    world.command(worker, "terminate")
    world.advance(120)
    assert worker.state is WorkerState.GONE
    before = assert_agrees_with_the_report(world)
    world.restart()
    assert assert_agrees_with_the_report(world) == before > 2


@pytest.mark.parametrize("mode", ["drain", "hold"])
def test_a_job_behind_a_full_pool_is_told_of_the_workers_that_take_no_jobs(make_world, mode):
    world = make_world({"p": cloud_pool(TYPES, max_workers=2)})
    world.submit(2, cpus=2)
    first, second = world.boot()
    job = world.submit(cpus=2)
    gang = world.submit(cpus=2, job={"nodes": 2})
    assert "mode" not in world.why(job).message
    world.command(first, mode)
    assert f"Worker {first.id} is in {mode} mode and takes no new jobs" in world.why(job).message
    world.command(second, mode)
    for each in job, gang:
        reason = world.why(each)
        assert reason.code == "max_workers"
        assert f"and 1 other are in {mode} mode and take no new jobs" in reason.message
        assert "`dispatcher workers resume w-" in reason.message


def test_the_summary_gives_a_job_without_a_container_the_code_that_why_gives(make_world):
    world = make_world({"p": cloud_pool(TYPES)})

    def new(gate=None, **keys):
        spec = JobSpec(image="x", **keys)
        return events.NewJob.of(spec, now=world.now, user="admin", gate=gate)

    jobs = [new(priority=0), new(gate=0), new(gate=0), new(reuse=True)]
    world.send(events.Submitted("admin", jobs, gates=[[0]]))
    reasons = world.core.queries.reasons(world.now)
    summary = {each.code: each for each in reasons.summary()}
    assert {code: each.containers for code, each in summary.items()} == {
        "after": 2,
        "held": 1,
        "resolving": 1,
    }
    assert summary["after"].message == reasons.of_queued_job(summary["after"].job).message
