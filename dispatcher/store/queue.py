"""Writes and loads the queue's part of the store: submissions, jobs and containers."""

import json
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any

from sqlalchemy import Connection, delete, select

from dispatcher.core.changes import Changes, Submission
from dispatcher.model import arrays
from dispatcher.model.records import Container, Delivery, Gate, Need, Sharing
from dispatcher.model.states import JobState
from dispatcher.store import labels, pins, rows, schema, tasks
from dispatcher.store.bulk import in_batches, inserting, updating, upserting

_SUBMISSIONS = inserting(schema.submissions, "id user idempotency_key digest")
_SPECS = inserting(
    schema.specs, "submission entry spec retries reuse gate shape wants first_job last_job"
)
_DEPENDENCIES = inserting(schema.dependencies, "submission gate parent after_any")
_JOBS = inserting(
    schema.jobs, "id submission entry element user name app priority state container submitted_at"
)
_STATUSES = updating(schema.jobs, "id state priority ended_at exit_code reason")
_BINDINGS = updating(schema.jobs, "id container")
_CANCELLERS = updating(schema.jobs, "id cancelled_by")
_RERUNS = updating(schema.jobs, "id rerun_of resume_from")
_HOLDS = upserting(schema.restore_holds, "job priority")
_CONTAINERS = upserting(
    schema.containers,
    "id origin key founder wants shape priority state queued_at attempts retries faults "
    "asked_memory progress input_size",
    fixed="key founder wants",
)

_UNFINISHED = [state.value for state in JobState if not state.final]
_ROWS_AT_ONCE = 2000
"""How many rows are fetched at a time when the queue is loaded.

PostgreSQL's driver would otherwise hold the whole queue at once, and that memory would not be
freed.
"""


def write(db: Connection, changes: Changes) -> None:
    """Store the new submissions, and the changes to jobs and containers."""
    new = changes.submissions
    _SUBMISSIONS.run(
        db, ((s.id, s.request.user, s.request.idempotency_key, s.request.digest) for s in new)
    )
    _SPECS.run(db, (row for submission in new for row in _spec_rows(submission)))
    _DEPENDENCIES.run(db, (row for submission in new for row in _dependency_rows(submission)))
    _JOBS.run(db, (row for submission in new for row in _job_rows(submission)))
    labels.write(db, new)
    _RERUNS.run(db, (row for submission in new for row in _rerun_rows(submission)))
    _CANCELLERS.run(db, changes.cancelled_by.items())
    _write_holds(db, changes.restore_holds)
    tasks.write(db, new)
    _BINDINGS.run(db, changes.bindings.items())
    _STATUSES.run(db, _status_rows(changes))
    _CONTAINERS.run(db, map(_container_row, changes.containers.values()))


def _dependency_rows(submission: Submission) -> Iterator[tuple[str, int, str, bool]]:
    request = submission.request
    for gate, ids in submission.parents.items():
        after_any = set(request.after_any.get(gate, ()))
        for id, parent in zip(ids, request.gates[gate], strict=True):
            yield submission.id, gate, id, parent in after_any


def _status_rows(changes: Changes) -> Iterator[tuple[Any, ...]]:
    for job, status in changes.jobs.items():
        reason = rows.REASON.dump(status.reason) if status.reason else None
        yield job, status.state.value, status.priority, status.ended_at, status.exit_code, reason


def _write_holds(db: Connection, holds: dict[str, int | None]) -> None:
    table = schema.restore_holds
    _HOLDS.run(db, ((job, priority) for job, priority in holds.items() if priority is not None))
    for part in in_batches(job for job, priority in holds.items() if priority is None):
        db.execute(delete(table).where(table.c.job.in_(part)))


def load_restore_holds(db: Connection) -> dict[str, int]:
    """Return the jobs that a restore has held, each with the priority that it gets back."""
    return {row.job: row.priority for row in db.execute(select(schema.restore_holds))}


def _rerun_rows(submission: Submission) -> Iterator[tuple[str, str, str | None]]:
    reruns = (rerun for job in submission.request.jobs for rerun in job.reruns)
    for id, rerun in zip(submission.jobs, reruns, strict=False):
        yield id, rerun.of, json.dumps(rerun.resume_from) if rerun.resume_from else None


def _spec_rows(submission: Submission) -> Iterator[tuple[Any, ...]]:
    end = 0
    for entry, job in enumerate(submission.request.jobs):
        start, end = end, end + job.count
        shape = cache_keys = first_job = last_job = None
        if job.elements:
            first_job, last_job = submission.jobs[start], submission.jobs[end - 1]
        # Such a job may get its container later, or has a limit that its reruns share.
        may_wait = job.reuse or job.gate is not None or job.shape.input_schemes
        if may_wait or job.shape.array_limit:
            shape = rows.SHAPE.dump(job.shape)
            cache_keys = " ".join(job.cache_keys)
        needs = job.retries, job.reuse, job.gate, shape, cache_keys
        yield submission.id, entry, job.spec, *needs, first_job, last_job


def _job_rows(submission: Submission) -> Iterator[tuple[Any, ...]]:
    queued = JobState.QUEUED.value
    ids = zip(submission.jobs, submission.containers, strict=True)
    for entry, job in enumerate(submission.request.jobs):
        for element, (id, container) in zip(job.elements or [{}], ids, strict=False):
            name = arrays.fill(job.name, element) if job.name and element else job.name
            yield (
                id,
                submission.id,
                entry,
                json.dumps(element) if element else None,
                job.shape.user,
                name,
                job.app,
                job.priority,
                queued,
                container,
                submission.at,
            )


