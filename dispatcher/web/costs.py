"""`GET /api/v1/cost`: the cost report, as JSON or CSV."""

from collections.abc import Sequence
from typing import Annotated, Literal

from aiohttp import web
from pydantic import Field

from dispatcher import clock
from dispatcher.documents.validate import Invalid, suggest
from dispatcher.model import fields
from dispatcher.model.days import days_between
from dispatcher.model.fields import Section
from dispatcher.model.money import day_of, format_day
from dispatcher.model.spreadsheet import as_csv
from dispatcher.model.units import quote
from dispatcher.store import costs
from dispatcher.store.history import History
from dispatcher.web import replies
from dispatcher.web.encoding import JsonResponse, json_in_parts
from dispatcher.web.fairness import current_scope, in_thread
from dispatcher.web.problems import Problem
from dispatcher.web.requests import LEADERSHIP, CommaSeparated, Label, caller, read_query
from dispatcher.web.routes import ALL_ROLES, Routes, ServedBy

routes = Routes()

DEFAULT_ROWS = 10_000
MAX_ROWS = 100_000


def group_key(text: str, keys: Sequence[str] = costs.KEYS, subject: str = "costs") -> str:
    """Parse one key of `by`, such as `user`, `Apps` or `label:team`, into its canonical form."""
    kind, colon, label = text.strip().partition(":")
    kind = kind.lower().removesuffix("s")
    if kind not in keys or (colon and (kind != "label" or not label)):
        advice = suggest(text, [*keys, "label:KEY"])
        raise ValueError(f"{subject} cannot be grouped by {quote(text)}; {advice}")
    return f"{kind}{colon}{label}"


class CostQuery(Section):
    """The query of a cost report: how to group it, which days it covers, and its filters."""

    by: Annotated[
        tuple[Annotated[str, fields.scalar(group_key)], ...], Field(max_length=8), CommaSeparated
    ] = ("user",)
    since: fields.Text | None = None
    until: fields.Text | None = None
    user: fields.Text | None = None
    app: fields.Text | None = None
    pool: fields.Text | None = None
    label: Annotated[tuple[Label, ...], Field(max_length=64)] = ()
    limit: Annotated[fields.Whole, Field(ge=1, le=MAX_ROWS)] | None = None
    format: Annotated[Literal["json", "csv"], fields.Lowercase] = "json"


@routes.get("/api/v1/cost", ALL_ROLES, ServedBy.ANY)
async def report_cost(request: web.Request) -> JsonResponse[replies.CostReport] | web.Response:
    """Report costs, grouped and filtered as asked. The role `user` sees only its own costs."""
    leadership = request.app[LEADERSHIP]
    query = read_query(request, CostQuery)
    now = clock.now()
    own = caller(request).restricted_to
    if own and query.user not in (None, own):
        raise Problem(403, "forbidden", f"{own} has the role user, and sees no one else's costs")
    retained_days = range(leadership.config.rules.retention.first_cost_day(now), day_of(now) + 1)
    try:
        days = days_between(query.since, query.until, retained_days)
    except ValueError as error:
        raise Invalid(str(error)) from None
    cost_query = costs.CostQuery(
        days=days,
        by=list(dict.fromkeys(query.by)),
        user=own or query.user,
        app=query.app,
        pool=query.pool,
        labels=query.label,
        limit=query.limit or DEFAULT_ROWS,
    )
    async with current_scope().heavy():
        if query.format == "csv":
            text = await in_thread(_csv_report, leadership.history, cost_query, query.limit, now)
            return web.Response(text=text, content_type="text/csv")
        return await in_thread(_json_report, leadership.history, cost_query, now)


def _csv_report(
    history: History, cost_query: costs.CostQuery, limit: int | None, now: float
) -> str:
    report = history.ask(costs.report, cost_query, now)
    if report.truncated and not limit:  # A CSV has no place to say that rows were left out.
        raise Invalid(f"the report has over {DEFAULT_ROWS:,} rows; narrow it, or give a limit")
    return as_csv(cost_query.columns, report.items)


def _json_report(
    history: History, cost_query: costs.CostQuery, now: float
) -> JsonResponse[replies.CostReport]:
    report = history.ask(costs.report, cost_query, now)
    total = report.total
    reply: replies.CostReport = {
        "since": format_day(cost_query.days[0]),
        "until": format_day(cost_query.days[-1]),
        "columns": cost_query.columns,
        "total": {
            "work": total["work"],
            "boot": total["boot"],
            "idle": total["idle"],
            "total": total["total"],
            "traffic": total["traffic"],
        },
        "spot_saving": report.spot_saving,
        "reuse_saving": report.reuse_saving,
        "truncated": report.truncated,
        "items": report.items,
    }
    return JsonResponse(reply, dumps=json_in_parts)
