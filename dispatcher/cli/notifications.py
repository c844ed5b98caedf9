"""The `test-notify` command, which checks that a user's notifications arrive."""

from typing import Annotated

import typer

from dispatcher.cli.output import AsJson, print_json, print_table
from dispatcher.client import Client


def test_notify(
    user: Annotated[
        str | None, typer.Argument(metavar="[USER]", help="The user to notify. [default: you]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Send a test message to each of a user's targets. Exit with 1 if any fails."""
    results = Client().test_notify(user)
    if as_json:
        print_json({"items": results})
    else:
        rows = (
            (r["target"], r["service"], f"failed: {r['error']}" if r["error"] else "sent")
            for r in results
        )
        print_table(("target", "service", "result"), rows)
    if any(each["error"] for each in results):
        raise typer.Exit(1)
