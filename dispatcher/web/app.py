"""Assembles the aiohttp application from the routes of the other modules."""

from functools import cache
from typing import Any

from aiohttp import web

from dispatcher.daemon.leadership import Leadership
from dispatcher.documents.parse import MAX_BYTES
from dispatcher.web import (
    apps,
    available,
    costs,
    dashboard,
    downloads,
    dry_runs,
    health,
    jobs,
    kept_files,
    logs,
    notifications,
    pools,
    reloads,
    restores,
    shells,
    submissions,
    summary,
    sweeps,
    tunnels,
    uploads,
    usage_report,
    users,
    workers,
)
from dispatcher.web.authentication import Authenticator
from dispatcher.web.connections import Connections
from dispatcher.web.draining import Drain
from dispatcher.web.fairness import in_thread
from dispatcher.web.forwarding import Forwarder
from dispatcher.web.gauges import Gauges
from dispatcher.web.openapi import document
from dispatcher.web.problems import as_problems
from dispatcher.web.requests import LEADERSHIP
from dispatcher.web.routes import ALL_ROLES, Routes, ServedBy
from dispatcher.web.tes import endpoints as tes
from dispatcher.web.tes.statuses import STATUSES, Statuses
from dispatcher.web.tokens import Tokens

_ROUTE_MODULES = (
    health,
    dashboard,
    summary,
    submissions,
    restores,
    sweeps,
    jobs,
    logs,
    uploads,
    downloads,
    kept_files,
    workers,
    shells,
    tunnels,
    pools,
    apps,
    costs,
    usage_report,
    users,
    notifications,
    available,
    dry_runs,
    reloads,
    tes,
)
_own_routes = Routes()


@cache
def openapi() -> dict[str, Any]:
    """Return the API's OpenAPI document, which is built once."""
    return document(ROUTES)


@_own_routes.get("/openapi.json", ALL_ROLES, ServedBy.ANY)
async def get_openapi(_request: web.Request) -> web.Response:
    """Serve the OpenAPI document. The first call builds it, and so runs in a thread."""
    return web.json_response(await in_thread(openapi))


ROUTES = [*_own_routes, *(route for module in _ROUTE_MODULES for route in module.routes)]


def make_app(
    leadership: Leadership, tokens: Tokens, drain: Drain, connections: Connections
) -> web.Application:
    """Return the application, with each route behind authentication, and register the gauges."""
    forwarder = Forwarder(leadership)
    authenticator = Authenticator(leadership, tokens, forwarder, connections)
    middlewares = drain.track, as_problems, authenticator.guard_unknown_routes
    app = web.Application(middlewares=middlewares, client_max_size=MAX_BYTES + 1)
    app[LEADERSHIP] = leadership
    app[submissions.SUBMISSIONS] = submissions.Submissions(leadership)
    app[STATUSES] = Statuses(leadership.history)
    leadership.telemetry.registry.register(Gauges(leadership))
    app.cleanup_ctx.append(forwarder.lifetime)
    for route in ROUTES:
        app.router.add_route(route.method, route.path, authenticator.wrap(route))
        if not route.roles:
            app.router.add_head(route.path, authenticator.wrap(route))
    return app
