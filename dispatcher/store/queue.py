"""Writes and loads the queue's part of the store: submissions, jobs and containers."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, select

from dispatcher.core.changes import Changes, Submission
from dispatcher.model import arrays
from dispatcher.model.records import Blocked, Container, Gate
from dispatcher.model.states import JobState
from dispatcher.store import rows, schema
from dispatcher.store.bulk import each_row, inserting, updating, upserting

_SUBMISSIONS = inserting(schema.submissions, "id user idempotency_key digest")
_SPECS = inserting(schema.specs, "submission entry spec shape retries gate")
_DEPENDENCIES = inserting(schema.dependencies, "submission gate parent")
_JOBS = inserting(
    schema.jobs, "id submission entry element user name app priority state container submitted_at"
)
_LABELS = inserting(schema.labels, "job key value")
_STATUSES = updating(schema.jobs, "id state priority ended_at exit_code reason")
_BINDINGS = updating(schema.jobs, "id container")
_CONTAINERS = upserting(
    schema.containers,
    "id origin shape priority state queued_at attempts retries faults asked_memory",
    fixed="origin",
)

_OPEN = [state.value for state in JobState if not state.final]


def write(db: Connection, changes: Changes) -> None:
    new = changes.submissions
    _SUBMISSIONS.run(
        db, ((s.id, s.request.user, s.request.idempotency_key, s.request.digest) for s in new)
    )
    _SPECS.run(db, (row for submission in new for row in _spec_rows(submission)))
    _DEPENDENCIES.run(
        db, ((s.id, gate, job) for s in new for gate, jobs in s.parents.items() for job in jobs)
    )
    _JOBS.run(db, (row for submission in new for row in _job_rows(submission)))
    _LABELS.run(db, (row for submission in new for row in _label_rows(submission)))
    _BINDINGS.run(db, changes.bindings.items())
    _STATUSES.run(
        db,
        (
            (
                job,
                s.state.value,
                s.priority,
                s.ended_at,
                s.exit_code,
                s.reason and rows.REASON.dump(s.reason),
            )
            for job, s in changes.jobs.items()
        ),
    )
    _CONTAINERS.run(db, map(_container_row, changes.containers.values()))


def _spec_rows(submission: Submission) -> Iterator[tuple[Any, ...]]:
    for entry, job in enumerate(submission.request.jobs):
        shape = None if job.gate is None else rows.SHAPE.dump(job.shape)
        yield submission.id, entry, job.spec, shape, job.retries, job.gate


def _job_rows(submission: Submission) -> Iterator[tuple[Any, ...]]:
    user, queued = submission.request.user, JobState.QUEUED.value
    places = zip(submission.jobs, submission.containers, strict=True)
    for entry, job in enumerate(submission.request.jobs):
        for element, (id, container) in zip(job.elements or [{}], places, strict=False):
            name = arrays.fill(job.name, element) if job.name and element else job.name
            origin = id, submission.id, entry, json.dumps(element) if element else None, user
            yield *origin, name, job.app, job.priority, queued, container, submission.at


def _label_rows(submission: Submission) -> Iterator[tuple[str, str, str]]:
    first = 0
    for job in submission.request.jobs:
        for key, value in job.labels.items():
            yield from ((id, key, value) for id in submission.jobs[first : first + job.count])
        first += job.count


def _container_row(each: Container) -> tuple[Any, ...]:
    identity = each.id, each.jobs[0], rows.SHAPE.dump(each.shape), each.priority, each.state.value
    return *identity, each.queued_at, each.attempts, each.retries, each.faults, each.asked_memory


def load_containers(db: Connection) -> list[Container]:
    """The unfinished ones, oldest first. Values that repeat are shared, to save memory."""
    jobs, table = schema.jobs, schema.containers
    names = "id shape priority queued_at state attempts retries faults asked_memory"
    query = (
        select(jobs.c.id, *(table.c[name] for name in names.split()))
        .join(table, table.c.id == jobs.c.container)
        .where(jobs.c.state.in_(_OPEN))
    )
    states, shared = {state.value: state for state in JobState}, dict[Any, Any]().setdefault
    found = []
    for job, id, shape, priority, queued_at, state, *counts, memory in each_row(db, query):
        place = rows.SHAPE.load(shape), shared(priority, priority), shared(queued_at, queued_at)
        container = Container(id, *place, (job,), states[state], *counts)
        container.asked_memory = shared(memory, memory)
        found.append(container)
    found.sort(key=lambda container: container.id)
    return found


def load_blocked(db: Connection) -> tuple[dict[str, Blocked], Sequence[Gate]]:
    jobs, specs, dependencies = schema.jobs, schema.specs, schema.dependencies
    query = (
        select(
            jobs.c.id,
            jobs.c.priority,
            specs.c.submission,
            specs.c.gate,
            specs.c.shape,
            specs.c.retries,
        )
        .join(specs, schema.SPEC_OF_JOB)
        .where(jobs.c.state == JobState.QUEUED, jobs.c.container.is_(None))
        .order_by(jobs.c.id)
    )
    blocked, gates = {}, dict[tuple[str, int], Gate]()
    for job, priority, submission, number, shape, retries in db.execute(query):
        gate = gates.setdefault((submission, number), Gate({}))
        blocked[job] = Blocked(rows.SHAPE.load(shape), priority, retries, gate)
    unfinished = select(dependencies).join(jobs, jobs.c.id == dependencies.c.parent)
    for submission, number, parent in db.execute(unfinished.where(jobs.c.state.in_(_OPEN))):
        if (submission, number) in gates:
            gates[submission, number].parents[parent] = None
    return blocked, list(gates.values())
