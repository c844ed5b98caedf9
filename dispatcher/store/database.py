"""Opens the SQLite file: locked against a second daemon, durable, and migrated."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.exc import SQLAlchemyError


class StoreError(Exception):
    """The store cannot be opened, read or written."""


@contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except (SQLAlchemyError, sqlite3.Error) as error:
        # SQLAlchemy's own text quotes the statement, which may hold a job's environment.
        raise StoreError(f"the store failed: {getattr(error, 'orig', None) or error}") from None


@contextmanager
def open_database(state_dir: Path) -> Iterator[Engine]:
    path = state_dir / "store.db"
    with _locked(state_dir):
        path.touch(mode=0o600)  # It holds the SSH key. SQLite gives its journals the same mode.
        engine = create_engine(URL.create("sqlite", database=str(path)), hide_parameters=True)
        event.listen(engine, "connect", _configure)
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        try:
            with translating_errors(), engine.begin() as connection:
                _migrate(connection, path)
            yield engine
        finally:
            engine.dispose()


@contextmanager
def _locked(state_dir: Path) -> Iterator[None]:
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (state_dir / "lock").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise StoreError(
                f"another dispatcher (process {lock.read()}) is using {state_dir}; "
                "stop it, or give this one its own state_dir"
            ) from None
        lock.truncate(0)
        lock.write(str(os.getpid()))
        lock.flush()
        yield


def _configure(connection: sqlite3.Connection, _record: Any) -> None:
    # Left to itself, the sqlite3 module would run reads and migrations outside any transaction.
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")  # "Accepted" must outlast a power cut.


def _migrate(connection: Connection, path: Path) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "dispatcher.store:migrations")
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    current = MigrationContext.configure(connection).get_current_revision()
    if current and current not in known:
        raise StoreError(f"{path} has format {current}, from a newer release; upgrade dispatcher")
    command.upgrade(config, "head")
