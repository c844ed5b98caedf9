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
    delete,
    func,
    insert,
    select,
    update,
)

from dispatcher.core.changes import Changes, Stored
from dispatcher.model.records import Worker
from dispatcher.model.states import Phase, WorkerState
from dispatcher.store import pins, queue, rows, schema
from dispatcher.store.bulk import upserting
from dispatcher.store.database import StoreError, translating_errors

_FENCE = "UPDATE identity SET last_id = ? WHERE epoch = ?"
_ATTEMPTS = upserting(schema.attempts, rows.ATTEMPTS.columns)
_SPEEDS = upserting(schema.speeds, "app learned")
_QUARANTINE = upserting(schema.quarantine, "gpu fault")
_WORKERS = upserting(schema.workers, f"{rows.WORKERS.columns} boot_cost idle_cost")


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
            if not db.exec_driver_sql(_FENCE, (last_id, self.identity.epoch)).rowcount:
                raise StoreError("another dispatcher has taken over the store")
            queue.write(db, changes)
            pins.write(db, changes)
            _ATTEMPTS.run(db, map(rows.ATTEMPTS.values, changes.attempts.values()))
            _commit_fleet(db, changes)

    def load(self) -> Stored:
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
                paused=frozenset(db.execute(select(schema.paused_pools)).scalars()),
                speeds={
                    app: rows.SPEEDS.validate_json(s)
                    for app, s in db.execute(select(schema.speeds))
                },
                quarantine={row.gpu: row.fault for row in db.execute(select(schema.quarantine))},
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
    _WORKERS.run(db, map(_worker_row, changes.workers.values()))
    for worker, console in changes.consoles.items():
        db.execute(update(workers).where(workers.c.id == worker).values(console=console))
    _insert(db, schema.launches, map(rows.LAUNCHES.dump, filter(None, launches.values())))
    if answered := [token for token, launch in launches.items() if launch is None]:
        db.execute(delete(schema.launches).where(schema.launches.c.token.in_(answered)))
    if changes.measurements is not None:
        db.execute(delete(schema.measurements))
        _insert(db, schema.measurements, map(rows.MEASUREMENTS.dump, changes.measurements))
    _SPEEDS.run(db, ((app, rows.SPEEDS.dump_json(s).decode()) for app, s in changes.speeds.items()))
    _QUARANTINE.run(db, (each for each in changes.quarantine.items() if each[1]))
    if released := [gpu for gpu, fault in changes.quarantine.items() if not fault]:
        db.execute(delete(schema.quarantine).where(schema.quarantine.c.gpu.in_(released)))
    if changes.paused is not None:
        db.execute(delete(schema.paused_pools))
        _insert(db, schema.paused_pools, ({"pool": pool} for pool in changes.paused))


def _insert(db: Connection, table: Table, new: Iterable[dict[str, Any]]) -> None:
    if values := list(new):
        db.execute(insert(table), values)


def _worker_row(worker: Worker) -> tuple[Any, ...]:
    """The costs are final once it is gone. Until then they are worked out when read."""
    costs = worker.costs(worker.since) if worker.state is WorkerState.GONE else {}
    return *rows.WORKERS.values(worker), costs.get("boot", 0), costs.get("idle", 0)


def spent_on(db: Connection, chosen: ColumnElement[bool]) -> dict[tuple[str, str], float]:
    """By pool and use: on these workers, and on those whose rows have been deleted."""
    workers, uses = schema.workers, ("boot", "work", "idle")
    sums = select(workers.c.pool, *(func.sum(workers.c[f"{use}_cost"]) for use in uses))
    totals = {(pool, use): cost for pool, use, cost in db.execute(select(schema.spent))}
    for pool, *costs in db.execute(sums.where(chosen).group_by(workers.c.pool)):
        for use, cost in zip(uses, costs, strict=True):
            totals[pool, use] = totals.get((pool, use), 0) + cost
    return totals