def _container_row(each: Container) -> tuple[Any, ...]:
    primary_job = each.primary_job
    key = founder = None
    if each.sharing:
        key = each.sharing.key
        founder = primary_job  # Only the first value that is written is kept.
    return (
        each.id,
        primary_job,
        key,
        founder,
        " ".join(each.cache_keys),
        rows.SHAPE.dump(each.shape),
        each.priority,
        each.state.value,
        each.queued_at,
        each.attempts,
        each.retries,
        each.faults,
        each.asked_memory,
        each.progress,
        each.input_size,
    )


@lru_cache(1024)
def _cache_keys(stored: str) -> tuple[str, ...]:
    return tuple(stored.split())


def load_containers(db: Connection) -> tuple[list[Container], dict[str, Delivery]]:
    """Return the unfinished containers, oldest first, and the deliveries, by job.

    A delivery is a job that waits for copies of a finished container's outputs. Values that repeat
    are shared between containers, to save memory.
    """
    jobs, table = schema.jobs, schema.containers
    names = "key id shape priority queued_at state wants asked_memory progress"
    names += " attempts retries faults input_size"
    query = (
        select(jobs.c.id, *(table.c[name] for name in names.split()))
        .join(table, table.c.id == jobs.c.container)
        .where(jobs.c.state.in_(_UNFINISHED))
        .execution_options(yield_per=_ROWS_AT_ONCE)
    )
    states = {state.value: state for state in JobState}
    intern = dict[Any, Any]().setdefault
    found = []
    sharable = {}
    for row in db.execute(query):
        job, key, id, shape, priority, queued_at, state, wants, memory, progress, *counts = row
        attempts, retries, faults, input_size = counts
        container = Container(
            id=id,
            shape=rows.SHAPE.load(shape),
            priority=intern(priority, priority),
            queued_at=intern(queued_at, queued_at),
            jobs=(job,),
            state=states[state],
            attempts=attempts,
            retries=retries,
            faults=faults,
            asked_memory=intern(memory, memory),
            cache_keys=_cache_keys(wants),
            input_size=input_size,
        )
        if progress:  # Otherwise the default is kept, which all containers share.
            container.progress = progress
        if key:
            container.sharing = Sharing(key)
            container.jobs = container.sharing.needs
            sharable[id] = container
        else:
            found.append(container)
    deliveries = _load_shared_jobs(db, sharable) if sharable else {}
    found += [container for container in sharable.values() if not container.state.final]
    found.sort(key=lambda container: container.id)
    return found, deliveries


_NEED = schema.specs.c["shape", "retries", "wants", "reuse"]


def _need(row: Any) -> Need:
    return Need(
        rows.SHAPE.load(row.shape), row.priority, row.retries, _cache_keys(row.wants), row.reuse
    )


def _load_shared_jobs(db: Connection, containers: dict[str, Container]) -> dict[str, Delivery]:
    """Add their jobs to the unfinished shared containers, and return the others' deliveries."""
    jobs, table = schema.jobs, schema.containers
    query = (
        select(*jobs.c["id", "container", "priority", "exit_code", "reason"], *_NEED)
        .add_columns(table.c.origin)
        .join(schema.specs, schema.SPEC_OF_JOB)
        .join(table, table.c.id == jobs.c.container)
        .where(jobs.c.state.in_(_UNFINISHED), table.c.key.is_not(None))
        .order_by(jobs.c.id != table.c.origin, jobs.c.id)
    )
    cost_of = cache(partial(pins.cost_of, db))
    deliveries = {}
    for row in db.execute(query):
        container = containers[row.container]
        if container.state.final:
            reason = rows.REASON.load(row.reason) if row.reason else None
            saved = 0 if row.id == row.origin else cost_of(container.id)
            deliveries[row.id] = Delivery(
                _need(row), container.id, container.state, row.exit_code, reason, saved
            )
        elif container.sharing:
            container.sharing.add(row.id, _need(row))
    return deliveries


def load_unbound(db: Connection) -> tuple[dict[str, Need], Sequence[Gate]]:
    """Return the needs of the queued jobs that have no container yet, and their gates."""
    jobs, specs, dependencies = schema.jobs, schema.specs, schema.dependencies
    query = (
        select(*jobs.c["id", "priority", "submission"], specs.c.gate, *_NEED)
        .join(specs, schema.SPEC_OF_JOB)
        .where(jobs.c.state == JobState.QUEUED, jobs.c.container.is_(None))
        .order_by(jobs.c.id)
    )
    unbound = {}
    gates: dict[tuple[str, int], Gate] = {}
    for row in db.execute(query):
        unbound[row.id] = need = _need(row)
        if row.gate is not None:
            need.gate = gates.setdefault((row.submission, row.gate), Gate({}))
    unfinished = select(dependencies).join(jobs, jobs.c.id == dependencies.c.parent)
    for row in db.execute(unfinished.where(jobs.c.state.in_(_UNFINISHED))):
        if gate := gates.get((row.submission, row.gate)):
            gate.parents[row.parent] = None
            if row.after_any:
                gate.after_any.add(row.parent)
    return unbound, list(gates.values())
