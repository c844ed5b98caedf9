"""Commits the core's changes, and loads what is unfinished."""

import os
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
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

from dispatcher.core.changes import Changes, Stored
from dispatcher.model.notifications import Alert
from dispatcher.model.states import Phase, WorkerState
from dispatcher.model.worker import Worker
from dispatcher.store import (
    attempt_usage,
    encodings,
    ledger,
    origins,
    outbox,
    pins,
    queue,
    rows,
    schema,
    usage_series,
    work,
)
from dispatcher.store.bulk import in_batches, updating, upserting
from dispatcher.store.errors import CommitOutcomeUnknown, StoreError, translating_errors
from dispatcher.store.subscriptions import OpenSubscriptions

_FENCE = (
    update(schema.identity)
    .values(last_id=bindparam("id"))
    .where(schema.identity.c.epoch == bindparam("ours"))
)
_DEPOSED = "another dispatcher has taken over the store"
_CONSOLES = updating(schema.workers, "id console")
_ATTEMPTS = upserting(schema.attempts, rows.ATTEMPTS.columns)
_SPEEDS = upserting(schema.speeds, "app learned")
_NEEDS = upserting(schema.needs, "kind learned")
_QUARANTINE = upserting(schema.quarantine, "gpu fault")
_WORKERS = upserting(schema.workers, f"{rows.WORKERS.columns} boot_cost idle_cost")


@dataclass(frozen=True, slots=True)
class Identity:
    """The store's id and credentials, and the epoch of the daemon that leads it."""

    store_id: str
    epoch: int
    """A number that rises with each new leader. Commits and agents refuse older ones."""
    ssh_key: str = field(repr=False)
    secret: str = field(repr=False)
    """The secret from which each launch's own secret is derived."""


