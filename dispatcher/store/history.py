"""Reads jobs, attempts and workers, finished or not, as last committed. Its methods block."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Connection, Engine, func, select

from dispatcher import cancellation
from dispatcher.core.ids import format_id
from dispatcher.model.records import Attempt
from dispatcher.model.states import JobState, Phase, Reason, WorkerState
from dispatcher.model.worker import Market, Worker
from dispatcher.store import labels, ledger, name_patterns, rows, work
from dispatcher.store.bulk import in_batches
from dispatcher.store.errors import translating_errors
from dispatcher.store.schema import (
    attempts,
    containers,
    identity,
    jobs,
    submissions,
    workers,
)
from dispatcher.store.work import Work

T = TypeVar("T")

_ON_A_WORKER = attempts.c.phase.in_([Phase.PREPARE, Phase.RUN, Phase.UPLOAD])
_LATEST_ID_TIME = 2**32
"""A time in 2106. Ids have room for no time much later."""


@dataclass(frozen=True, slots=True)
class Selection:
    """A filter for jobs. A job must match every field that is set."""

    ids: Sequence[str] = ()
    states: Sequence[JobState] = ()
    app: str | None = None
    submission: str | None = None
    labels: Sequence[tuple[str, str]] = ()
    user: str | None = None
    name: str | None = None
    """A shell-style pattern for the whole name."""
    since: float | None = None
    """The earliest time of submission."""
    worker: str | None = None
    """A worker on which the job has had an attempt."""
    is_still_on_worker: bool = False
    """Whether the attempt on `worker` must be there now."""
    from_id: str | None = None
    """The lowest id."""
    to_id: str | None = None
    """The highest id."""

    def conditions(self) -> Iterator[ColumnElement[bool]]:
        """Yield the filter's SQL conditions on the `jobs` table."""
        if self.ids:
            yield jobs.c.id.in_(self.ids)
        if self.from_id is not None:
            yield jobs.c.id >= self.from_id
        if self.to_id is not None:
            yield jobs.c.id <= self.to_id
        if self.states:
            yield jobs.c.state.in_(self.states)
        if self.app is not None:
            yield jobs.c.app == self.app
        if self.submission is not None:
            yield jobs.c.submission == self.submission
        if self.user is not None:
            # By the plain column, SQLite would prefer the user's indexes to these narrower ones.
            is_narrower = self.ids or self.submission or self.app or self.labels
            yield (jobs.c.user + "" if is_narrower else jobs.c.user) == self.user
        for key, value in self.labels:
            yield jobs.c.id.in_(labels.jobs_with(key, value))
        if self.name is not None:
            yield name_patterns.matches(jobs.c.name, self.name)
        if self.since is not None:
            # No id is older than its job, so the primary key can narrow the search.
            yield jobs.c.id >= format_id("j", int(min(max(self.since, 0), _LATEST_ID_TIME) * 1e6))
            yield jobs.c.submitted_at >= self.since
        if self.worker is not None:
            there = select(attempts.c.container).where(attempts.c.worker == self.worker)
            if self.is_still_on_worker:
                there = there.where(_ON_A_WORKER)
            yield jobs.c.container.in_(there.correlate(None))


@dataclass(slots=True)
class JobRecord:
    """A job as last committed, with its labels, its cost and its container's attempts."""

    id: str
    submission: str
    user: str
    name: str | None
    app: str | None
    priority: int
    state: JobState
    container: str | None
    submitted_at: float
    ended_at: float | None
    exit_code: int | None
    reason: Reason | None
    cancelled_by: str | None = None
    rerun_of: str | None = None
    element: str | None = None
    """The job's parameters as JSON, if it is part of an array."""
    reused: bool = False
    """Whether the job is bound to a container that runs for another job."""
    cost: float = 0
    """The dollars for the ended attempts that this job pays for."""
    labels: dict[str, str] = field(default_factory=dict)
    attempts: list[Attempt] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Leader:
    """What a follower needs in order to reach the leader and to be trusted by it."""

    url: str
    certificate: str | None
    """The SHA-256 of the leader's TLS certificate, if it has one."""
    epoch: int
    secret: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class EarlierSubmission:
    """A stored submission that was found by its idempotency key, with its jobs' ids."""

    id: str
    digest: str
    jobs: Sequence[str]


_JOBS = rows.Rows[JobRecord](JobRecord, jobs, state=JobState, reason=rows.REASON)


def _canceller(db: Connection) -> Callable[[], object]:
    """Return the function that another thread calls to cancel the connection's statement."""
    own: Any = db.connection.driver_connection
    return own.interrupt if db.dialect.name == "sqlite" else own.cancel_safe  # type: ignore[no-any-return]


