"""The commands that show pools, and pause, resume and reset them."""

from typing import Annotated, Any

import typer

from dispatcher.cli.output import AsJson, print_json, print_table, printable
from dispatcher.client import Client

PoolName = Annotated[
    str | None, typer.Argument(metavar="[NAME]", help="A pool's name. [default: every pool]")
]

app = typer.Typer()


@app.callback(invoke_without_command=True)
def pools(context: typer.Context, as_json: AsJson = False) -> None:
    """List pools with their limits and any stock-outs, quotas and breakers, or pause them."""
    if not context.invoked_subcommand:
        _print(Client().pools(), as_json)


@app.command()
def pause(name: PoolName = None, as_json: AsJson = False) -> None:
    """Start no more jobs and launch no more workers. Running jobs continue."""
    _print(Client().command_pools("pause", name), as_json)


@app.command()
def resume(name: PoolName = None, as_json: AsJson = False) -> None:
    """Let a paused pool start jobs and launch workers again."""
    _print(Client().command_pools("resume", name), as_json)


@app.command()
def reset(name: PoolName = None, as_json: AsJson = False) -> None:
    """Close circuit breakers, and forget capacity and quota errors."""
    _print(Client().command_pools("reset", name), as_json)


def _print(found: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json({"items": found})
        return
    print_table(("pool", "driver", "state", "workers", "price"), map(_row, found))
    if notes := [f"{pool['name']}: {note}" for pool in found for note in _notes(pool)]:
        print("", *map(printable, notes), sep="\n")


def _row(pool: dict[str, Any]) -> tuple[object, ...]:
    if pool["paused"]:
        state = "paused"
    elif pool["reason"]:
        state = pool["reason"]["code"]
    else:
        state = "active"
    workers = f"{pool['workers']}/{pool['max_workers']}"
    return pool["name"], pool["driver"], state, workers, f"${pool['hourly_cost']:g}/h"


def _notes(pool: dict[str, Any]) -> list[str]:
    notes = [f"{b['code']} until {b['until']}: {b['message']}" for b in pool["blocks"]]
    if pool["reason"]:
        notes.append(pool["reason"]["message"])
    if pool["network_suspect"]:
        notes.append(
            "most workers became unreachable at once, so their jobs are kept; check the network"
        )
    if foreign := pool["foreign_instances"]:
        notes.append(
            f"these instances belong to another store, and are left alone: {', '.join(foreign)}"
        )
    return notes