class Store:
    """The store's write side, which only the leader has. Its methods block.

    Making one begins a new epoch, which shuts out any earlier leader. With a shared database,
    `lead` is the connection that holds the leader's lock.
    """

    def __init__(self, engine: Engine, lead: Connection | None = None) -> None:
        self._engine = engine
        self._lead = lead
        self.shared = lead is not None
        """Whether other daemons may use the same database."""
        self._write_lock = threading.Lock()
        self._subscriptions: OpenSubscriptions | None = None
        try:
            self.identity = self._begin_epoch()
        except StoreError:
            self.close()
            raise

    def _begin_epoch(self) -> Identity:
        table = schema.identity
        next_epoch = update(table).values(epoch=table.c.epoch + 1, leader_url=None)
        with self.writing() as db:
            if not db.execute(next_epoch).rowcount:
                db.execute(insert(table).values(_new_identity()))
            row = db.execute(select(table)).one()
        return Identity(row.store_id, row.epoch, row.ssh_key, row.secret)

    def close(self) -> None:
        """Give up the lead of a shared database, by closing the connection that holds the lock."""
        if self._lead:
            with self._write_lock, suppress(StoreError), translating_errors():
                self._lead.close()

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """Open a write transaction, after waiting for any other thread's to end.

        Raises `CommitOutcomeUnknown` if the link to a shared database breaks during the commit.
        """
        with self._write_lock, translating_errors():
            if not (db := self._lead):
                with self._engine.begin() as db:
                    yield db
            elif db.closed or db.invalidated:  # SQLAlchemy would reconnect, without the lock.
                raise StoreError("the connection to the database has ended")
            else:
                with db.begin() as transaction:
                    yield db
                    with translating_errors(CommitOutcomeUnknown):
                        transaction.commit()

    def check(self) -> None:
        """Raise `StoreError` unless this daemon still leads.

        The query also shows the other daemons that this one is alive.
        """
        with self.writing() as db:
            if db.scalar(select(schema.identity.c.epoch)) != self.identity.epoch:
                raise StoreError(_DEPOSED)

    def home(self, ours: Path) -> Path:
        """Return the state directory in which all daemons on this host keep their local pools.

        That is the directory of the first daemon to ask. If it is not writable here, `ours`
        replaces it.
        """
        with self.writing() as db:
            first = db.scalar(select(schema.identity.c.home))
            if not (first and os.access(first, os.W_OK)):
                db.execute(update(schema.identity).values(home=str(ours)))
                return ours
        return Path(first)

    def announce(self, url: str, certificate: str | None) -> None:
        """Record where the other daemons can reach this one, and its certificate's SHA-256."""
        with self.writing() as db:
            where = {"leader_url": url, "leader_certificate": certificate}
            db.execute(update(schema.identity).values(where))

    def commit(
        self,
        changes: Changes,
        last_id: int,
        alerts: Sequence[Alert] = (),
        starting: Iterable[str] = (),
    ) -> dict[str, work.Work]:
        """Write the changes, their alerts and the number of the last id in one transaction.

        Returns the work of the containers that are `starting`. Raises `StoreError`, and writes
        nothing, if another daemon has taken the lead.
        """
        # After a failed commit the subscriptions in memory are wrong, and so are read again.
        subscriptions, self._subscriptions = self._subscriptions, None
        with self.writing() as db:
            if not db.execute(_FENCE, {"id": last_id, "ours": self.identity.epoch}).rowcount:
                raise StoreError(_DEPOSED)
            queue.write(db, changes)
            pins.write(db, changes)
            origins.write(db, changes)
            usage_series.write(db, changes)
            _ATTEMPTS.run(db, map(rows.ATTEMPTS.values, changes.attempts.values()))
            attempt_usage.write(db, changes)
            ledger.write(db, changes)
            _commit_fleet(db, changes)
            subscriptions = subscriptions or OpenSubscriptions(db)
            subscriptions.write(db, changes)
            outbox.add_alerts(db, alerts)
            to_start = work.of_containers(db, starting)
        self._subscriptions = subscriptions
        return to_start

    def load(self) -> Stored:
        """Return all that a new core needs: what is unfinished, and what has been learned."""
        attempts, workers = schema.attempts, schema.workers
        unended = attempts.c.phase.in_([phase for phase in Phase if phase is not Phase.ENDED])
        present = workers.c.state.in_([each for each in WorkerState if each != WorkerState.GONE])
        with translating_errors(), self._engine.begin() as db:

            def load(kind: rows.Rows[Any], query: Any) -> list[Any]:
                return [kind.load(row) for row in db.execute(query).mappings()]

            identity = db.execute(select(schema.identity)).one()
            unbound, gates = queue.load_unbound(db)
            containers, deliveries = queue.load_containers(db)
            return Stored(
                store_id=self.identity.store_id,
                last_id=identity.last_id,
                containers=containers,
                unbound=unbound,
                deliveries=deliveries,
                gates=gates,
                attempts=load(rows.ATTEMPTS, select(attempts).where(unended)),
                workers=load(rows.WORKERS, select(workers).where(present).order_by(workers.c.id)),
                launches=load(rows.LAUNCHES, select(schema.launches)),
                measurements=load(rows.MEASUREMENTS, select(schema.measurements)),
                spent=spent_on(db, workers.c.state == WorkerState.GONE),
                billed=ledger.load_last_bill(db),
                paused=frozenset(db.execute(select(schema.paused_pools)).scalars()),
                apps={
                    app: encodings.load_app(learned)
                    for app, learned in db.execute(select(schema.speeds))
                },
                needs={
                    kind: encodings.load_needs(learned)
                    for kind, learned in db.execute(select(schema.needs))
                },
                quarantine={row.gpu: row.fault for row in db.execute(select(schema.quarantine))},
                accounts=ledger.load_accounts(db),
                missed=range(identity.missed_from or 0, identity.missed_until or 0),
                restore_holds=queue.load_restore_holds(db),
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
    launches = changes.launches
    _WORKERS.run(db, map(_worker_row, changes.workers.values()))
    _CONSOLES.run(db, changes.consoles.items())
    _insert(db, schema.launches, map(rows.LAUNCHES.dump, filter(None, launches.values())))
    if answered := [token for token, launch in launches.items() if launch is None]:
        db.execute(delete(schema.launches).where(schema.launches.c.token.in_(answered)))
    if changes.measurements is not None:
        db.execute(delete(schema.measurements))
        _insert(db, schema.measurements, map(rows.MEASUREMENTS.dump, changes.measurements))
    _SPEEDS.run(db, ((app, encodings.dump_app(each)) for app, each in changes.apps.items()))
    _NEEDS.run(db, ((k, encodings.dump_needs(each)) for k, each in changes.needs.items() if each))
    for forgotten in in_batches(kind for kind, each in changes.needs.items() if each is None):
        db.execute(delete(schema.needs).where(schema.needs.c.kind.in_(forgotten)))
    _QUARANTINE.run(db, ((gpu, fault) for gpu, fault in changes.quarantine.items() if fault))
    if released := [gpu for gpu, fault in changes.quarantine.items() if not fault]:
        db.execute(delete(schema.quarantine).where(schema.quarantine.c.gpu.in_(released)))
    if changes.paused is not None:
        db.execute(delete(schema.paused_pools))
        _insert(db, schema.paused_pools, ({"pool": pool} for pool in changes.paused))


def _insert(db: Connection, table: Table, new: Iterable[dict[str, Any]]) -> None:
    if values := list(new):
        db.execute(insert(table), values)


def _worker_row(worker: Worker) -> tuple[Any, ...]:
    """Return a worker's row. Its boot and idle costs are stored only once it is gone.

    Until then they are worked out when they are read.
    """
    costs = worker.costs(worker.since) if worker.state is WorkerState.GONE else {}
    return *rows.WORKERS.values(worker), costs.get("boot", 0), costs.get("idle", 0)


def spent_on(db: Connection, chosen: ColumnElement[bool]) -> dict[tuple[str, str], float]:
    """Return the dollars spent on the chosen workers and on all deleted ones, by pool and use."""
    workers = schema.workers
    uses = ("boot", "work", "idle")
    sums = select(workers.c.pool, *(func.sum(workers.c[f"{use}_cost"]) for use in uses))
    totals = {(pool, use): cost for pool, use, cost in db.execute(select(schema.spent))}
    for pool, *costs in db.execute(sums.where(chosen).group_by(workers.c.pool)):
        for use, cost in zip(uses, costs, strict=True):
            totals[pool, use] = totals.get((pool, use), 0) + cost
    return totals
