"""`backup`, `restore` and `move-store`. They work on the store, not through the daemon."""

import os
import time
from pathlib import Path
from typing import Annotated

import typer

from dispatcher import statedir
from dispatcher.cli.output import AsJson, fail, print_json
from dispatcher.model.units import count, format_size

DaemonConfig = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Needed if it sets state_dir or database."),
]


def find_store(config: Path | None) -> tuple[Path, str | None]:
    """The config's state directory, else this user's, else the service's; and its database."""
    from dispatcher.config import ConfigError, store_in

    try:
        named, database = store_in(config) if config else (None, None)
    except ConfigError as error:
        fail(error)
    own, service = statedir.default_state_dir(), statedir.SERVICE_STATE_DIR
    ours = (own / statedir.STORE_FILE).exists() or not os.path.exists(service)
    return named or (own if ours else service), database


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file.")],
    config: DaemonConfig = None,
    as_json: AsJson = False,
) -> None:
    """Copy the store, while the daemon runs or not. The copy holds the workers' SSH key."""
    from dispatcher.store.backup import back_up
    from dispatcher.store.errors import StoreError

    state_dir, database = find_store(config)
    where = "the database" if database else state_dir
    try:
        back_up(state_dir, file, database)
    except StoreError as error:
        fail(error)
    size = file.stat().st_size
    if as_json:
        print_json({"state_dir": str(state_dir), "file": str(file), "size": size})
    else:
        print(f"copied the store of {where} to {file} ({format_size(size)})")


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Made by `backup`.")],
    config: DaemonConfig = None,
    as_json: AsJson = False,
) -> None:
    """Put a backup in place of the store. Every daemon must be stopped."""
    from dispatcher.store import backup
    from dispatcher.store.errors import InUse, StoreError

    state_dir, database = find_store(config)
    try:
        kept = backup.restore(file, state_dir, time.time(), database)
    except InUse as error:
        fail(f"a {error.by}; stop it first")
    except StoreError as error:
        fail(error)
    if as_json:
        print_json({"state_dir": str(state_dir), "replaced": kept and str(kept)})
        return
    where = "the database" if database else state_dir
    print(f"restored {file} into {where}; start the daemon to adopt its workers")
    if kept:
        print(f"the store that was there is now {kept}")


def move_store(
    config: Annotated[Path, typer.Option(metavar="FILE", help="With the new `database`.")],
    as_json: AsJson = False,
) -> None:
    """Move a SQLite store and its logs into PostgreSQL. Stop the daemon first; jobs go on."""
    from dispatcher.store import moving
    from dispatcher.store.errors import InUse, StoreError

    state_dir, database = find_store(config)
    if not database:
        fail(f"{config} has no database; add database: postgresql://HOST/NAME")
    try:
        moved = moving.move_store(state_dir, database)
    except InUse as error:
        fail(f"a {error.by}; stop it first")
    except StoreError as error:
        fail(error)
    if as_json:
        print_json({"jobs": moved.jobs, "log_bytes": moved.log_bytes, "kept": str(moved.kept)})
        return
    logs = format_size(moved.log_bytes)
    print(f"moved {count(moved.jobs, 'job')} and {logs} of logs; start the daemon")
    print(f"once all is well, delete {moved.kept} and {state_dir / statedir.LOGS_FOLDER}")
