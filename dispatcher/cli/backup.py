"""`backup` and `restore`. They work on the state directory, not through the daemon."""

import os
import time
from pathlib import Path
from typing import Annotated

import typer

from dispatcher import statedir
from dispatcher.cli.output import AsJson, fail, print_json
from dispatcher.model.units import format_size

DaemonConfig = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Needed if it sets state_dir.")
]


def find_state_dir(config: Path | None) -> Path:
    """The config's, else this user's, else the service's."""
    from dispatcher.config import ConfigError, state_dir_in

    try:
        if named := config and state_dir_in(config):
            return named
    except ConfigError as error:
        fail(error)
    own, service = statedir.default_state_dir(), statedir.SERVICE_STATE_DIR
    return service if os.path.exists(service) and not (own / statedir.STORE_FILE).exists() else own


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file.")],
    config: DaemonConfig = None,
    as_json: AsJson = False,
) -> None:
    """Copy the store, while the daemon runs or not. The copy holds the workers' SSH key."""
    from dispatcher.store.backup import back_up
    from dispatcher.store.database import StoreError

    state_dir = find_state_dir(config)
    try:
        back_up(state_dir, file)
    except StoreError as error:
        fail(error)
    size = file.stat().st_size
    if as_json:
        print_json({"state_dir": str(state_dir), "file": str(file), "size": size})
    else:
        print(f"copied the store of {state_dir} to {file} ({format_size(size)})")


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Made by `backup`.")],
    config: DaemonConfig = None,
    as_json: AsJson = False,
) -> None:
    """Put a backup in place of the store. The daemon must be stopped."""
    from dispatcher.store import backup
    from dispatcher.store.database import InUse, StoreError

    state_dir = find_state_dir(config)
    try:
        kept = backup.restore(file, state_dir, time.time())
    except InUse as error:
        fail(f"a {error.by}; stop it first")
    except StoreError as error:
        fail(error)
    if as_json:
        print_json({"state_dir": str(state_dir), "replaced": kept and str(kept)})
        return
    print(f"restored {file} into {state_dir}; start the daemon to adopt its workers")
    if kept:
        print(f"the store that was there is now {kept}")
