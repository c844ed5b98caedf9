"""Right-sizing of containers that jobs share, while a reload or a restart changes apps' rules."""

import pytest

from dispatcher.core import events
from dispatcher.model.states import Outcome
from tests.core.test_sizing import REQUEST, SMALL, TYPES, given, submit, teach
from tests.support.world import cloud_pool

POOLS = {"p": cloud_pool(TYPES, min_workers=1, max_workers=1)}


@pytest.fixture
def world(make_world):
    world = make_world(POOLS)
    world.boot()
    teach(world)
    return world


def turn_on(world, *apps):
    world.reload(POOLS, apps={app: {"right_size": True} for app in apps})


def identical(world, right_size=None, **job):
    id = submit(world, reuse=True, right_size=right_size, **job)
    world.send(events.Resolved(id, "key"))
    return id


def share(world, first, second):
    return world.state.jobs.container_of[first] is world.state.jobs.container_of[second]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("joiner", "is_cut"), [({"right_size": False}, False), ({"app": "other"}, False), ({}, True)]
)
def test_turning_an_app_on_cuts_a_container_only_if_all_its_jobs_allow(
    world, joiner, is_cut, restarts
):
    blocker = submit(world, right_size=False)
    first, second = identical(world), identical(world, **joiner)
    assert share(world, first, second)

    turn_on(world, "align")
    if restarts:
        world.restart_and_reconnect()
    world.end(blocker)

    assert (given(world, second) != REQUEST) == is_cut


def test_a_container_stays_whole_when_its_first_job_leaves_and_others_teach_more(world):
    blocker = submit(world, right_size=False)
    teacher = submit(world)
    first, whole = identical(world), identical(world, False)
    turn_on(world, "align")
    world.send(events.Cancelled([first]))
    world.end(blocker)
    world.end(teacher, usage=SMALL)

    assert given(world, whole) == REQUEST


def test_a_container_that_queues_again_stays_whole(world):
    first, whole = identical(world), identical(world, False)
    turn_on(world, "align")
    world.end(first, Outcome.CANCELLED)

    assert (len(world.job(whole).attempts), given(world, whole)) == (2, REQUEST)


def test_turning_a_joiners_app_off_gives_the_container_its_whole_request(world):
    turn_on(world, "align")
    blocker = submit(world, right_size=False)
    first, second = identical(world, True), identical(world)
    assert share(world, first, second)

    turn_on(world)
    world.end(blocker)

    assert given(world, second) == REQUEST


@pytest.mark.parametrize("restarts", [False, True])
def test_no_job_joins_an_attempt_that_was_cut_before_its_app_was_turned_off(world, restarts):
    turn_on(world, "align")
    cut = identical(world)
    assert given(world, cut) != REQUEST

    turn_on(world)
    if restarts:
        world.restart_and_reconnect()

    assert not share(world, cut, identical(world, False))
