"""Opens the store that a config names, with its state directory locked against a second daemon."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Engine, select

from dispatcher.statedir import STORE_FILE
from dispatcher.store import postgresql, schema, sqlite
from dispatcher.store.errors import InUse, StoreError, translating_errors


@contextmanager
def open_database(state_dir: Path, url: str | None = None) -> Iterator[Engine]:
    file = state_dir / STORE_FILE
    with (
        locked(state_dir),
        postgresql.open_server(url, state_dir) if url else sqlite.open_file(file) as engine,
    ):
        if url and file.exists() and not holds_store(engine):
            # A new store would take the old one's instances for strangers, and never end them.
            raise StoreError(
                f"the database is empty, and there is a store in {file}; "
                "move it with `dispatcher move-store`, or remove it to begin anew"
            )
        yield engine


def holds_store(engine: Engine) -> bool:
    with translating_errors(), engine.begin() as db:
        return bool(db.scalar(select(schema.identity.c.store_id)))


@contextmanager
def locked(state_dir: Path) -> Iterator[None]:
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (state_dir / "lock").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            by = f"dispatcher (process {lock.read()}) is using {state_dir}"
            raise InUse(by, "stop it, or give this one its own state_dir") from None
        lock.truncate(0)
        lock.write(str(os.getpid()))
        lock.flush()
        yield
