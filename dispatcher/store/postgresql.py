"""The store in PostgreSQL, which several daemons may share.

The leader is the daemon that holds an advisory lock, and it writes only through the connection that
holds the lock. When that connection ends, it loses both the lead and the means to commit.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, create_engine, text

from dispatcher.statedir import STORE_FILE
from dispatcher.store import formats
from dispatcher.store.copying import save_as_file
from dispatcher.store.errors import InUse, StoreError, translating_errors

NO_PSYCOPG = (
    "PostgreSQL needs psycopg, which is the extra `postgres`; "
    "in the dispatcher's source folder run: pip install '.[postgres]'"
)
"""The message for when PostgreSQL's driver is not installed."""

NAME = "the database"
"""What messages call the database, since its URL may hold a password."""

SILENCE_LIMIT = 6
"""The seconds after which a leader that has sent nothing to the database is deposed."""

_LEADER_LOCK = 0x64737001
_MIGRATION_LOCK = 0x64737002
_SCHEMA = "(SELECT oid FROM pg_namespace WHERE nspname = current_schema())"
_TRY_LEAD = text(f"SELECT pg_try_advisory_lock({_LEADER_LOCK}, {_SCHEMA}::int)")
_DEPOSE_SILENT = text(f"""
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND classid = {_LEADER_LOCK} AND objid = {_SCHEMA}
      AND datname = current_database() AND wait_event_type = 'Client'
      AND state_change < clock_timestamp() - interval '{SILENCE_LIMIT} seconds'
      AND application_name = current_setting('application_name')
""")


_LEADER_CALL_TIMEOUT = 15.0
"""The seconds that the leader's own connection waits for an answer."""

_CALL_TIMEOUT = 120.0
"""The seconds that a daemon's other connections wait for an answer.

A frozen proxy or pooler keeps a connection alive and never answers, so TCP's timeouts do not help.
"""


@contextmanager
def connect(url: str, daemon: bool = False) -> Iterator[Engine]:
    """Open a connection pool for the database, without migrating it.

    The URL goes to libpq as it is, so all of libpq's settings work, including several hosts. A
    `daemon`'s calls time out, and a command's do not.
    """
    try:
        from dispatcher.store.libpq import connector
    except ImportError:
        raise StoreError(NO_PSYCOPG) from None
    # Only a daemon is deposed for its silence. The others recognise one by its application name.
    name = "dispatcher" if daemon else "dispatcher command"
    limit = _CALL_TIMEOUT if daemon else None
    engine = create_engine(
        "postgresql+psycopg://",
        creator=connector(url, name, limit),
        pool_pre_ping=True,
        hide_parameters=True,
        isolation_level="REPEATABLE READ",  # As in SQLite, a transaction reads one moment's state.
        pool_size=8,
        max_overflow=32,
    )
    try:
        yield engine
    finally:
        engine.dispose()


@contextmanager
def open_server(url: str, state_dir: Path) -> Iterator[Engine]:
    """Migrate the database to the latest format, and open a daemon's connection pool for it.

    Before a migration, a copy of the store is saved in `state_dir`.
    """
    with (
        connect(url) as engine,
        translating_errors(),
        dedicated_connection(engine) as db,
        db.begin(),
    ):
        _check_suitable(db)
        db.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK}, {_SCHEMA}::int)"))
        if (current := formats.format_of(db, NAME)) != formats.latest():
            lock_exclusively(db, "this release has a newer format, so stop every daemon first")
            if current:
                copy = state_dir / f"{STORE_FILE}.format-{current}"
                formats.announce_migration(current, copy)
                save_as_file(db, current, copy)
            formats.migrate(db)
    with connect(url, daemon=True) as engine:
        yield engine


def _check_suitable(db: Connection) -> None:
    if (encoding := db.scalar(text("SHOW server_encoding"))) != "UTF8":
        fix = "make one with `createdb --encoding=UTF8 --template=template0`"
        raise StoreError(f"{NAME} has the encoding {encoding}, which cannot hold all text; {fix}")
    if not db.scalar(text("SELECT current_schema()")):
        fix = "create one, or grant the role USAGE and CREATE on one"
        raise StoreError(f"{NAME} has no schema in its search_path that this role may use; {fix}")


def dedicated_connection(engine: Engine) -> Connection:
    """Return a connection outside the pool, so that closing it ends it and releases its locks."""
    connection = engine.connect().execution_options(isolation_level="READ COMMITTED")
    connection.detach()
    return connection


def lock_exclusively(db: Connection, advice: str = "stop it first") -> None:
    """Take the leader's lock for a command, or raise `InUse` with `advice` if a daemon has it.

    No daemon can lead until the connection ends. A command is never deposed for its silence.
    """
    if not db.scalar(_TRY_LEAD):
        raise InUse(f"dispatcher is using {NAME}", advice)


@contextmanager
def rewriting(url: str, state_dir: Path) -> Iterator[tuple[Engine, Connection]]:
    """Open one transaction for a command that fills the store, while no daemon can lead.

    The database is first migrated to the latest format.
    """
    with open_server(url, state_dir):
        pass  # This only migrates. Its engine is a daemon's, which may be deposed for silence.
    with (
        translating_errors(),
        connect(url) as engine,
        dedicated_connection(engine) as db,
        db.begin(),
    ):
        lock_exclusively(db)
        yield engine, db


class Candidate:
    """A daemon's side of the leader election, which competes for the lock. Its methods block."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._connection: Connection | None = None

    def try_lead(self) -> Connection | None:
        """Try to take the lock, and return the connection that holds it, for the caller to close.

        If another daemon has the lock, return None, and depose that daemon if it has gone silent.
        """
        try:
            with translating_errors():
                db = self._connection = self._connection or self._connect()
                with db.begin():
                    if not db.scalar(_TRY_LEAD):
                        db.execute(_DEPOSE_SILENT)
                        return None
                    if formats.format_of(db, NAME) != formats.latest():
                        raise StoreError(f"{NAME} has an older format now; restart this daemon")
                    # Query plans are cached, so one made for an empty table must suit a full one.
                    db.execute(text("SET enable_seqscan = off"))
        except StoreError:
            self.close()
            raise
        self._connection = None
        return db

    def _connect(self) -> Connection:
        db = dedicated_connection(self._engine)
        raw_connection: Any = db.connection.dbapi_connection
        raw_connection.limit = _LEADER_CALL_TIMEOUT
        return db

    def close(self) -> None:
        """Close the connection that is kept between tries. One that has won the lock stays open."""
        if self._connection:
            self._connection.close()
            self._connection = None
