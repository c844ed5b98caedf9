"""`backup`, `restore` and `move-store`, which work on the store itself, and `release`."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from dispatcher import statedir
from dispatcher.cli.output import EXIT_FAILURE, AsJson, fail, print_json, print_table
from dispatcher.cli.selection import selects
from dispatcher.client import Client, Selection
from dispatcher.model.units import count, format_size

DaemonConfig = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help="The daemon's config, if it sets state_dir or database."
    ),
]


_RERUN_WARNING = (
    "Any of them may have finished or been cancelled since the backup, and would then run again "
    "and overwrite newer outputs. Cancel those first."
)


def find_store(config: Path | None) -> tuple[Path, str | None]:
    """Return the store's state directory, and its database URL if the config has one.

    The directory is the config's if it names one. Otherwise it is this user's, unless that holds no
    store and the system service's directory exists.
    """
    from dispatcher.config import ConfigError, store_location

    try:
        named, database = store_location(config) if config else (None, None)
    except ConfigError as error:
        fail(error)
    if named:
        return named, database
    own = statedir.default_state_dir()
    if (own / statedir.STORE_FILE).exists() or not os.path.exists(statedir.SERVICE_STATE_DIR):
        return own, database
    return statedir.SERVICE_STATE_DIR, database


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file.")],
    config: DaemonConfig = None,
    as_json: AsJson = False,
) -> None:
    """Copy the store to a file, even while the daemon runs. The copy has the workers' SSH key."""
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
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file that `backup` made.")],
    config: DaemonConfig = None,
    as_json: AsJson = False,
) -> None:
    """Replace the store with a backup. Stop every daemon first."""
    from dispatcher.store import backup
    from dispatcher.store.errors import InUse, StoreError

    state_dir, database = find_store(config)
    try:
        kept, held = backup.restore(file, state_dir, time.time(), database)
    except InUse as error:
        fail(f"a {error.by}; stop it first")
    except StoreError as error:
        fail(error)
    if as_json:
        print_json(
            {"state_dir": str(state_dir), "replaced": str(kept) if kept else None, "held": held}
        )
        return
    where = "the database" if database else state_dir
    print(f"restored {file} into {where}; start the daemon to adopt its workers")
    if kept:
        print(f"the store that was there is now {kept}")
    if held:
        print(f"it holds {count(held, 'unfinished job')}; none starts until `dispatcher release`")
        print(_RERUN_WARNING)


@selects(required=False, by_state=False)
def release(
    client: Client,
    selection: Selection,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    as_json: AsJson = False,
) -> None:
    """Let the jobs of a restored backup start: all of them, or a selection."""
    if not yes:
        held = client.restored()
        if not held["total"]:
            fail("no job is held by a restore", EXIT_FAILURE)
        rows = ((j["id"], j["user"], j["name"], " ".join(j["outputs"])) for j in held["items"])
        print_table(("id", "user", "name", "writes to"), rows)
        print(f"\nA restore has held {count(held['total'], 'job')}. {_RERUN_WARNING}", flush=True)
        question = f"Release {'those that you selected' if selection else 'them all'}?"
        if not (sys.stdin.isatty() and typer.confirm(question)):
            fail("nothing was released; give --yes to release without being asked", EXIT_FAILURE)
    selection["states"] = ["queued", "running"]
    released = client.release(**selection)
    if as_json:
        print_json({"released": released})
    else:
        print(f"released {count(released, 'job')}")


def move_store(
    config: Annotated[
        Path, typer.Option(metavar="FILE", help="The config, with the new `database`.")
    ],
    as_json: AsJson = False,
) -> None:
    """Move a SQLite store and its logs into PostgreSQL. Stop the daemon first; jobs continue."""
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
