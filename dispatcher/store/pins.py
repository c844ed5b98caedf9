"""The records on which reuse rests: each job's pin, and the files that each job has published.

A pin holds a job's reuse key, and the versions of the image and inputs that went into the key.
"""

from dataclasses import astuple

from pydantic import TypeAdapter
from sqlalchemy import Connection, Select, exists, func, select

from dispatcher.core.changes import Changes
from dispatcher.model.data import OutputFile
from dispatcher.model.reuse_key import Pin
from dispatcher.model.states import JobState
from dispatcher.store import rows
from dispatcher.store.bulk import inserting, upserting
from dispatcher.store.schema import (
    OUTPUT_FILE,
    URL_START,
    attempts,
    containers,
    jobs,
    outputs,
    pins,
)

_PIN = TypeAdapter(Pin)
_PINS = upserting(pins, "job key pin")
_OUTPUTS = inserting(
    outputs,
    "job position output name url size sha256 tag mode mtime url_start",
    "ON CONFLICT DO NOTHING",
)

_MOST_CONTAINERS_COMPARED = 50
"""How many earlier containers a job is compared with, to explain why it was not reused."""
_MOST_JOBS_SEARCHED = 5000
"""How many earlier jobs are searched for those containers."""


def write(db: Connection, changes: Changes) -> None:
    """Store the new pins and the newly published files."""
    _PINS.run(db, ((job, pin.key, _dump(pin)) for job, pin in changes.pins.items()))
    published = changes.outputs.items()
    numbered = ((job, at, file) for job, files in published for at, file in enumerate(files))
    _OUTPUTS.run(db, ((job, at, *astuple(f), f.url[:URL_START]) for job, at, f in numbered))


def _dump(pin: Pin) -> str:
    return _PIN.dump_json(pin, exclude_defaults=True).decode()


def load_pin(stored: str | None) -> Pin | None:
    """Return the pin that has this stored form, or None for a job without one."""
    return _PIN.validate_json(stored) if stored else None


def outputs_of(db: Connection, job: str) -> list[OutputFile]:
    """Return the files that the job has published, ordered by output and name."""
    query = select(*OUTPUT_FILE).where(outputs.c.job == job)
    query = query.order_by(outputs.c.output, outputs.c.name)
    return [OutputFile(*row) for row in db.execute(query)]


def numbered_outputs(
    db: Connection, job: str, position: int | None = None
) -> list[tuple[int, OutputFile]]:
    """Return the job's published files, or the one at a position, each after its position."""
    query = select(outputs.c.position, *OUTPUT_FILE).where(outputs.c.job == job)
    if position is not None:
        query = query.where(outputs.c.position == position)
    found = db.execute(query.order_by(outputs.c.output, outputs.c.name))
    return [(number, OutputFile(*file)) for number, *file in found]


def was_published(db: Connection, sha256: str, tag: str | None) -> bool:
    """Return whether any job has published a file with this SHA-256 and this ETag."""
    return bool(db.scalar(select(exists().where(outputs.c.tag == tag, outputs.c.sha256 == sha256))))


def holders(key: str, container: str | None = None) -> Select[str, str]:
    """Return a query for the jobs with this reuse key whose outputs have been published.

    Each row is a job's id and its container's. A job that was cancelled too late to stop the
    publication counts too. `container` limits the query to that container's jobs.
    """
    published = (jobs.c.state == JobState.SUCCEEDED) | exists().where(outputs.c.job == jobs.c.id)
    query = (
        select(jobs.c.id, containers.c.id)
        .select_from(pins)
        .join(jobs, jobs.c.id == pins.c.job)
        .join(containers, containers.c.id == jobs.c.container)
        .where(pins.c.key == key, published)
    )
    return query.where(jobs.c.container == container) if container else query


def successes(key: str, user: str | None, arch: str | None = None) -> Select[str, str]:
    """Return a query like `holders`, for the containers that succeeded and still have their logs.

    `user` and `arch` narrow it, if given. A job that names no architecture has the key of a job for
    amd64, but may have run on another.
    """
    has_logs = exists().where(
        attempts.c.container == containers.c.id,
        attempts.c.number == containers.c.attempts,
        attempts.c.logs_expired.is_(False),
    )
    if arch:
        has_logs = has_logs.where(attempts.c.arch == arch)
    query = holders(key).where(containers.c.state == JobState.SUCCEEDED, has_logs)
    return query.where(jobs.c.user == user) if user else query


def next_of(db: Connection, query: Select[str, str], after: str) -> tuple[str, str] | None:
    """Return the oldest row of a `holders` or `successes` query after the job `after`, if any."""
    row = db.execute(query.where(pins.c.job > after).order_by(pins.c.job).limit(1)).first()
    return (row[0], row[1]) if row else None


def first_job(db: Connection, container: str) -> str:
    """Return the job for which the container was first made."""
    query = select(func.coalesce(containers.c.founder, containers.c.origin))
    return str(db.scalar(query.where(containers.c.id == container)))


def cost_of(db: Connection, container: str) -> float:
    """Return the dollars that the container's last attempt cost, on all its nodes."""
    query = select(attempts.c.cost, attempts.c.shape).where(attempts.c.container == container)
    query = query.order_by(attempts.c.number.desc())
    if (last := db.execute(query.limit(1)).first()) is None:
        return 0
    nodes = rows.SHAPE.load(last.shape).nodes
    return float(last.cost if nodes == 1 else sum(db.scalars(query.limit(nodes))))


def primary_job(db: Connection, container: str, user: str) -> str | None:
    """Return the job for which the container ran, if that is the user's and is still kept."""
    query = select(jobs.c.id).join(containers, containers.c.origin == jobs.c.id)
    job: str | None = db.scalar(query.where(containers.c.id == container, jobs.c.user == user))
    return job


def earlier_of_app(
    db: Connection, job: str, app: str | None, user: str | None
) -> list[tuple[str, JobState, Pin]]:
    """Return the id, state and pin of the app's latest containers before this job, newest first.

    Only containers with a reuse key count, and only those of `user` if that is given.
    """
    pinned = (
        select(pins.c.job, pins.c.pin, jobs.c.container, jobs.c.user, jobs.c.app)
        .join(jobs, jobs.c.id == pins.c.job)
        .where(pins.c.key.is_not(None))
    )
    if app:
        pinned = pinned.where(jobs.c.app == app, jobs.c.id < job).order_by(jobs.c.id.desc())
    else:
        pinned = pinned.where(pins.c.job < job).order_by(pins.c.job.desc())
    recent = pinned.limit(_MOST_JOBS_SEARCHED).subquery()
    query = (
        select(containers.c.id, containers.c.state, func.min(recent.c.pin))
        .join(containers, containers.c.id == recent.c.container)
        .where(recent.c.app.is_not_distinct_from(app))
        .group_by(containers.c.id)
        .order_by(containers.c.id.desc())
    )
    if user:
        query = query.where(recent.c.user == user)
    found = db.execute(query.limit(_MOST_CONTAINERS_COMPARED))
    return [(id, JobState(state), _PIN.validate_json(pin)) for id, state, pin in found]
