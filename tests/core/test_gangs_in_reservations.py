"""Gangs in capacity that is already paid for: they wait for it, and outlive a block's end."""

from dataclasses import replace

import pytest

from dispatcher.core import effects, events
from dispatcher.model.states import Outcome, WorkerState
from drivers.contract import InstanceState, Prepaid
from tests.planner.test_gangs import THREE, TYPES, end, ranks, running
from tests.support.postgresql import both_stores
from tests.support.world import cloud_pool

HOUR = 3600
NOTICE = 360
"""The seconds before a block's end at which a job with a checkpoint is told to stop."""
SAVES = {"checkpoint": {"path": "ck", "url": "s3://bucket/ck/", "every": "10m"}}


@pytest.fixture
def reserved(make_world):
    """Makes a world with a reservation of three for each time given, at which that one ends."""

    def make(*lasting, **rules):
        rules = {"idle_timeout": "10h", "max_fault_retries": 0, **rules}
        world = make_world({"aws": cloud_pool(TYPES)}, **rules)
        (offer,) = world._offers("aws")
        world.ends = [each and world.now + each for each in lasting]
        world._offers = lambda pool: (
            [offer]
            + [
                replace(offer, price=0.01, prepaid=Prepaid(id=f"cr-{n}", count=3), expires_at=at)
                for n, at in enumerate(world.ends, 1)
            ]
        )
        world.restart()
        return world

    return make


def skip_to(world, time):
    seconds = int(time - world.now)
    world.advance(seconds, step=seconds)


def workers_of(world, job):
    return [world.state.workers[each.worker] for each in ranks(world, job)]


def places(world, job):
    """The reservations in which the job's latest run is. Ordinary capacity is the empty string."""
    return {each.offer.prepaid_id for each in workers_of(world, job)}


def test_every_rank_has_notice_of_a_blocks_end(reserved):
    world = reserved(HOUR)
    job = running(world, **SAVES)
    told = {(each.worker, each.at) for each in world.seen(effects.SetExpiry)}
    assert told == {(each.worker, world.ends[0]) for each in ranks(world, job)}
    skip_to(world, world.ends[0] - NOTICE - 1)
    assert [each.mode for each in workers_of(world, job)] == ["run"] * 3
    world.advance(1)
    assert [each.mode for each in workers_of(world, job)] == ["drain"] * 3


@both_stores
@pytest.mark.parametrize(
    "ends",
    [
        {0: Outcome.PREEMPTED, 1: Outcome.PREEMPTED, 2: Outcome.PREEMPTED},
        {2: Outcome.PREEMPTED, 1: Outcome.CANCELLED, 0: Outcome.CANCELLED},
        {1: Outcome.FAILED, 2: Outcome.IDLE, 0: Outcome.PREEMPTED},
        {0: Outcome.FAILED, 2: Outcome.PREEMPTED, 1: Outcome.SUCCEEDED},
    ],
    ids=["together", "one is first", "a peer fails first", "rank 0 fails first"],
)
def test_a_gang_carries_on_outside_a_block_from_its_save_and_spends_no_retry(reserved, ends):
    world = reserved(HOUR)
    job = running(world, retries=1, expected_runtime="5h", **SAVES)
    first = ranks(world, job)
    skip_to(world, world.ends[0] - NOTICE)
    for number, outcome in ends.items():
        end(world, first[number], outcome, 143, checkpoint_saved=number == 0)
        world.restart_and_reconnect()
    world.boot()

    assert [each.run for each in ranks(world, job)] == [2] * 3
    assert places(world, job) == {""}
    container = world.state.jobs.container_of[job]
    assert (container.retries, container.faults, container.shape.outlasted) == (1, 0, 0)
    assert [each.head_start for each in container.wanted] == pytest.approx([HOUR - NOTICE] * 3)
    world.advance(60)
    assert len(world.running_instances()) == 3


def test_a_gang_whose_block_ended_while_the_daemon_was_down_spends_no_retry(reserved):
    world = reserved(HOUR)
    job = running(world, expected_runtime="5h", **SAVES)
    world.now += 3 * HOUR
    for worker in world.workers():
        world.set_instance(worker.instance, state=InstanceState.TERMINATED)
    world.restart()
    world.advance(10)
    world.boot()
    assert world.outcomes(job) == [Outcome.PREEMPTED] * 3 + [None] * 3
    assert places(world, job) == {""}
    saved = [each.head_start for each in world.state.jobs.container_of[job].wanted]
    assert saved == pytest.approx([HOUR - NOTICE - 600] * 3)