class History:
    """The store's read side, which any thread and any daemon may use. Its methods block."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Open a transaction whose running statement is cancelled when the calling work is."""
        with translating_errors(), self.engine.begin() as db, cancellation.calling(_canceller(db)):
            yield db

    def ask(self, query: Callable[..., T], *arguments: Any) -> T:
        """Return `query(connection, *arguments)`, run in a transaction of its own."""
        with self.reading() as db:
            return query(db, *arguments)

    def leader(self) -> Leader | None:
        """Return the daemon that last took the lead, or None until that one serves.

        That daemon may have stopped since.
        """
        query = select(*identity.c["leader_url", "leader_certificate", "epoch", "secret"])
        with self.reading() as db:
            row = db.execute(query).first()
        if not row or not row.leader_url:
            return None
        return Leader(row.leader_url, row.leader_certificate, row.epoch, row.secret)

    def job(self, id: str) -> JobRecord | None:
        """Return the job with this id, or None if the store has none."""
        return next(iter(self.jobs(Selection(ids=[id]), limit=1)), None)

    def jobs(
        self,
        selection: Selection,
        *,
        limit: int,
        after: str | None = None,
        newest_first: bool = False,
    ) -> list[JobRecord]:
        """Return one page of the selected jobs, by id. `after` is the previous page's last id."""
        primary_job = select(containers.c.origin).where(containers.c.id == jobs.c.container)
        query = select(jobs, primary_job.scalar_subquery().label("primary_job"))
        query = query.where(*selection.conditions()).limit(limit)
        query = query.order_by(jobs.c.id.desc() if newest_first else jobs.c.id)
        if after:
            query = query.where(jobs.c.id < after if newest_first else jobs.c.id > after)
        with self.reading() as db:
            found = {
                row["id"]: _JOBS.load(row, reused=row["primary_job"] not in (None, row["id"]))
                for row in db.execute(query).mappings()
            }
            for job, its_labels in labels.of_jobs(db, found).items():
                found[job].labels = its_labels
            their_attempts = (
                select(jobs.c.id.label("bound_job"), attempts)
                .join(attempts, attempts.c.container == jobs.c.container)
                .where(jobs.c.id.in_(found))
                .order_by(attempts.c.number)
            )
            for row in db.execute(their_attempts).mappings():
                found[row["bound_job"]].attempts.append(rows.ATTEMPTS.load(row))
            for job, dollars in ledger.costs_of_jobs(db, found).items():
                found[job].cost = dollars
        return list(found.values())

    def count(self, selection: Selection) -> dict[JobState, int]:
        """Return how many of the selected jobs are in each state, including states with none."""
        group: ColumnElement[str] = jobs.c.state
        if list(replace(selection, states=(), user=None).conditions()):
            # By the plain column, SQLite would walk an index of states and look up every job.
            group = func.lower(group)
        query = select(group, func.count()).where(*selection.conditions()).group_by(group)
        with self.reading() as db:
            counts: dict[Any, int] = dict(db.execute(query).all())
        return {state: counts.get(state, 0) for state in JobState}

    def unfinished(self, selection: Selection) -> Sequence[str]:
        """Return the ids of the selected jobs that are queued or running."""
        open_states = Selection(states=[state for state in JobState if not state.final])
        query = select(jobs.c.id).where(*selection.conditions(), *open_states.conditions())
        with self.reading() as db:
            return db.execute(query).scalars().all()

    def states(self, ids: Collection[str], user: str | None = None) -> dict[str, JobState]:
        """Return the state of each of these jobs that exists, and belongs to `user` if given."""
        found: dict[str, JobState] = {}
        with self.reading() as db:
            for some in in_batches(ids):
                query = select(jobs.c.id, jobs.c.state)
                query = query.where(*Selection(ids=some, user=user).conditions())
                found |= {id: JobState(state) for id, state in db.execute(query)}
        return found

    def work_of_job(self, job: str) -> Work:
        """Return what the job runs. Raises `StoreError` if there is no such job."""
        return self.ask(work.of_job, job)

    def work_of(self, container: str) -> Work:
        """Return what the container runs, which is the work of its primary job."""
        return self.ask(work.of_containers, [container])[container]

    def submission(self, user: str, idempotency_key: str) -> EarlierSubmission | None:
        """Return the user's submission with this idempotency key, if there is one."""
        query = select(submissions).where(
            submissions.c.user == user, submissions.c.idempotency_key == idempotency_key
        )
        with self.reading() as db:
            if not (row := db.execute(query).first()):
                return None
            ids = select(jobs.c.id).where(jobs.c.submission == row.id).order_by(jobs.c.id)
            return EarlierSubmission(row.id, row.digest, db.execute(ids).scalars().all())

    def workers(self, *, limit: int, id: str | None = None) -> list[Worker]:
        """Return the newest `limit` workers, gone or not, oldest first. `id` selects just one."""
        query = select(workers).order_by(workers.c.id.desc()).limit(limit)
        with self.reading() as db:
            found = db.execute(query.where(workers.c.id == id) if id else query).mappings()
            return [rows.WORKERS.load(row) for row in found][::-1]

    def markets(self, ids: Collection[str]) -> dict[str, Market]:
        """Return how each of these workers is paid for, unless retention has deleted it."""
        query = select(workers).where(workers.c.id.in_(ids))
        with self.reading() as db:
            return {
                row["id"]: rows.WORKERS.load(row).market for row in db.execute(query).mappings()
            }

    def present_workers(self) -> list[Worker]:
        """Return the workers that are not gone, each with the attempts that are on it."""
        present = select(workers).where(workers.c.state != WorkerState.GONE)
        with self.reading() as db:
            found = {row["id"]: rows.WORKERS.load(row) for row in db.execute(present).mappings()}
            for row in db.execute(select(attempts).where(_ON_A_WORKER)).mappings():
                found[row["worker"]].attempts[row["id"]] = rows.ATTEMPTS.load(row)
        return list(found.values())

    def console(self, worker: str) -> str | None:
        """Return the console output that was saved for the worker, if any was."""
        with self.reading() as db:
            return db.execute(select(workers.c.console).where(workers.c.id == worker)).scalar()
