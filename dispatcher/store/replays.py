"""Reads finished jobs back, to run them again or to replay them in a simulation."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from sqlalchemy import Connection, select

from dispatcher.core.events import NewJob
from dispatcher.documents.workload import Job
from dispatcher.model.spec import JobSpec
from dispatcher.model.states import JobState
from dispatcher.store import rows, schema
from dispatcher.store.bulk import in_parts
from dispatcher.store.history import History, Selection
from dispatcher.store.schema import attempts, containers, dependencies, jobs, specs

MOST_PARENTS = 100
"""In a workload, where an array after an array would otherwise name every pair."""

_FINAL = [state for state in JobState if state.final]


def _parents(db: Connection, of: Sequence[Any]) -> dict[tuple[str, int], list[str]]:
    """By submission and gate, what these rows' jobs waited for."""
    gates = {(row.submission, row.gate) for row in of if row.gate is not None}
    found = defaultdict(list)
    for submission in {submission for submission, _ in gates}:
        query = select(dependencies).where(dependencies.c.submission == submission)
        for _, gate, parent in db.execute(query):
            found[submission, gate].append(parent)
    return {gate: found[gate] for gate in gates}


def _finished(db: Connection, selection: Selection, query: Any) -> list[Any]:
    query = query.join(specs, schema.SPEC_OF_JOB).where(jobs.c.state.in_(_FINAL))
    parts = list(in_parts(sorted(set(selection.ids))))
    return [
        row
        for part in parts or [[]]
        for row in db.execute(
            query.where(*replace(selection, ids=part).conditions()).order_by(jobs.c.id)
        )
    ]


def to_rerun(
    history: History, selection: Selection, most: int, now: float
) -> tuple[list[NewJob], list[Sequence[int | str]]]:
    """The finished ones, or over `most`. They wait as before, but not for what has ended.

    Each stays its user's.
    """
    query = select(*jobs.c["id", "submission", "entry", "element", "user"], specs.c.gate)
    with history.reading() as db:
        found = _finished(db, selection, query.limit(most + 1))
        parents = _parents(db, found)
        position = {row.id: index for index, row in enumerate(found)}
        others = history.states({id for ids in parents.values() for id in ids} - position.keys())
        awaited = position | {id: id for id, state in others.items() if not state.final}
        gates = {key: [awaited[id] for id in ids if id in awaited] for key, ids in parents.items()}
        numbers = {key: number for number, key in enumerate(key for key in gates if gates[key])}
        return list(_entries(db, found, numbers, now)), [gates[key] for key in numbers]


def _entries(
    db: Connection, found: list[Any], gates: dict[Any, int], now: float
) -> Iterator[NewJob]:
    for (submission, entry), group in groupby(found, lambda row: (row.submission, row.entry)):
        members = list(group)
        query = select(specs.c.spec).where(specs.c.submission == submission, specs.c.entry == entry)
        spec = JobSpec.model_validate_json(db.execute(query).scalar_one())
        elements = [json.loads(row.element) for row in members if row.element]
        gate = gates.get((submission, members[0].gate))
        yield replace(NewJob.of(spec, gate, now, members[0].user), elements=elements)


def workload(history: History, selection: Selection) -> list[Job]:
    """The finished ones that ran, each by its last attempt."""
    last = (attempts.c.container == containers.c.id) & (attempts.c.number == containers.c.attempts)
    query = (
        select(jobs.c.id, jobs.c.submission, jobs.c.submitted_at, specs.c.gate, attempts.c.shape)
        .add_columns(attempts.c.assigned_at, attempts.c.ended_at)
        .select_from(
            jobs.join(containers, containers.c.id == jobs.c.container).join(attempts, last)
        )
        .where(attempts.c.ended_at.is_not(None), containers.c.origin == jobs.c.id)
    )
    with history.reading() as db:
        found = _finished(db, selection, query)
        parents = _parents(db, found)
    ends = {row.id: row.ended_at for row in found}
    after = {
        gate: tuple(sorted(ends.keys() & ids, key=ends.__getitem__)[-MOST_PARENTS:])
        for gate, ids in parents.items()
    }
    start = min((row.submitted_at for row in found), default=0)
    return [
        Job(
            id=row.id,
            line=0,
            submitted=row.submitted_at - start,
            duration=row.ended_at - row.assigned_at,
            shape=rows.SHAPE.load(row.shape),
            after=after.get((row.submission, row.gate), ()),
        )
        for row in found
    ]
