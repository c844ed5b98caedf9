"""Ranks start only once all are ready, and all are told the same addresses."""

import asyncio

import pytest

from dispatcher.core import events
from dispatcher.data.contract import DataError, NotReady
from dispatcher.fleet.meetings import Meetings, address_of
from dispatcher.model.states import Outcome
from drivers.contract import SshEndpoint
from tests.support.world import cloud_pool


@pytest.fixture
def world(make_world):
    world = make_world({"aws": cloud_pool({"c": {"cpus": 4, "memory": "16GiB", "price": 1}})})
    world.gang = world.submit(retries=0, job={"nodes": 2})
    world.boot()
    world.ranks = world.job(world.gang).attempts
    for rank in world.ranks:
        world.state.workers[rank.worker].private_address = f"192.0.2.{rank.number}"
    return world


def meetings_of(world):
    meetings = Meetings(world.core.queries.ranks_with)
    for rank in world.ranks:
        meetings.note_addresses(rank.worker, [f"198.51.100.{rank.number}"])
    return lambda rank, worker=None: asyncio.run(meetings.meet(worker or rank.worker, rank.id))


def test_a_rank_waits_for_a_slow_peer_and_a_restart_does_not_strand_it(world):
    first, second = world.ranks
    meet = meetings_of(world)
    with pytest.raises(DataError, match="not a rank"):
        meet(second, first.worker)
    with pytest.raises(NotReady):
        meet(first)
    peers = meet(second)
    assert peers["addresses"] == ["192.0.2.1", "192.0.2.2"] and len(peers["allowed"]) == 4

    world.send(events.AttemptStarted(second.worker, second.id))
    assert meetings_of(world)(first) == peers


@pytest.mark.parametrize(
    ("host", "expected"), [("192.0.2.8", "192.0.2.8"), ("127.0.0.1", "192.0.2.7")]
)
def test_an_endpoints_address_counts_only_if_the_worker_has_it(world, host, expected):
    worker = world.workers()[0]
    worker.private_address, worker.endpoint = None, SshEndpoint(host=host, port=22)
    assert asyncio.run(address_of(worker, ["192.0.2.7", "192.0.2.8"])) == expected


@pytest.mark.parametrize(
    ("first_end", "second_end", "blames_checkpoint", "state"),
    [
        ({"outcome": Outcome.LOST}, {"resume_failed": True}, False, "queued"),
        ({"outcome": Outcome.IDLE}, {"resume_failed": True}, True, "queued"),
        ({"checkpoint_saved": True}, {"resume_failed": True}, False, "failed"),
        ({"outcome": Outcome.OUT_OF_DISK, "blameless": True}, {}, False, "queued"),
    ],
)
def test_an_excuse_counts_only_for_the_rank_that_ended_the_gang(
    world, first_end, second_end, blames_checkpoint, state
):
    for rank, end in zip(world.ranks[::-1], (second_end, first_end), strict=True):
        world.now += 1
        world.send(events.AttemptEnded(rank.worker, rank.id, **{"outcome": Outcome.FAILED} | end))
    job = world.job(world.gang)
    assert job.attempts[1].resume_failed == blames_checkpoint
    assert (job.state == "failed") == (state == "failed")


def test_the_rank_that_exited_first_is_the_cause_though_it_was_slower_to_save(world):
    for rank, code, after_exit in zip(world.ranks, (1, 3), (2, 60), strict=True):
        world.now += 30
        end = {"exit_code": code, "after_exit": after_exit}
        world.send(events.AttemptEnded(rank.worker, rank.id, Outcome.FAILED, **end))
    assert world.job(world.gang).exit_code == 3
