"""What run times are learned from attempts that an outage of the daemon overlaps."""

import pytest

from dispatcher.core import events
from tests.support.world import cloud_pool

POOLS = {"p": cloud_pool({"c": {"cpus": 2, "memory": "8GiB", "price": 1}})}


@pytest.mark.parametrize(
    ("down_during", "is_learned"), [(None, True), ("staging", False), ("upload", False)]
)
def test_a_wait_for_the_daemon_is_not_learned_as_run_time(make_world, down_during, is_learned):
    world = make_world(POOLS)
    job = world.submit(job={"app": "fit"})
    (worker,) = world.boot()
    attempt = world.attempt(job)

    def spend(phase):
        world.now += 10
        if phase == down_during:
            world.now += 3600
            world.restart_and_reconnect()
            world.now += 1

    spend("staging")
    world.start(job)
    spend("run")
    world.send(events.AttemptUploading(attempt.worker, attempt.id))
    spend("upload")
    world.end(job)

    assert world.job(job).state == "succeeded"
    learned = world.state.estimates.projection(attempt.shape, worker.host)
    assert (learned is not None and learned < 100) if is_learned else learned is None


def test_a_job_that_runs_through_an_outage_is_learned_from(make_world):
    world = make_world(POOLS)
    job = world.submit(job={"app": "fit"})
    (worker,) = world.boot()
    world.start(job)
    world.now += 3600
    world.restart_and_reconnect()
    world.now += 10
    world.end(job)
    assert world.state.estimates.projection(world.attempt(job).shape, worker.host) > 1000
