"""`catalog` and `destroy`, which call a cloud without a daemon."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dispatcher.cli.offline import ConfigFile, read_config
from dispatcher.cli.output import EXIT_FAILURE, AsJson, fail, print_json, print_table, say
from dispatcher.model.units import count, quote

if TYPE_CHECKING:
    from dispatcher.config import Config
    from dispatcher.fleet.teardown import Leftover

PoolOption = Annotated[
    str | None,
    typer.Option("--pool", metavar="NAME", help="The pool to use. [default: the only cloud pool]"),
]


def choose_pool(config: "Config", name: str | None) -> str:
    """Return the pool that `--pool` names, or else the only cloud pool, or else the only pool.

    Exits with a message if the name is unknown or the choice is ambiguous.
    """
    pools = config.rules.pools
    if name is None:
        candidates = [pool.name for pool in pools.values() if pool.cloud] or list(pools)
        if len(candidates) > 1:
            fail(f"choose a pool with --pool: {', '.join(candidates)}")
        return candidates[0]
    if name not in pools:
        fail(f"there is no pool {quote(name)}; use one of {', '.join(pools)}")
    return name


@contextlib.contextmanager
def exit_on_cloud_error() -> Iterator[None]:
    """Turn a driver's error into a message and exit code 1."""
    from drivers.contract import DriverError

    try:
        yield
    except DriverError as error:
        fail(error, EXIT_FAILURE)


def catalog(
    config: ConfigFile,
    pool: PoolOption = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The file to write. [default: stdout]"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fetch a pool's instance types and prices from its cloud, as CSV."""
    from dispatcher.documents.catalog import catalog_rows, included, write_catalog
    from dispatcher.fleet.rate_limit import with_retries
    from dispatcher.statedir import write_file
    from drivers.contract import HasCatalog

    loaded = read_config(config, catalogs=False)
    name = choose_pool(loaded, pool)
    driver = loaded.drivers[name]
    rules = loaded.rules.pools[name]
    if not isinstance(driver, HasCatalog):
        fail(f"pool {name}: the {rules.driver} driver has no catalog")
    with exit_on_cloud_error():
        types = included(with_retries(driver.catalog), rules.include)
    if not types:
        fail(f"pool {name}: its cloud has no type that matches include", EXIT_FAILURE)
    if output:
        write_file(output, write_catalog(types).encode(), 0o666)
        say(f"wrote {count(len(types), 'instance type')} to {output}")
    if as_json:
        print_json({"items": catalog_rows(types)})
    elif not output:
        print(write_catalog(types), end="")


def destroy(
    config: ConfigFile,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """List everything that the cluster has in the cloud or on Slurm, and remove it if you agree."""
    from dispatcher.fleet import teardown

    loaded = read_config(config, catalogs=False)
    with exit_on_cloud_error():
        found = teardown.find(loaded)
    if as_json:
        print_json({"items": [each.view() for each in found]})
    elif found:
        _print(found)
    if not found:
        say(f"cluster {loaded.cluster} has nothing in the cloud")
        return
    _fail_if_daemon_runs(config)
    if not yes and not _confirmed(loaded.cluster, len(found)):
        fail("nothing was removed; answer yes, or pass --yes", EXIT_FAILURE)
    began = time.monotonic()
    with exit_on_cloud_error():
        left = teardown.remove(loaded, lambda left: say(f"waiting for {count(left, 'resource')}"))
    if left:
        lines = (f"{each.resource.id} may still be there: {each.error}" for each in left)
        fail("\n".join(lines), EXIT_FAILURE)
    say(f"removed everything in {time.monotonic() - began:.0f}s")


def _print(found: list["Leftover"]) -> None:
    views = [each.view() for each in found]
    print_table(list(views[0]), (list(view.values()) for view in views))


def _fail_if_daemon_runs(config: Path) -> None:
    from dispatcher.cli.backup import find_store
    from dispatcher.store import postgresql
    from dispatcher.store.database import locked
    from dispatcher.store.errors import InUse, StoreError, translating_errors

    state_dir, database = find_store(config)
    try:
        if database:
            with (
                translating_errors(),
                postgresql.connect(database) as engine,
                postgresql.dedicated_connection(engine) as db,
            ):
                postgresql.lock_exclusively(db)
        elif (state_dir / "lock").exists():
            with locked(state_dir):
                pass
    except InUse as error:
        fail(f"a {error.by}, and would launch more; stop it first")
    except (OSError, StoreError):
        pass  # We cannot detect another user's daemon, nor one on another host.


def _confirmed(cluster: str, resources: int) -> bool:
    sys.stdout.flush()
    question = f"Remove {count(resources, 'resource')} of cluster {cluster}, and any jobs on them?"
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
