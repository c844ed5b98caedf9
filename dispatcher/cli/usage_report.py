"""The `usage` command, which reports what jobs asked for against what they used."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from dispatcher.cli.apps import advice
from dispatcher.cli.output import AsJson, print_table, printable, say
from dispatcher.cli.reports import AsCsv, InPool, Until, printer, say_if_truncated
from dispatcher.cli.selection import (
    ByApp,
    ByLabel,
    ByName,
    ByState,
    BySubmission,
    ByUser,
    ByWorker,
    Ids,
    select,
)
from dispatcher.client import Client
from dispatcher.model.money import dollars
from dispatcher.model.units import count, format_size

_MOST_ADVICE = 10
"""How many lines of advice follow the table."""

_By = Annotated[
    list[str] | None,
    typer.Option(
        metavar="A,B",
        help="Group by user, app, step, label, label:KEY, pool or job. [default: user,app]",
    ),
]
_Since = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        help="Attempts that ended since, as in 2027-01, 7d or 2h. [default: the month's 1st, or "
        "any time for ids or a submission]",
    ),
]
_Limit = Annotated[
    int | None, typer.Option(metavar="N", help="Only the N most wasteful rows. [default: 10000]")
]


def usage(
    ids: Ids = None,
    *,
    by: _By = None,
    since: _Since = None,
    until: Until = None,
    submission: BySubmission = None,
    name: ByName = None,
    label: ByLabel = None,
    app: ByApp = None,
    state: ByState = None,
    user: ByUser = None,
    worker: ByWorker = None,
    pool: InPool = None,
    limit: _Limit = None,
    as_json: AsJson = False,
    csv: AsCsv = False,
) -> None:
    """Show what jobs asked for against what they used, and what the waste cost."""
    print_report = printer(as_json, csv, _print)
    client = Client()
    selection = select(
        client, ids, submission, label, app, state, user, required=False, name=name, worker=worker
    )
    if since is not None:
        selection["since"] = since
    report = client.usage(by or (), until=until, pool=pool, limit=limit, **selection)
    print_report(report)
    if not report["items"]:
        say("no attempt that matches ended in that period; check the names, or give --since")
    say_if_truncated(report, limit, "most wasteful row")


def _hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 1 or not hours else f"{hours:.4f}"


_percent = "{:.0%}".format

_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "attempts": ("attempts", "{:,}".format),
    "unmeasured": ("unmeasured", "{:,}".format),
    "cpu_hours": ("cpu-hours", _hours),
    "cpu_use": ("used", _percent),
    "gib_hours": ("gib-hours", _hours),
    "memory_use": ("used", _percent),
    "gpu_hours": ("gpu-hours", _hours),
    "gpu_use": ("used", _percent),
    "cost": ("cost", dollars),
    "wasted": ("wasted", dollars),
    "saved": ("saved", lambda saved: dollars(saved) if saved >= 0 else f"-{dollars(-saved)}"),
}
"""The heading and the format of each figure in the table."""

_SHOWN_ONLY_WITH = {
    "unmeasured": "unmeasured",
    "gpu_hours": "gpu_hours",
    "gpu_use": "gpu_hours",
    "cost": "cost",
    "wasted": "cost",
    "saved": "saved",
}
"""The figures that the table leaves out if the total of another is 0."""


def _print(report: dict[str, Any]) -> None:
    total = report["total"]
    keys = report["columns"][: report["columns"].index("attempts")]
    shown = [name for name in _FIGURES if total[_SHOWN_ONLY_WITH.get(name, "attempts")]]

    def cells(row: dict[str, Any]) -> list[object]:
        figures = (None if row[name] is None else _FIGURES[name][1](row[name]) for name in shown)
        return [*map(row.get, keys), *figures, _request(row, "asked"), _request(row, "enough")]

    print(f"Attempts that ended from {report['since']} to {report['until']}, UTC.")
    if not report["items"]:
        return
    header = *keys, *(_FIGURES[name][0] for name in shown), "asked", "would do"
    print_table(header, map(cells, (*report["items"], {keys[0]: "total", **total})))
    if notes := [*_notes(total), *_advice(report["oversized"])]:
        print("", *map(printable, notes), sep="\n")


def _request(row: dict[str, Any], kind: str) -> str:
    """Return a row's request, `asked` or `enough`, as far as it is known."""
    parts = []
    if (cpus := row.get(f"{kind}_cpus")) is not None:
        parts.append(f"{cpus:g} CPU{'' if cpus == 1 else 's'}")
    if (memory := row.get(f"{kind}_memory")) is not None:
        parts.append(format_size(memory))
    return ", ".join(parts)


def _notes(total: dict[str, Any]) -> Iterator[str]:
    if unmeasured := total["unmeasured"]:
        yield (
            f"Not fully measured: {count(unmeasured, 'attempt')}. "
            "What is unknown counts as neither used nor wasted."
        )
    if not total["right_sized"]:
        return
    yield (
        f"Right-sizing gave {count(total['right_sized'], 'attempt')} less, of which "
        f"{total['failed_with_less']:,} failed. In all, {_hours(total['cpu_hours_asked'])} "
        f"CPU-hours and {_hours(total['gib_hours_asked'])} GiB-hours were asked for."
    )
    if (saved := total["saved"]) > 0:
        yield f"It saved about {dollars(saved)}, after paying for any that failed."
    elif saved:
        yield f"It cost about {dollars(-saved)} more than it saved."


def _advice(oversized: list[dict[str, Any]]) -> Iterator[str]:
    yield from map(advice, oversized[:_MOST_ADVICE])
    if len(oversized) > _MOST_ADVICE:
        yield "More requests are oversized; narrow the report, or give --json."
