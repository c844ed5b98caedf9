"""The `cost` command, which reports spending by user, app, label, pool, day or job."""

from typing import Annotated, Any

import typer

from dispatcher.cli.output import AsJson, print_table, say
from dispatcher.cli.reports import AsCsv, InPool, Until, printer, say_if_truncated
from dispatcher.cli.selection import ByApp, ByLabel, ByUser, pairs
from dispatcher.client import Client
from dispatcher.model.money import dollars

_By = Annotated[
    list[str] | None,
    typer.Option(
        metavar="A,B",
        help="Group by user, app, label, label:KEY, pool, day or job. [default: user]",
    ),
]
_Since = Annotated[
    str | None,
    typer.Option(
        metavar="DAY",
        help="The first day, as in 2027-01-15, 2027-01 or 7d. [default: the month's 1st]",
    ),
]
_Limit = Annotated[
    int | None, typer.Option(metavar="N", help="Only the N costliest rows. [default: 10000]")
]


def cost(
    *,
    by: _By = None,
    since: _Since = None,
    until: Until = None,
    user: ByUser = None,
    app: ByApp = None,
    label: ByLabel = None,
    pool: InPool = None,
    limit: _Limit = None,
    as_json: AsJson = False,
    csv: AsCsv = False,
) -> None:
    """Show what was spent on jobs, booting, idle capacity and traffic. Days are in UTC."""
    print_report = printer(as_json, csv, _print)
    labels = pairs("--label", label or ())
    report = Client().cost(
        by or (),
        since=since,
        until=until,
        user=user,
        app=app,
        pool=pool,
        labels=labels,
        limit=limit,
    )
    print_report(report)
    if not report["items"] and (user or app or pool or labels):
        say("no spending on those days matches; check the names, or give --since")
    say_if_truncated(report, limit, "costliest row")


def _print(report: dict[str, Any]) -> None:
    amounts = report["total"]
    columns = [name for name in report["columns"] if name not in ("traffic", "total")]
    columns += ["traffic", "total"] if amounts["traffic"] else ["total"]
    total = {columns[0]: "total", **amounts}
    print(f"From {report['since']} to {report['until']}, UTC.")
    print_table(
        columns,
        (
            [dollars(row[name]) if name in amounts else row.get(name) for name in columns]
            for row in (*report["items"], total)
        ),
    )
    if (saving := report["spot_saving"]) > 0:
        print(f"Spot saved {dollars(saving)} against on demand.")
    elif saving:
        print(f"Spot cost {dollars(-saving)} more than on demand, with the work that was lost.")
    if saving := report["reuse_saving"]:
        print(f"Reuse saved {dollars(saving)}.")
