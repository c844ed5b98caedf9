"""Reads what a job runs: its spec, with its array's parameters filled in, and what is pinned."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, select

from dispatcher.model.reuse_key import Pin
from dispatcher.model.spec import JobSpec
from dispatcher.store.bulk import Bulk
from dispatcher.store.pins import load_pin
from dispatcher.store.schema import SPEC_OF_JOB, containers, jobs, pins, specs


@dataclass(frozen=True, slots=True)
class Work:
    """What is needed to run a job: its user, its pin, and its spec with parameters filled in."""

    job: str
    user: str
    spec: JobSpec
    pin: Pin | None
    submission: str = ""
    submitted_at: float = 0
    gate: tuple[str, int] | None = None
    """The job's submission and the number of its gate there, if it waited for other jobs."""
    resume_from: Sequence[tuple[str, str]] = ()
    """The container and checkpoint URL of each run that a rerun may resume, newest first."""
    is_array: bool = False
    """Whether the job is one of an array."""


_WORK = (
    select(*jobs.c["id", "user", "element", "submission", "submitted_at", "resume_from"])
    .add_columns(specs.c.spec, specs.c.gate, pins.c.pin)
    .select_from(jobs)
    .join(specs, SPEC_OF_JOB)
    .outerjoin(pins, pins.c.job == jobs.c.id)
)
_WITH_CONTAINER = _WORK.add_columns(containers.c.id).join(
    containers, containers.c.origin == jobs.c.id
)
_WORK_OF_CONTAINERS = Bulk(
    containers, "id", lambda ids: f"{_WITH_CONTAINER} WHERE containers.id IN ({ids})"
)

_template = lru_cache(16)(JobSpec.from_stored)


def _spec(stored: str, element: str | None) -> JobSpec:
    return _template(stored).filled(json.loads(element)) if element else _template(stored)


def _work(row: Any) -> Work:
    job, user, element, submission, submitted_at, resume_from, spec, gate, pin, *_ = row
    return Work(
        job=job,
        user=user,
        spec=_spec(spec, element).with_kept_urls(user, job),
        pin=load_pin(pin),
        submission=submission,
        submitted_at=submitted_at,
        gate=None if gate is None else (submission, gate),
        resume_from=json.loads(resume_from) if resume_from else (),
        is_array=bool(element),
    )


def of_job(db: Connection, job: str) -> Work:
    """Return the job's work."""
    return _work(db.execute(_WORK.where(jobs.c.id == job)).one())


def of_containers(db: Connection, wanted: Iterable[str]) -> dict[str, Work]:
    """Return, by container, the work of each of these containers' primary job."""
    return {row[-1]: _work(row) for row in _WORK_OF_CONTAINERS.run(db, zip(wanted))}
