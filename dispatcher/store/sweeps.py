"""Lists jobs with each array as one row, a *sweep*.

An array's jobs have consecutive ids, and its spec has their range. So a listing can skip a sweep,
and can count its states and add up its cost from ranges of indexes, without reading its jobs.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, func, select

from dispatcher.model.money import JOB_USES
from dispatcher.model.states import JobState
from dispatcher.store.history import Selection
from dispatcher.store.schema import SPEC_OF_JOB, costs, jobs, specs


def _in_range(id: ColumnElement[str]) -> ColumnElement[bool]:
    # PostgreSQL's BETWEEN does not take the COLLATE that comes with each parameter.
    return (id >= bindparam("first")) & (id <= bindparam("last"))


_COUNTS = select(
    *(
        select(func.count())
        .where(jobs.c.state == state.value, _in_range(jobs.c.id))
        .scalar_subquery()
        for state in JobState
    )
)
_COST = select(func.coalesce(func.sum(costs.c.dollars), 0.0)).where(
    _in_range(costs.c.subject), costs.c.use.in_(JOB_USES)
)
_DESCRIPTION = (
    select(*jobs.c["submission", "user", "app", "submitted_at"])
    .add_columns(*specs.c["first_job", "last_job", "spec"])
    .join(specs, SPEC_OF_JOB)
    .where(jobs.c.id == bindparam("job"), specs.c.first_job.is_not(None))
)


@dataclass(frozen=True, slots=True)
class Sweep:
    """An array's jobs as last committed, in numbers."""

    first_id: str
    last_id: str
    name: str | None
    """The name as it was submitted, with its placeholders."""
    submission: str
    user: str
    app: str | None
    submitted_at: float
    counts: dict[JobState, int]
    cost: float
    """The dollars for the attempts that have ended."""


@dataclass(frozen=True, slots=True)
class Group:
    """One row of a listing: the selected jobs of a sweep, or a job on its own."""

    job: str
    """The id of one of the selected jobs."""
    selected: int = 1
    sweep: Sweep | None = None

    @property
    def first_id(self) -> str:
        """The lowest id that the row covers."""
        return self.sweep.first_id if self.sweep else self.job

    @property
    def last_id(self) -> str:
        """The highest id that the row covers."""
        return self.sweep.last_id if self.sweep else self.job


def sweep_of(db: Connection, job: str) -> Sweep | None:
    """Return the sweep that the job is part of, or None if it is part of none."""
    row = db.execute(_DESCRIPTION, {"job": job}).first()
    if row is None:
        return None
    ends = {"first": row.first_job, "last": row.last_job}
    return Sweep(
        first_id=row.first_job,
        last_id=row.last_job,
        name=json.loads(row.spec).get("name"),
        submission=row.submission,
        user=row.user,
        app=row.app,
        submitted_at=row.submitted_at,
        counts=dict(zip(JobState, db.execute(_COUNTS, ends).one(), strict=True)),
        cost=db.execute(_COST, ends).scalar_one(),
    )


def _splits_sweeps(selection: Selection) -> bool:
    """Return whether the selection can tell a sweep's jobs apart by anything but their states."""
    by_id = selection.ids or selection.from_id or selection.to_id
    return bool(by_id or selection.name or selection.labels or selection.worker)


def groups(
    db: Connection, selection: Selection, limit: int, after: str | None, newest_first: bool
) -> list[Group]:
    """Return up to `limit` rows of the selected jobs, by id, from just past the id `after`."""
    find = _by_grouping if _splits_sweeps(selection) else _by_skipping
    return list(islice(find(db, selection, limit, after, newest_first), limit))


def _past(query: Any, after: str | None, newest_first: bool) -> Any:
    if after is None:
        return query
    return query.where(jobs.c.id < after if newest_first else jobs.c.id > after)


def _by_skipping(
    db: Connection, selection: Selection, limit: int, after: str | None, newest_first: bool
) -> Iterator[Group]:
    """Yield rows by walking an index, and jumping to the other end of each sweep."""
    query = select(jobs.c.id, jobs.c.element.is_not(None)).where(*selection.conditions())
    query = query.order_by(jobs.c.id.desc() if newest_first else jobs.c.id).limit(limit)
    while found := db.execute(_past(query, after, newest_first)).all():
        for id, is_of_array in found:
            sweep = sweep_of(db, id) if is_of_array else None
            if sweep is None:
                after = id
                yield Group(id)
                continue
            after = sweep.first_id if newest_first else sweep.last_id
            yield Group(id, sum(sweep.counts[s] for s in set(selection.states or JobState)), sweep)
            break


def _by_grouping(
    db: Connection, selection: Selection, limit: int, after: str | None, newest_first: bool
) -> Iterator[Group]:
    """Yield rows from one pass, for filters that would cost as much again after every jump."""
    first = func.min(jobs.c.id)
    query = select(first, func.count()).where(*selection.conditions())
    # By the plain column, SQLite would walk the index of submissions and look up every job.
    query = query.group_by(jobs.c.entry, func.lower(jobs.c.submission))
    query = query.order_by(first.desc() if newest_first else first).limit(limit)
    for id, selected in db.execute(_past(query, after, newest_first)).all():
        yield Group(id, selected, sweep_of(db, id))


def within(sweep: Sweep, selection: Selection) -> Selection:
    """Return the selection, narrowed to the sweep's jobs."""
    # Given a user, SQLite would walk that index and look up each job, though all are that user's.
    user = None if selection.user == sweep.user else selection.user
    return replace(selection, user=user, from_id=sweep.first_id, to_id=sweep.last_id)


def count_newer(db: Connection, selection: Selection, than: str) -> int:
    """Return how many of the selected jobs have an id above this one."""
    query = select(func.count()).where(*selection.conditions(), jobs.c.id > than)
    return db.execute(query).scalar_one()
