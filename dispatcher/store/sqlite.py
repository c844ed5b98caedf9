"""The store as a SQLite file, for one daemon."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event

from dispatcher.store import formats
from dispatcher.store.errors import translating_errors


@contextmanager
def connect(path: Path) -> Iterator[Engine]:
    """Open a connection pool for the file, without migrating it. A missing file is created."""
    path.touch(mode=0o600)  # The store holds the SSH key. Its journals get the same mode.
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        hide_parameters=True,
        connect_args={"cached_statements": 192},
        max_overflow=-1,  # A commit must never wait for a reader's connection.
        pool_use_lifo=True,  # Each connection that is used fills caches of its own.
    )
    event.listen(engine, "connect", _configure)
    event.listen(engine, "begin", _begin)
    try:
        yield engine
    finally:
        engine.dispose()


@contextmanager
def reading(path: Path) -> Iterator[Engine]:
    """Open the file read-only, so that no file is made or changed."""
    yield create_engine("sqlite://", creator=lambda: _read_only(path), poolclass=NullPool)


def _read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def _configure(connection: sqlite3.Connection, _record: Any) -> None:
    # Left to itself, the sqlite3 module would run reads and migrations outside any transaction.
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")  # A commit must outlast a power cut.


def _begin(db: Connection) -> None:
    own: Any = db.connection.driver_connection
    own.execute("BEGIN")


@contextmanager
def open_file(path: Path) -> Iterator[Engine]:
    """Open the file in the latest format. Before a migration, a copy is saved beside it."""
    with connect(path) as engine:
        with translating_errors(), engine.begin() as db:
            if (current := formats.format_of(db, path)) != formats.latest():
                if current:
                    copy = path.with_name(f"{path.name}.format-{current}")
                    formats.announce_migration(current, copy)
                    copy_file(path, copy)
                formats.migrate(db)
        yield engine


@contextmanager
def creating_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a new database, which becomes `target` if the block succeeds.

    `target` appears whole, as one file with no journal, or not at all.
    """
    temporary = target.with_name(f".{target.name}.new")
    temporary.unlink(missing_ok=True)
    temporary.touch(mode=0o600)
    try:
        yield temporary
        with closing(sqlite3.connect(temporary)) as db:
            db.execute("PRAGMA journal_mode = DELETE")
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def copy_file(source: Path, target: Path) -> None:
    """Copy a consistent snapshot of a database to `target`, even while a daemon writes to it."""
    with (
        creating_atomically(target) as temporary,
        closing(_read_only(source)) as reader,
        closing(sqlite3.connect(temporary)) as writer,
    ):
        reader.backup(writer)
