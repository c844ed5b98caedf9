"""Stores for the simulation. The quick one keeps the same rows as the real one, in dicts."""

import contextlib
import copy
from collections import Counter

from dispatcher.core import ids
from dispatcher.core.changes import Stored
from dispatcher.store import rows
from dispatcher.store.backup import back_up, restore
from dispatcher.store.database import open_database
from dispatcher.store.store import Store


class MemoryStore:
    def __init__(self):
        self._rows = {name: {} for name in ("containers", "attempts", "workers", "launches")}
        self._rows |= {"last_id": 0, "measurements": [], "paused": frozenset(), "missed": range(0)}

    def commit(self, changes, last_id):
        kept = self._rows
        kept["last_id"] = last_id
        for id, container in changes.containers.items():
            kept["containers"][id] = rows.CONTAINERS.dump(container), container.jobs
        for id, attempt in changes.attempts.items():
            kept["attempts"][id] = rows.ATTEMPTS.dump(attempt)
        for id, worker in changes.workers.items():
            kept["workers"][id] = rows.WORKERS.dump(worker), worker.costs(worker.since)
        for token, launch in changes.launches.items():
            kept["launches"][token] = launch and rows.LAUNCHES.dump(launch)
        if changes.measurements is not None:
            kept["measurements"] = [rows.MEASUREMENTS.dump(m) for m in changes.measurements]
        if changes.paused is not None:
            kept["paused"] = changes.paused

    def load(self):
        kept, spent = self._rows, Counter()
        for row, costs in kept["workers"].values():
            if row["state"] == "gone":
                spent.update({(row["pool"], use): cost for use, cost in costs.items()})
        return Stored(
            store_id="ours",
            last_id=kept["last_id"],
            containers=[
                rows.CONTAINERS.load(row, jobs=jobs)
                for row, jobs in kept["containers"].values()
                if not row["state"].final
            ],
            attempts=[rows.ATTEMPTS.load(a) for a in kept["attempts"].values() if not a["outcome"]],
            workers=[
                rows.WORKERS.load(w) for w, _ in kept["workers"].values() if w["state"] != "gone"
            ],
            launches=[rows.LAUNCHES.load(row) for row in kept["launches"].values() if row],
            measurements=[rows.MEASUREMENTS.load(row) for row in kept["measurements"]],
            spent=spent,
            paused=kept["paused"],
            missed=kept["missed"],
        )

    def back_up(self):
        self._backup = {name: copy.copy(table) for name, table in self._rows.items()}

    def restore(self, now):
        first, last = self._backup["last_id"] + 1, ids.next_number(0, now)
        self._rows = {**self._backup, "missed": range(first, last), "last_id": last}


class SqliteStore(contextlib.ExitStack):
    def __init__(self, directory):
        super().__init__()
        self._state, self._backup = directory / "state", directory / "backup"
        self._open()

    def _open(self):
        store = Store(self.enter_context(open_database(self._state)))
        self.commit, self.load = store.commit, store.load

    def back_up(self):
        back_up(self._state, self._backup)

    def restore(self, now):
        self.close()
        restore(self._backup, self._state, now)
        self._open()
