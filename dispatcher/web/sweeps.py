"""The routes that show an array's jobs together, as a sweep."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from aiohttp import web
from pydantic import Field

from dispatcher import clock
from dispatcher.daemon.leadership import Leadership
from dispatcher.documents.validate import Invalid
from dispatcher.model import fields
from dispatcher.model.states import JobState
from dispatcher.store import sweep_order, sweeps
from dispatcher.store.history import History, Selection
from dispatcher.web import replies
from dispatcher.web.encoding import JsonResponse, format_known_time, large_response
from dispatcher.web.fairness import in_thread
from dispatcher.web.problems import Problem
from dispatcher.web.requests import LEADERSHIP, SelectionQuery, read_job, read_query
from dispatcher.web.routes import ALL_ROLES, Routes, ServedBy
from dispatcher.web.views import counts_view, job_views

routes = Routes()

_Limit = Annotated[fields.Whole, Field(ge=1, le=200)]
_SortKey = Annotated[
    fields.Text,
    fields.matching(
        rf"index|name|state|runtime|cost|{sweep_order.PARAMETER}[\s\S]*",
        "index, name, state, runtime, cost or parameter:NAME",
    ),
]


class GroupsQuery(SelectionQuery):
    """The query of a grouped listing: a selection, and which page of it."""

    limit: _Limit = 50
    before: fields.Text | None = None
    """The id just above the page."""
    after: fields.Text | None = None
    """The id just below the page."""


class SweepQuery(SelectionQuery):
    """The query for a sweep: which of its jobs, in what order, and which page of them."""

    sort: _SortKey = "index"
    order: Literal["ascending", "descending"] = "ascending"
    offset: Annotated[fields.Whole, Field(ge=0, le=1_000_000)] = 0
    limit: _Limit = 50


@routes.get("/api/v1/jobs/grouped", ALL_ROLES, ServedBy.LEADER_IF_ANY)
async def list_groups(request: web.Request) -> JsonResponse[replies.JobGroups]:
    """List one page of the selected jobs, newest first, with each sweep as one row."""
    leadership, query = request.app[LEADERSHIP], read_query(request, GroupsQuery)
    if query.before and query.after:
        raise Invalid("give before or after, and not both")
    history, selection = leadership.history, query.selection(request)
    groups, offset = await in_thread(_page_of_groups, history, selection, query)
    counts = await in_thread(history.count, replace(selection, states=()))
    views = await _views_by_id(leadership, [group.job for group in groups])
    running = _running_costs(leadership, clock.now())
    items: list[replies.JobGroup] = []
    for group in groups:
        if group.job in views:  # Retention may just have deleted it.
            sweep = group.sweep if group.selected > 1 else None
            view = _sweep_view(sweep, running) if sweep else None
            items.append({"job": views[group.job], "sweep": view, "selected": group.selected})
    total = _total(counts, selection)
    has_older = offset + sum(group.selected for group in groups) < total
    reply: replies.JobGroups = {
        "items": items,
        "counts": counts_view(counts),
        "total": total,
        "offset": offset,
        "newer": groups[0].last_id if groups and offset else None,
        "older": groups[-1].first_id if groups and has_older else None,
    }
    return await large_response(reply)


def _page_of_groups(
    history: History, selection: Selection, query: GroupsQuery
) -> tuple[list[sweeps.Group], int]:
    """Return a page's rows, newest first, and how many selected jobs are newer than those."""
    groups = []
    if query.after:
        groups = history.ask(sweeps.groups, selection, query.limit, query.after, False)[::-1]
    if len(groups) < query.limit:  # Paging back has reached the first page, which is shown whole.
        groups = history.ask(sweeps.groups, selection, query.limit, query.before, True)
        if not (groups and query.before):
            return groups, 0
    return groups, history.ask(sweeps.count_newer, selection, groups[0].last_id)


@routes.get("/api/v1/jobs/{id}/sweep", ALL_ROLES, ServedBy.LEADER_IF_ANY)
async def get_sweep(request: web.Request) -> JsonResponse[replies.SweepJobs]:
    """Show the sweep that a job is part of, with one sorted page of its selected jobs."""
    leadership, query = request.app[LEADERSHIP], read_query(request, SweepQuery)
    history, job = leadership.history, await read_job(request)
    sweep = await in_thread(history.ask, sweeps.sweep_of, job.id)
    if sweep is None:
        raise Problem(404, "not_found", f"job {job.id} is not part of an array")
    selection = sweeps.within(sweep, query.selection(request))
    now = clock.now()
    running = _running_costs(leadership, now)
    order = sweep_order.Order(query.sort, query.order == "descending", now, running)
    ids = await in_thread(
        history.ask, sweep_order.page, selection, order, query.offset, query.limit
    )
    counts = sweep.counts
    any_state = replace(selection, states=())
    if any_state != sweeps.within(sweep, Selection()):
        counts = await in_thread(history.count, any_state)
    views = await _views_by_id(leadership, ids)
    reply: replies.SweepJobs = {
        "sweep": _sweep_view(sweep, running),
        "items": [views[id] for id in ids if id in views],
        "counts": counts_view(counts),
        "total": _total(counts, selection),
    }
    return await large_response(reply)


def _total(counts: Mapping[JobState, int], selection: Selection) -> int:
    return sum(counts[state] for state in set(selection.states or JobState))


async def _views_by_id(leadership: Leadership, ids: Sequence[str]) -> dict[str, replies.ListedJob]:
    if not ids:
        return {}
    jobs = await in_thread(leadership.history.jobs, Selection(ids=ids), limit=len(ids))
    return {view["id"]: view for view in await job_views(leadership, jobs)}


def _running_costs(leadership: Leadership, now: float) -> dict[str, float]:
    """Return, by job, the dollars so far for its attempts that have not ended."""
    found: defaultdict[str, float] = defaultdict(float)
    if leadership.loop:
        for worker in leadership.loop.queries.workers.values():
            for attempt in worker.attempts.values():
                if attempt.ended_at is None:
                    found[attempt.job] += attempt.share * worker.bill(attempt.assigned_at, now)
    return found


def _sweep_view(sweep: sweeps.Sweep, running_costs: Mapping[str, float]) -> replies.Sweep:
    cost = sweep.cost
    if sweep.counts[JobState.RUNNING] or sweep.counts[JobState.CANCELLED]:
        first, last = sweep.first_id, sweep.last_id
        cost += sum(dollars for job, dollars in running_costs.items() if first <= job <= last)
    return {
        "first_id": sweep.first_id,
        "last_id": sweep.last_id,
        "name": sweep.name,
        "app": sweep.app,
        "user": sweep.user,
        "submission": sweep.submission,
        "submitted_at": format_known_time(sweep.submitted_at),
        "counts": counts_view(sweep.counts),
        "cost": cost,
    }
