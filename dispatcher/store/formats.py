"""The store's format: which one a database has, and the migrations that bring it to today's."""

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from dispatcher.store.errors import StoreError

MIGRATIONS = "dispatcher.store:migrations"


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", MIGRATIONS)
    return config


def format_of(db: Connection, name: object) -> str | None:
    """None if it is empty. One from a newer release is refused."""
    revision = MigrationContext.configure(db).get_current_revision()
    known = ScriptDirectory.from_config(_config()).walk_revisions()
    if revision and revision not in {script.revision for script in known}:
        raise StoreError(f"{name} has format {revision}, from a newer release; upgrade dispatcher")
    return revision


def latest() -> str | None:
    return ScriptDirectory.from_config(_config()).get_current_head()


def migrate(db: Connection, to: str = "head") -> None:
    config = _config()
    config.attributes["connection"] = db
    command.upgrade(config, to)
