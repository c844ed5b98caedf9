"""Opens the SQLite file: locked against a second daemon, durable, and migrated."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Engine, create_engine, event
from sqlalchemy.exc import SQLAlchemyError

from dispatcher.statedir import STORE_FILE

MIGRATIONS = "dispatcher.store:migrations"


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
    with locked(state_dir), open_file(state_dir / STORE_FILE) as engine:
        yield engine


@contextmanager
def open_file(path: Path) -> Iterator[Engine]:
    path.touch(mode=0o600)  # It holds the SSH key. SQLite gives its journals the same mode.
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        hide_parameters=True,
        connect_args={"cached_statements": 512},
    )
    event.listen(engine, "connect", _configure)
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    try:
        with translating_errors():
            _migrate(engine, path)
        yield engine
    finally:
        engine.dispose()


@contextmanager
def locked(state_dir: Path) -> Iterator[None]:
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (state_dir / "lock").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise InUse(state_dir, lock.read()) from None
        lock.truncate(0)
        lock.write(str(os.getpid()))
        lock.flush()
        yield


class InUse(StoreError):
    def __init__(self, state_dir: Path, process: str) -> None:
        self.by = f"dispatcher (process {process}) is using {state_dir}"
        super().__init__(f"another {self.by}; stop it, or give this one its own state_dir")


def copy_database(source: Path, target: Path) -> None:
    """One moment's state, even while a daemon writes. The target appears whole or not at all."""
    draft = target.with_name(f".{target.name}.new")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    try:
        with (
            closing(sqlite3.connect(f"{source.absolute().as_uri()}?mode=ro", uri=True)) as reader,
            closing(sqlite3.connect(draft)) as writer,
        ):
            reader.backup(writer)
            writer.execute("PRAGMA journal_mode = DELETE")  # So that it is one file.
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _configure(connection: sqlite3.Connection, _record: Any) -> None:
    # Left to itself, the sqlite3 module would run reads and migrations outside any transaction.
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")  # "Accepted" must outlast a power cut.


def check_format(revision: str, path: Path) -> None:
    if revision not in {script.revision for script in _scripts()[1].walk_revisions()}:
        raise StoreError(f"{path} has format {revision}, from a newer release; upgrade dispatcher")


def _scripts() -> tuple[Config, ScriptDirectory]:
    config = Config()
    config.set_main_option("script_location", MIGRATIONS)
    return config, ScriptDirectory.from_config(config)


def _migrate(engine: Engine, path: Path) -> None:
    config, scripts = _scripts()
    with engine.begin() as connection:
        current = MigrationContext.configure(connection).get_current_revision()
        if current and current != scripts.get_current_head():
            check_format(current, path)
            copy_database(path, path.with_name(f"{path.name}.format-{current}"))
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
