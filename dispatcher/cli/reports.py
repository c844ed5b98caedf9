"""The options and the output that the `cost` and `usage` reports share."""

import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from dispatcher.cli.output import fail, print_json, say
from dispatcher.model.spreadsheet import as_csv
from dispatcher.model.units import count

Report = dict[str, Any]

Until = Annotated[
    str | None, typer.Option(metavar="DAY", help="The last day or month to count. [default: today]")
]
InPool = Annotated[str | None, typer.Option(metavar="NAME", help="Count only this pool.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]


def printer(
    as_json: bool, csv: bool, as_table: Callable[[Report], None]
) -> Callable[[Report], None]:
    """Return the function that prints a report in the chosen format. Exit if two were chosen."""
    if as_json and csv:
        fail("give --json or --csv, not both")
    if as_json:
        return print_json
    return _print_csv if csv else as_table


def say_if_truncated(report: Report, limit: int | None, row: str) -> None:
    """Tell the user if the default limit has cut the report short. `row` describes a kept row."""
    if report["truncated"] and not limit:
        shown = count(len(report["items"]), row)
        say(f"these are only the {shown}; narrow the report, or raise --limit")


def _print_csv(report: Report) -> None:
    sys.stdout.buffer.write(as_csv(report["columns"], report["items"]).encode())
