"""Commits the core's changes, and loads what is unfinished. Its methods block."""

import secrets
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import asyncssh
from sqlalchemy import (
    ColumnElement,
    Connection,
    Engine,
    Table,
    bindparam,
    delete,
    func,
    insert,
    select,
    update,
)
from sqlalchemy.dialects.sqlite import insert as insert_or_update

from dispatcher.core.changes import Changes, JobStatus, Stored, Submission
from dispatcher.model.records import Container, Worker
from dispatcher.model.states import JobState, Phase, WorkerState
from dispatcher.store import rows, schema
from dispatcher.store.database import StoreError, translating_errors


@dataclass(frozen=True, slots=True)
class Identity:
    store_id: str
    epoch: int
    """Rises each time a daemon takes the store. Commits and agents refuse an older one."""
    ssh_key: str = field(repr=False)
    secret: str = field(repr=False)
    """Each launch's own secret is derived from this."""


class Store:
    def __init__(self, engine: Engine) -> None:
        """Takes the lead, which shuts out any earlier leader."""
        self._engine = engine
        self._writer = threading.Lock()
        table = schema.identity
        with self.writing() as db:
            if not db.execute(update(table).values(epoch=table.c.epoch + 1)).rowcount:
                db.execute(insert(table).values(_new_identity()))
            row = db.execute(select(table)).one()
        self.identity = Identity(row.store_id, row.epoch, row.ssh_key, row.secret)

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction. SQLite has one writer at a time, and here they queue up."""
        with self._writer, translating_errors(), self._engine.begin() as db:
            yield db

    def commit(self, changes: Changes, last_id: int) -> None:
        """All or nothing."""
        with self.writing() as db:
            fence = update(schema.identity).where(schema.identity.c.epoch == self.identity.epoch)
            if not db.execute(fence.values(last_id=last_id)).rowcount:
                raise StoreError("another dispatcher has taken over the store")
            _add_submissions(db, changes.submissions)
            if changes.jobs:
                by_id = update(schema.jobs).where(schema.jobs.c.id == bindparam("job"))
                db.execute(by_id, [_status_row(*each) for each in changes.jobs.items()])
            _upsert(db, schema.containers, map(_container_row, changes.containers.values()))
            _upsert(db, schema.attempts, map(rows.ATTEMPTS.dump, changes.attempts.values()))
            _commit_fleet(db, changes)

    def load(self) -> Stored:
        attempts, workers = schema.attempts, schema.workers
        unended = attempts.c.phase.in_([phase for phase in Phase if phase is not Phase.ENDED])
        present = workers.c.state.in_([each for each in WorkerState if each != WorkerState.GONE])
        with translating_errors(), self._engine.begin() as db:

            def load(kind: rows.Rows[Any], query: Any) -> list[Any]:
                return [kind.load(row) for row in db.execute(query).mappings()]

            identity = db.execute(select(schema.identity)).one()
            return Stored(
                store_id=self.identity.store_id,
                last_id=identity.last_id,
                containers=_unfinished_containers(db),
                attempts=load(rows.ATTEMPTS, select(attempts).where(unended)),
                workers=load(rows.WORKERS, select(workers).where(present).order_by(workers.c.id)),
                launches=load(rows.LAUNCHES, select(schema.launches)),
                measurements=load(rows.MEASUREMENTS, select(schema.measurements)),
                spent=spent_on(db, workers.c.state == WorkerState.GONE),
                paused=frozenset(db.execute(select(schema.paused_pools)).scalars()),
                missed=range(identity.missed_from or 0, identity.missed_until or 0),
            )


def _new_identity() -> dict[str, Any]:
    return {
        "store_id": secrets.token_hex(8),
        "epoch": 1,
        "last_id": 0,
        "ssh_key": asyncssh.generate_private_key("ssh-ed25519").export_private_key().decode(),
        "secret": secrets.token_hex(32),
    }


def _commit_fleet(db: Connection, changes: Changes) -> None:
    workers, launches = schema.workers, changes.launches
    _upsert(db, workers, map(_worker_row, changes.workers.values()))
    for worker, console in changes.consoles.items():
        db.execute(update(workers).where(workers.c.id == worker).values(console=console))
    _insert(db, schema.launches, map(rows.LAUNCHES.dump, filter(None, launches.values())))
    if answered := [token for token, launch in launches.items() if launch is None]:
        db.execute(delete(schema.launches).where(schema.launches.c.token.in_(answered)))
    if changes.measurements is not None:
        db.execute(delete(schema.measurements))
        _insert(db, schema.measurements, map(rows.MEASUREMENTS.dump, changes.measurements))
    if changes.paused is not None:
        db.execute(delete(schema.paused_pools))
        _insert(db, schema.paused_pools, ({"pool": pool} for pool in changes.paused))


def _insert(db: Connection, table: Table, new: Iterable[dict[str, Any]]) -> None:
    if values := list(new):
        db.execute(insert(table), values)


def _upsert(db: Connection, table: Table, changed: Iterable[dict[str, Any]]) -> None:
    if values := list(changed):
        statement = insert_or_update(table)
        fresh = {key: statement.excluded[key] for key in values[0] if key not in ("id", "origin")}
        db.execute(statement.on_conflict_do_update(index_elements=["id"], set_=fresh), values)


def _add_submissions(db: Connection, accepted: list[Submission]) -> None:
    submissions, jobs, specs, labels = [], [], [], []
    for submission in accepted:
        request = submission.request
        submissions.append(
            {
                "id": submission.id,
                "user": request.user,
                "idempotency_key": request.idempotency_key,
                "digest": request.digest,
            }
        )
        for id, container, job in zip(
            submission.jobs, submission.containers, request.jobs, strict=True
        ):
            jobs.append(
                {
                    "id": id,
                    "submission": submission.id,
                    "user": request.user,
                    "name": job.name,
                    "app": job.app,
                    "priority": job.priority,
                    "state": JobState.QUEUED,
                    "container": container,
                    "submitted_at": submission.at,
                }
            )
            specs.append({"job": id, "spec": job.spec})
            labels += [{"job": id, "key": key, "value": value} for key, value in job.labels.items()]
    _insert(db, schema.submissions, submissions)
    _insert(db, schema.jobs, jobs)
    _insert(db, schema.specs, specs)
    _insert(db, schema.labels, labels)


def _status_row(job: str, status: JobStatus) -> dict[str, Any]:
    return {
        "job": job,
        "state": status.state,
        "priority": status.priority,
        "ended_at": status.ended_at,
        "exit_code": status.exit_code,
        "reason": status.reason and rows.REASON.dump(status.reason),
    }


def _container_row(container: Container) -> dict[str, Any]:
    return {**rows.CONTAINERS.dump(container), "origin": container.jobs[0]}


def _worker_row(worker: Worker) -> dict[str, Any]:
    """The costs are final once it is gone. Until then they are worked out when read."""
    costs = worker.costs(worker.since)
    return {**rows.WORKERS.dump(worker), "boot_cost": costs["boot"], "idle_cost": costs["idle"]}


def _unfinished_containers(db: Connection) -> list[Container]:
    jobs, table = schema.jobs, schema.containers
    query = (
        select(jobs.c.id.label("job"), table)
        .join(table, table.c.id == jobs.c.container)
        .where(jobs.c.state.in_([state for state in JobState if not state.final]))
        .order_by(table.c.id)
    )
    found: dict[str, Container] = {}
    for row in db.execute(query).mappings():
        if row["id"] not in found:
            found[row["id"]] = rows.CONTAINERS.load(row, jobs=())
        found[row["id"]].jobs += (row["job"],)
    return list(found.values())


def spent_on(db: Connection, chosen: ColumnElement[bool]) -> dict[tuple[str, str], float]:
    """By pool and use: on these workers, and on those whose rows have been deleted."""
    workers, uses = schema.workers, ("boot", "work", "idle")
    sums = select(workers.c.pool, *(func.sum(workers.c[f"{use}_cost"]) for use in uses))
    totals = {(pool, use): cost for pool, use, cost in db.execute(select(schema.spent))}
    for pool, *costs in db.execute(sums.where(chosen).group_by(workers.c.pool)):
        for use, cost in zip(uses, costs, strict=True):
            totals[pool, use] = totals.get((pool, use), 0) + cost
    return totals
