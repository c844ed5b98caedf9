"""What a stop means follows from its stored reason, and from nothing else."""

import pytest

from dispatcher.core import effects, events, stopping
from dispatcher.model.states import Outcome, StopReason
from drivers.contract import NoCapacity
from tests.support.world import cloud_pool

POOLS = {"aws": cloud_pool({"c": {"cpus": 1, "memory": "8GiB", "price": 1}})}


def running(world, user="admin"):
    job = world.submit(user=user, job={"max_runtime": "1h"})
    world.boot()
    world.start(job)
    return job


def budget(amount):
    return {"ann": {"budget": {"amount": amount, "per": "month", "stop_running": True}}}


def test_every_reason_has_a_policy():
    assert stopping.POLICIES.keys() == set(StopReason)


@pytest.mark.parametrize("users", [{"ann": {}}, budget(1000)])
def test_a_stop_that_nobody_recorded_is_a_fault_whether_or_not_there_is_a_budget(make_world, users):
    world = make_world(POOLS, users=users)
    job = running(world, "ann")
    for _ in range(6):
        assert not world.job(job).state.final
        world.boot()
        world.end(job, Outcome.CANCELLED, 143)

    assert world.job(job).state == "failed"
    assert "no record" in world.job(job).reason.message


def test_a_stop_for_a_budget_outlasts_a_restart_and_the_budget_itself(make_world):
    world = make_world(POOLS, users=budget(1000), max_fault_retries=0)
    job = running(world, "ann")
    world.advance(100)
    world.reload(POOLS, users=budget(0.01))
    world.reload(POOLS, users={"ann": {}}, max_fault_retries=0)
    world.effects.clear()

    world.restart_and_reconnect()
    assert [each.attempt for each in world.seen(effects.StopAttempt)] == [world.attempt(job).id]
    world.end(job, Outcome.CANCELLED, 143)

    first, second = world.job(job).attempts
    assert (first.stop_reason, second.stop_reason) == (StopReason.BUDGET, None)
    assert "budget was spent" in first.message


@pytest.mark.parametrize("then", ["it stops", "its worker is lost", "it is discarded"])
def test_a_cancelled_interactive_job_first_keeps_its_outputs_and_never_runs_again(make_world, then):
    world = make_world(POOLS)
    job = world.submit(job={"idle_timeout": "1h", "outputs": [{"path": "book"}]}, retries=3)
    world.boot()
    world.start(job)
    world.send(events.Cancelled([job]))
    world.effects.clear()

    world.restart_and_reconnect()
    assert [each.keep_outputs for each in world.seen(effects.StopAttempt)] == [True]
    world.send(events.Cancelled([job]))
    assert (world.job(job).state, world.seen(effects.StopAttempt)[-1].keep_outputs) == (
        "running",
        True,
    )
    if then == "it is discarded":
        world.send(events.Cancelled([job], discard=True))
        assert not world.seen(effects.StopAttempt)[-1].keep_outputs
    else:
        world.end(job, Outcome.IDLE if then == "it stops" else Outcome.LOST, None)

    ended = world.job(job)
    assert (ended.state, ended.reason.code, len(ended.attempts)) == ("cancelled", "cancelled", 1)
    if then == "it is discarded":  # Its worker was already keeping the outputs.
        world.end(job, Outcome.IDLE, None)
    assert world.outcomes(job) == ["lost" if then == "its worker is lost" else "cancelled"]


@pytest.mark.parametrize("uploaded", [1, 0], ids=["in time", "too late"])
@pytest.mark.parametrize("reason", ["requeued", "moved", "yielded", "budget"])
def test_a_cancel_during_another_stop_keeps_outputs_and_ends_the_job(make_world, reason, uploaded):
    types = {"c": {"cpus": 1, "memory": "8GiB", "price": 3, "spot_price": 1}}
    pools = {"aws": cloud_pool(types, max_workers=1 if reason == "yielded" else 2)}
    world = make_world(pools, users=budget(1000), idle_timeout=0)
    world.refuse = lambda launch: launch.offer.spot and NoCapacity("none")
    saves = {"checkpoint": {"path": "ck"}, "expected_runtime": "10h", "max_runtime": "20h"}
    outputs = {"outputs": [{"path": "log", "when": "always"}]}
    job = world.submit(user="ann", spot="prefer", retries=3, job=saves | outputs)
    world.boot()
    world.start(job)
    world.advance(600, step=300)
    if reason == "requeued":
        world.send(events.Requeued([job], "ann"))
    elif reason == "moved":
        world.refuse = lambda launch: None
        world.advance(400, step=200)
        world.boot()
    elif reason == "yielded":
        urgent = world.submit(job={"urgent": True})
        world.advance(1)
    else:
        world.reload(pools, users=budget(0.01), idle_timeout=0)
    assert world.attempt(job).stop_reason == reason

    assert world.send(events.Cancelled([job])) == 1
    assert [each.keep_outputs for each in world.seen(effects.StopAttempt)] == [False, True]
    assert world.job(job).state == "running"
    for _ in range(2):  # A worker repeats its report until it is told to forget the attempt.
        world.end(job, Outcome.IDLE if uploaded else Outcome.CANCELLED, 143, uploaded=uploaded)
    assert len(world.seen(effects.Publish)) == uploaded
    for publish in world.seen(effects.Publish):
        world.send(events.Published(publish.container, job, []))

    ended = world.job(job)
    assert (ended.state, ended.reason.code, len(ended.attempts)) == ("cancelled", "cancelled", 1)
    assert [each["stop_reason"] for each in world.log_events("attempt ended")] == ["closed"]
    assert world.outcomes(job) == ["cancelled"]
    if reason == "yielded":
        world.end(urgent)
    world.advance(600, step=100)
    later = world.job(job)
    assert (later.state, later.ended_at, len(later.attempts)) == ("cancelled", ended.ended_at, 1)
    assert world.running_instances() == []
