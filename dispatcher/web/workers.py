"""The routes about workers."""

import asyncio
import time

from aiohttp import web

from dispatcher.model.fields import Section
from dispatcher.model.units import quote
from dispatcher.web.problems import Problem
from dispatcher.web.requests import LOOP, read_query
from dispatcher.web.views import worker_view

routes = web.RouteTableDef()

PAST_WORKERS_SHOWN = 1000


class WorkersQuery(Section):
    all: bool = False


@routes.get("/api/v1/workers")
async def list_workers(request: web.Request) -> web.Response:
    loop, workers = request.app[LOOP], {}
    if read_query(request, WorkersQuery).all:
        stored = await asyncio.to_thread(loop.history.workers, limit=PAST_WORKERS_SHOWN)
        workers = {worker.id: worker for worker in stored}
    workers |= loop.core.state.workers
    now = time.time()
    return web.json_response({"items": [worker_view(workers[id], now) for id in sorted(workers)]})


@routes.get("/api/v1/workers/{id}")
async def get_worker(request: web.Request) -> web.Response:
    loop, id = request.app[LOOP], request.match_info["id"]
    stored = await asyncio.to_thread(loop.history.workers, limit=1, id=id)
    if not stored:
        raise Problem(404, "not_found", f"there is no worker {quote(id)}")
    return web.json_response(worker_view(loop.core.state.workers.get(id, stored[0]), time.time()))
