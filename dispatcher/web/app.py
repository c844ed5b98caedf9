"""The HTTP server: who may call it, and the routes that anyone may."""

import hmac
import time

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import generate_latest

from dispatcher.documents.parse import MAX_BYTES
from dispatcher.loop import Loop
from dispatcher.web import apps, jobs, logs, pools, workers
from dispatcher.web.gauges import Gauges
from dispatcher.web.problems import Problem, as_problems
from dispatcher.web.requests import LOOP
from dispatcher.web.submissions import Submissions

STALL_LIMIT = 30.0

open_routes = web.RouteTableDef()


def make_app(loop: Loop, token: str) -> web.Application:
    app = web.Application(
        middlewares=[as_problems, _requiring(token)], client_max_size=MAX_BYTES + 1
    )
    app[LOOP] = loop
    loop.telemetry.registry.register(Gauges(loop))
    app.add_routes(
        [*open_routes, *jobs.routes, *logs.routes, *workers.routes, *pools.routes, *apps.routes]
    )
    submissions = Submissions(loop)
    app.router.add_post("/api/v1/jobs", submissions.post)
    app.router.add_post("/api/v1/jobs/rerun", submissions.rerun)
    return app


def _requiring(token: str) -> Middleware:
    open_paths = {route.path for route in open_routes if isinstance(route, web.RouteDef)}

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        known = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
        if request.path in open_paths or (known and scheme.lower() == "bearer"):
            return await handler(request)
        detail = "send the token from the daemon's state directory as Authorization: Bearer TOKEN"
        if given:
            detail = "that is not this daemon's token; it is in `token` in its state directory"
        raise Problem(401, "unauthorized", detail, WWW_Authenticate="Bearer")

    return check


@open_routes.get("/healthz")
async def health(request: web.Request) -> web.Response:
    """Whether a restart would help."""
    if (stalled := time.monotonic() - request.app[LOOP].ticked_at) > STALL_LIMIT:
        raise Problem(503, "stalled", f"the loop has not turned for {stalled:.0f}s")
    return web.Response(text="ok\n")


@open_routes.get("/readyz")
async def readiness(request: web.Request) -> web.StreamResponse:
    """Whether jobs would be accepted."""
    if error := request.app[LOOP].storage_error:
        raise Problem(503, "store_failing", error)
    return await health(request)


@open_routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    body = generate_latest(request.app[LOOP].telemetry.registry)
    return web.Response(
        body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    )
