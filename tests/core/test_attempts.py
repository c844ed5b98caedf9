"""An attempt's start, end, cancellation and cost, also across restarts."""

from dataclasses import replace

import pytest

from dispatcher.core import effects, events
from dispatcher.core.events import Impossible
from dispatcher.model.spec import JobSpec
from dispatcher.model.states import Outcome
from tests.support.world import cloud_pool


@pytest.fixture
def world(make_world):
    return make_world(
        {"p": cloud_pool({"t": {"cpus": 2, "memory": "4352MiB", "price": 3.6}})}, idle_timeout="1m"
    )


@pytest.fixture
def job(world):
    id = world.submit(cpus=2)
    world.boot()
    return id


def commands(world):
    """Return the names of the commands about attempts that were sent since the last call."""
    given = [
        type(effect).__name__
        for effect in world.seen(effects.AgentCommand)
        if hasattr(effect, "attempt")
    ]
    world.effects.clear()
    return given


def test_one_impossible_job_refuses_its_whole_submission(world):
    fine, huge = (JobSpec(image="x", resources={"cpus": cpus}) for cpus in (1, 64))
    with pytest.raises(Impossible, match=r"t \(pool p\) has 2 CPUs; the job needs 64") as refusal:
        world.send(events.Submitted("admin", [events.NewJob.of(fine), events.NewJob.of(huge)]))
    world.advance(10)
    assert refusal.value.index == 1
    assert (world.state.containers, world.launched()) == ({}, [])


@pytest.mark.parametrize("outcome", ["failed", "out_of_memory", "timed_out", "setup_failed"])
def test_a_jobs_own_failure_is_final(world, job, outcome):
    world.end(job, Outcome(outcome), exit_code=137)
    ended = world.job(job)
    assert (ended.state, ended.reason.code, ended.exit_code) == ("failed", outcome, 137)
    assert commands(world) == ["StartAttempt", "ForgetAttempt"]


def test_a_cancelled_attempt_keeps_its_capacity_until_it_has_stopped(world, job):
    world.reload(
        {"p": cloud_pool({"t": {"cpus": 2, "memory": "4352MiB", "price": 3.6}}, max_workers=1)}
    )
    following = world.submit(cpus=2)
    assert world.send(events.Cancelled([job, job])) == 1
    assert [world.job(each).state for each in (job, following)] == ["cancelled", "queued"]
    world.end(job, Outcome.SUCCEEDED)
    assert [world.job(each).state for each in (job, following)] == ["cancelled", "running"]


def test_a_result_counts_once_and_only_from_the_attempts_own_worker(world, job):
    attempt = world.attempt(job)
    world.send(events.AttemptEnded("w-other", attempt.id, Outcome.FAILED, 1))
    world.end(job)
    world.end(job, Outcome.FAILED, exit_code=1)
    assert (world.job(job).state, world.attempt(job).exit_code) == ("succeeded", 0)


def test_after_a_restart_a_running_attempt_is_followed_and_not_started_again(world, job):
    world.start(job)
    commands(world)
    world.restart()
    world.connect(world.workers()[0], attempts=[world.attempt(job).id])
    assert commands(world) == ["FollowAttempt"]
    world.end(job)
    assert (world.job(job).state, len(world.job(job).attempts)) == ("succeeded", 1)


def test_a_start_that_never_arrived_is_sent_again(world, job):
    (first,) = world.seen(effects.StartAttempt)
    world.restart()
    world.connect(world.workers()[0])
    assert world.seen(effects.StartAttempt) == [first, replace(first, again=True)]


def test_a_cancel_that_never_arrived_is_sent_again(world, job):
    world.send(events.Cancelled([job]))
    commands(world)
    world.restart()
    world.connect(world.workers()[0], attempts=[world.attempt(job).id])
    assert commands(world) == ["FollowAttempt", "StopAttempt"]


def test_job_costs_with_boot_and_idle_add_up_to_the_bill(world):
    half = world.submit(cpus=1, memory="2GiB")
    world.advance(30)
    world.boot(memory=4352 * 2**20)
    world.advance(110)
    world.end(half, ago=10)
    whole = world.submit(cpus=2, memory="4GiB")
    world.advance(50)
    world.end(whole)
    world.advance(70)
    world.restart()

    # The worker costs a tenth of a cent a second, and was confirmed gone after 250 s.
    assert world.attempt(half).cost == pytest.approx(0.05)
    assert world.attempt(whole).cost == pytest.approx(0.05)
    assert world.state.accounting.spent == pytest.approx(
        {("p", "boot"): 0.03, ("p", "work"): 0.1, ("p", "idle"): 0.12}
    )


def test_ids_rise_even_if_the_clock_steps_back_across_a_restart(world, job):
    world.now -= 3600
    world.restart()
    assert world.submit() > job