def test_the_time_until_a_lost_rank_is_given_up_is_not_taken_for_saved_work(reserved):
    world = reserved(None, max_fault_retries=1)
    job = running(world, expected_runtime="5h", **SAVES)
    *others, lost = ranks(world, job)
    world.advance(HOUR - 1, step=HOUR)
    for rank in others:
        end(world, rank, Outcome.FAILED, 1, checkpoint_saved=rank.rank == 0)
    world.advance(300, step=300)
    world.set_instance(world.state.workers[lost.worker].instance, state=InstanceState.TERMINATED)
    world.advance(120)
    world.boot()
    saved = [each.head_start for each in world.state.jobs.container_of[job].wanted]
    assert saved == pytest.approx([HOUR] * 3)


def test_a_gang_goes_on_in_the_next_block(reserved):
    world = reserved(HOUR, 9 * HOUR)
    job = running(world, **SAVES)
    assert places(world, job) == {"cr-1"}
    skip_to(world, world.ends[0] - NOTICE)
    for rank in ranks(world, job):
        end(world, rank, Outcome.PREEMPTED, 143, checkpoint_saved=rank.rank == 0)
    world.boot()
    assert places(world, job) == {"cr-2"}


@pytest.mark.parametrize(
    ("job", "place"),
    [({"max_runtime": "2h"}, ""), ({"max_runtime": "20m"}, "cr-1"), (SAVES, "cr-1"), ({}, "")],
)
@pytest.mark.parametrize("has_workers", [False, True])
def test_a_gang_starts_in_a_block_only_if_it_can_end_or_save(reserved, job, place, has_workers):
    world = reserved(HOUR)
    if has_workers:
        for rank in ranks(world, running(world, app="other", **SAVES)):
            end(world, rank)
    assert places(world, running(world, **job)) == {place}


@pytest.mark.parametrize("fails", [False, True])
def test_a_gang_whose_last_boot_has_used_up_the_block_starts_outside(reserved, fails):
    world = reserved(1300)
    job = world.submit(job=THREE | SAVES)
    *early, late = world.workers()
    assert late.offer.prepaid
    for worker in early:
        world.connect(worker)
    world.advance(420, step=60)
    if fails:
        world.send(events.BootFailed(late.id, "no disk"))
    else:
        world.connect(late)
    assert not world.state.attempts
    world.boot()
    world.boot()  # After a failed boot, a few workers are tried first.
    assert places(world, job) == {""}


def test_a_gang_that_may_run_nowhere_else_waits_after_its_block(reserved):
    world = reserved(HOUR, max_hourly_cost=2)
    job = running(world, **SAVES)
    skip_to(world, world.ends[0] - NOTICE)
    for rank in ranks(world, job):
        end(world, rank, Outcome.PREEMPTED, 143, checkpoint_saved=rank.rank == 0)
    skip_to(world, world.ends.pop())
    world.advance(3 * HOUR, step=HOUR // 2)
    assert world.job(job).state == "queued"
    assert "max_hourly_cost is $2" in world.why(job).message
    assert not world.running_instances()


def with_idle_workers(world):
    small = world.submit(2, cpus=4)
    world.boot()
    for each in small:
        world.end(each)
    return world


@pytest.mark.parametrize(
    ("job", "place"),
    [
        ({"deadline": "9h", "expected_runtime": "2h"}, "cr-1"),
        ({"deadline": "9h"}, "cr-1"),
        ({"deadline": "125m", "expected_runtime": "2h"}, ""),
        ({"deadline": "1h", "expected_runtime": "2h"}, ""),
        ({"deadline": "10m"}, ""),
    ],
)
def test_idle_workers_make_way_for_a_gang_whose_deadline_can_afford_that(reserved, job, place):
    world = with_idle_workers(reserved(None))
    gang = world.submit(job=THREE | job)
    world.advance(60)
    world.boot()
    assert places(world, gang) == {place}


def test_a_gang_waits_for_slow_terminations_only_while_its_deadline_allows(reserved):
    world = with_idle_workers(reserved(None))
    world.lists_are_answered = False  # So no termination is confirmed.
    began = world.now
    gang = world.submit(job=THREE | {"deadline": "3h", "expected_runtime": "2h"})
    while not world.workers(WorkerState.BOOTING):
        assert world.now < began + HOUR
        world.advance(30, step=30)
    boot_timeout = world.state.rules.pools["aws"].boot_timeout
    assert HOUR - 2 * boot_timeout - 60 <= world.now - began <= HOUR - boot_timeout
    world.boot()
    assert places(world, gang) == {""}
