"""Writes and reads TES tasks: jobs that have a row in `tasks`."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, case, exists, func, or_, select

from dispatcher.core.changes import Submission
from dispatcher.model.states import JobState, Outcome, Phase
from dispatcher.model.steps import REPORTED_FAILURE
from dispatcher.model.tasks import TaskState
from dispatcher.store.bulk import inserting
from dispatcher.store.schema import attempts, jobs, tags, tasks

_TASKS = inserting(tasks, "job name warnings document")
_TAGS = inserting(tags, "job position key value")

_phase = (
    select(attempts.c.phase)
    .where(attempts.c.container == jobs.c.container)
    .order_by(attempts.c.number.desc())
    .limit(1)
    .scalar_subquery()
)
# These failures count as the executor's, because pipelines act on their exit codes, as when they
# retry with more memory after 137.
_EXECUTORS_FAULT = or_(
    jobs.c.reason.like(f'{{"code":"{Outcome.OUT_OF_MEMORY}"%'),
    *(
        (jobs.c.exit_code != 0) & jobs.c.reason.like(f'{{"code":"{outcome}"%')
        for outcome in (Outcome.FAILED, Outcome.TIMED_OUT)
    ),
)
# Cromwell reads a reported exit code itself and may accept it, so the task counts as complete.
_REPORTED_FAILURE = jobs.c.reason.like(f'{{"code":"{REPORTED_FAILURE}"%')
# The state is worked out in SQL, so that a list's filter and a task's state cannot disagree.
_state = case(
    (jobs.c.state == JobState.QUEUED.value, TaskState.QUEUED.value),
    (jobs.c.state == JobState.SUCCEEDED.value, TaskState.COMPLETE.value),
    (jobs.c.state == JobState.CANCELLED.value, TaskState.CANCELED.value),
    (
        jobs.c.state == JobState.FAILED.value,
        case(
            (_REPORTED_FAILURE, TaskState.COMPLETE.value),
            (_EXECUTORS_FAULT, TaskState.EXECUTOR_ERROR.value),
            else_=TaskState.SYSTEM_ERROR.value,
        ),
    ),
    (_phase == Phase.PREPARE.value, TaskState.INITIALIZING.value),
    else_=TaskState.RUNNING.value,
)
_STATUSES = select(tasks.c.job, jobs.c.user, _state).join(jobs, jobs.c.id == tasks.c.job)
_STATUSES_OF = _STATUSES.where(tasks.c.job.in_(bindparam("ids", expanding=True)))


class Status(NamedTuple):
    """A task's id, its user, and its state as TES names it."""

    id: str
    user: str
    state: str


@dataclass(frozen=True, slots=True)
class TaskFilter:
    """A filter for listing tasks. A task must match every field that is set."""

    user: str | None
    name_prefix: str
    state: TaskState | None
    tags: Sequence[tuple[str, str]]
    """The keys and values of tags that a task must have. An empty value matches any value."""
    before: str | None
    """The id before which the page of tasks starts."""

    def conditions(self) -> Iterator[ColumnElement[bool]]:
        """Yield the filter's SQL conditions on `tasks` joined with `jobs`."""
        if self.user:
            yield jobs.c.user == self.user
        if self.name_prefix:  # SQLite's LIKE ignores letter case.
            yield func.substr(tasks.c.name, 1, len(self.name_prefix)) == self.name_prefix
        if self.state:
            yield _state == self.state.value
        for key, value in self.tags:
            has_tag = exists().where(tags.c.job == tasks.c.job, tags.c.key == key)
            yield has_tag.where(tags.c.value == value) if value else has_tag
        if self.before:
            yield tasks.c.job < self.before


def write(db: Connection, submissions: Sequence[Submission]) -> None:
    """Store the document and the tags of each submission that came as a TES task."""
    new = [(each.jobs[0], each.request.task) for each in submissions if each.request.task]
    if not new:
        return
    _TASKS.run(
        db, ((job, task.name, json.dumps(task.warnings), task.document) for job, task in new)
    )
    tag_rows = (
        (job, position, key, value)
        for job, task in new
        for position, (key, value) in enumerate(task.tags.items())
    )
    _TAGS.run(db, tag_rows)


def statuses(db: Connection, ids: Collection[str]) -> dict[str, Status]:
    """Return, by id, the status of each of these jobs that is a task."""
    return {
        id: Status(id, user, state)
        for id, user, state in db.execute(_STATUSES_OF, {"ids": list(ids)})
    }


def newest(db: Connection, wanted: TaskFilter, limit: int) -> list[Status]:
    """Return the statuses of the newest `limit` tasks that match the filter, newest first."""
    # The two columns are equal, but SQLite stops early in a user's index only by that table's.
    order = jobs.c.id if wanted.user else tasks.c.job
    query = _STATUSES.where(*wanted.conditions()).order_by(order.desc()).limit(limit)
    return [Status(id, user, state) for id, user, state in db.execute(query)]


def document_of(db: Connection, job: str) -> tuple[str, list[str]] | None:
    """Return the task's JSON document and its warnings, or None if the job is not a task."""
    row = db.execute(select(tasks.c.document, tasks.c.warnings).where(tasks.c.job == job)).first()
    return (row.document, json.loads(row.warnings)) if row else None
