"""The routes for monitoring, which anyone may call."""

import time

from aiohttp import web
from prometheus_client import generate_latest

from dispatcher.web.problems import Problem
from dispatcher.web.requests import NODE
from dispatcher.web.routes import PUBLIC, By, Routes

STALL_LIMIT = 30.0

routes = Routes()


@routes.get("/healthz", PUBLIC, By.ANY)
async def health(request: web.Request) -> web.Response:
    """Whether a restart would help."""
    if (stalled := time.monotonic() - request.app[NODE].ticked_at) > STALL_LIMIT:
        raise Problem(503, "stalled", f"the loop has not turned for {stalled:.0f}s")
    return web.Response(text="ok\n")


@routes.get("/readyz", PUBLIC, By.ANY)
async def readiness(request: web.Request) -> web.StreamResponse:
    """Whether jobs would be accepted."""
    node = request.app[NODE]
    if node.trouble:
        raise Problem(503, "store_failing", node.trouble)
    if not (node.loop or node.leader):
        raise Problem(503, "no_leader", "a daemon is taking the lead")
    return await health(request)


@routes.get("/metrics", PUBLIC, By.ANY)
async def metrics(request: web.Request) -> web.Response:
    """For Prometheus."""
    body = generate_latest(request.app[NODE].telemetry.registry)
    return web.Response(
        body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    )
