"""What the daemon remembers of each gang's rounds."""

import asyncio
from types import SimpleNamespace

import pytest

from dispatcher.data import gang_rounds
from dispatcher.data.gang_checkpoints import GangCheckpoint
from tests.support.world import cloud_pool


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_gang_is_remembered_until_it_has_ended(make_world, monkeypatch, has_ended):
    monkeypatch.setattr(gang_rounds, "_HOLD_SECONDS", 0)
    world = make_world({"p": cloud_pool({"t": {"cpus": 4, "memory": "16G", "price": 1}})})
    jobs = world.submit(), world.submit()
    world.boot()
    first, second = (world.attempt(job).container for job in jobs)
    rounds = gang_rounds.Rounds()

    def have_both_succeeded(container, rank):
        shape = SimpleNamespace(nodes=2)
        attempt = SimpleNamespace(id="a", container=container, run=1, rank=rank, shape=shape)
        checkpoint = GangCheckpoint(None, world.history, asyncio.to_thread, None, attempt, "", None)
        request = SimpleNamespace(step="succeeded", upload="", version="", is_new=False)
        return rounds.answer(checkpoint, request)

    async def ask():
        assert not await have_both_succeeded(first, 0)
        if has_ended:
            world.start(jobs[0])
            world.end(jobs[0])
        assert not await have_both_succeeded(second, 0)
        return await have_both_succeeded(first, 1)

    assert asyncio.run(ask()) != has_ended
