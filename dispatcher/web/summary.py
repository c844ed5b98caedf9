"""The routes that show the caller, and the queue and the fleet at present and over time."""

from typing import Annotated

from aiohttp import web
from pydantic import Field

from dispatcher import __version__, clock
from dispatcher.model import fields
from dispatcher.model.fields import Section
from dispatcher.store import samples
from dispatcher.web import replies
from dispatcher.web.encoding import JsonResponse, format_known_time
from dispatcher.web.fairness import in_thread
from dispatcher.web.requests import LEADERSHIP, caller, loop_of, read_query
from dispatcher.web.routes import ADMINS_AND_VIEWERS, ALL_ROLES, Routes, ServedBy

routes = Routes()


class SamplesQuery(Section):
    """The query for samples. `last` is how far back they go."""

    last: Annotated[fields.Duration, Field(gt=0, le=samples.KEPT)] = 3600


@routes.get("/api/v1/me", ALL_ROLES, ServedBy.ANY)
async def get_caller(request: web.Request) -> JsonResponse[replies.Caller]:
    """Show the token's user and role, and the daemon's cluster name and version."""
    who, config = caller(request), request.app[LEADERSHIP].config
    return JsonResponse(
        {
            "name": who.name,
            "role": who.role,
            "can_be_notified": bool(config.rules.user(who.name).targets),
            "cluster": config.cluster,
            "version": __version__,
        }
    )


@routes.get("/api/v1/summary", ADMINS_AND_VIEWERS)
async def get_summary(request: web.Request) -> JsonResponse[replies.Summary]:
    """Show the queue and the fleet in numbers, and why work waits."""
    queries = loop_of(request.app[LEADERSHIP]).queries
    waiting: list[replies.Waiting] = [
        {"code": each.code, "count": each.containers, "job": each.job, "message": each.message}
        for each in queries.reasons(clock.now()).summary()
    ]
    stats = queries.stats()
    return JsonResponse(
        {
            "queued": stats.queued,
            "running": stats.running,
            "workers": stats.workers,
            "busy_workers": stats.busy_workers,
            "gpus": stats.gpus,
            "busy_gpus": stats.busy_gpus,
            "hourly_cost": stats.hourly_cost,
            "cost_today": queries.bill_today(clock.now()),
            "max_hourly_cost": queries.rules.cost_cap,
            "waiting": waiting,
        }
    )


@routes.get("/api/v1/samples", ADMINS_AND_VIEWERS, ServedBy.ANY)
async def get_samples(request: web.Request) -> JsonResponse[replies.Samples]:
    """Show the summary's numbers over time, as means over `step` seconds."""
    span, history = read_query(request, SamplesQuery).last, request.app[LEADERSHIP].history
    step = samples.step_for(span)
    found = await in_thread(history.ask, samples.since, clock.now() - span, step)
    items: list[replies.Sample] = [
        {
            "at": format_known_time(each["at"]),
            "queued": each["queued"],
            "running": each["running"],
            "workers": each["workers"],
            "busy_workers": each["busy_workers"],
            "gpus": each["gpus"],
            "busy_gpus": each["busy_gpus"],
            "hourly_cost": each["hourly_cost"],
        }
        for each in found
    ]
    return JsonResponse({"step": step, "items": items})
