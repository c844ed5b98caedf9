"""Selecting jobs by name, time and worker, on both databases."""

from fnmatch import fnmatchcase

import pytest
from sqlalchemy import event

from dispatcher.model.moments import parse_moment
from dispatcher.model.states import JobState, Outcome
from dispatcher.store.history import Selection
from tests.support.postgresql import both_stores, only_sqlite
from tests.support.world import cloud_pool

POOLS = {"p": cloud_pool({"c": {"cpus": 2, "memory": "8GiB", "price": 1}})}
NAMES = ["fit-1", "fit-2", "fit-10", "Fit-1", "fit_1", "f%", "a[1]", "a]", "a\\b", "é.(\n", "a-"]
PATTERNS = (
    r"fit-* fit-? fit-[!1] fit-[0-1]* fit_1 f% * ?.(? a[[]1] a[* a[]] a\b a[x-] fit f.* a[z-a]"
)


def selected(world, **selection):
    return world.history.jobs(Selection(**selection), limit=100)


@both_stores
def test_a_name_pattern_matches_as_in_a_shell(make_world):
    world = make_world(POOLS)
    for name in (None, *NAMES):
        world.submit(priority=0, job={"name": name})
    for pattern in PATTERNS.split():
        expected = [name for name in NAMES if fnmatchcase(name, pattern)]
        assert [job.name for job in selected(world, name=pattern)] == expected, pattern


@both_stores
def test_jobs_are_selected_by_when_they_were_submitted_and_where_they_ran(make_world):
    world = make_world(POOLS)
    moved, stayed = world.submit(2)
    (first,) = world.boot()
    world.advance(100, step=100)
    since = world.now
    world.end(moved, Outcome.LOST, None)
    (second,) = world.boot()
    later = world.submit(priority=0)

    def ids(**selection):
        found = [job.id for job in selected(world, **selection)]
        assert sum(world.history.count(Selection(**selection)).values()) == len(found)
        return found

    assert (ids(since=since), ids(since=since + 0.5), ids(since=-1)) == (
        [later],
        [],
        [moved, stayed, later],
    )
    assert (ids(worker=first.id), ids(worker=second.id)) == ([moved, stayed], [moved])
    assert ids(worker=first.id, is_still_on_worker=True) == [stayed]


@only_sqlite
def test_a_narrow_selection_of_a_users_jobs_does_not_read_all_of_them(make_world):
    world = make_world(POOLS)
    world.submit(1000, priority=0)
    job = world.job(world.submit(job={"app": "rare", "labels": {"run": "7"}}))
    world.boot()
    steps = []
    event.listen(
        world.history.engine,
        "checkout",
        lambda connection, *_: connection.set_progress_handler(lambda: steps.append(1), 1),
    )
    for narrow in (
        {"states": [JobState.RUNNING]},
        {"submission": job.submission},
        {"app": "rare"},
        {"app": "rare", "states": [JobState.RUNNING]},
        {"labels": [("run", "7")]},
        {"ids": [job.id, *(f"j-{number}" for number in range(4))]},
    ):
        steps.clear()
        selection = Selection(user="admin", **narrow)
        assert sum(world.history.count(selection).values()) == 1
        assert [each.id for each in world.history.jobs(selection, limit=5)] == [job.id]
        assert world.history.unfinished(selection) == [job.id]
        assert 0 < len(steps) < 1000, narrow


NOW = 1_800_000_000  # 2027-01-15T08:00Z


@pytest.mark.parametrize(
    ("text", "hours_ago"),
    [
        ("90m", 1.5),
        ("2 days ago", 48),
        ("Yesterday", 32),
        ("2027-01-15", 8),
        ("2027", 14 * 24 + 8),
        ("2027-01-15T08:00+01:00", 1),
        ("2027-01-15 06:00 UTC", 2),
    ],
)
def test_a_time_is_a_duration_a_day_or_a_moment(text, hours_ago):
    assert parse_moment(text, NOW) == NOW - hours_ago * 3600


@pytest.mark.parametrize(
    ("text", "message"),
    [("30", "is not a time"), ("01/02/2027", "is not a time"), ("2027-01-15 09:00", "time zone")],
)
def test_an_ambiguous_time_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        parse_moment(text, NOW)
