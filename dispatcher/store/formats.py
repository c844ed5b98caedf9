"""The store's format: which one a database has, and the migrations to the latest."""

from pathlib import Path

import structlog
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from dispatcher.store.errors import StoreError

MIGRATIONS = "dispatcher.store:migrations"

log = structlog.get_logger()


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", MIGRATIONS)
    return config


def format_of(db: Connection, name: object) -> str | None:
    """Return the database's format, or None if it is empty.

    Raises `StoreError`, calling the database `name`, if the format is from a newer release.
    """
    revision = MigrationContext.configure(db).get_current_revision()
    known = ScriptDirectory.from_config(_config()).walk_revisions()
    if revision and revision not in {script.revision for script in known}:
        raise StoreError(f"{name} has format {revision}, from a newer release; upgrade dispatcher")
    return revision


def latest() -> str | None:
    """Return the format that this release writes."""
    return ScriptDirectory.from_config(_config()).get_current_head()


def announce_migration(current: str, copy: Path) -> None:
    """Log that the store is about to be copied and migrated, which may take minutes."""
    log.info("migrating the store", format=current, to=latest(), copy=str(copy))


def migrate(db: Connection, to: str = "head") -> None:
    """Upgrade the database to the format `to`, by default the latest, in the open transaction."""
    config = _config()
    config.attributes["connection"] = db
    command.upgrade(config, to)
