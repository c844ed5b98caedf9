"""The routes about workers."""

import asyncio
import time
from typing import cast

from aiohttp import web

from dispatcher.core.events import WorkerAction, WorkerCommand
from dispatcher.model.fields import Section
from dispatcher.model.records import Worker
from dispatcher.model.units import quote
from dispatcher.web.problems import Problem
from dispatcher.web.requests import NODE, loop_of, read_query
from dispatcher.web.routes import ADMINS, OVERSEERS, Routes
from dispatcher.web.views import worker_view

routes = Routes()

PAST_WORKERS_SHOWN = 1000


class WorkersQuery(Section):
    all: bool = False


@routes.get("/api/v1/workers", OVERSEERS)
async def list_workers(request: web.Request) -> web.Response:
    node, workers = request.app[NODE], {}
    if read_query(request, WorkersQuery).all:
        stored = await asyncio.to_thread(node.history.workers, limit=PAST_WORKERS_SHOWN)
        workers = {worker.id: worker for worker in stored}
    workers |= loop_of(node).core.state.workers
    now = time.time()
    return web.json_response({"items": [worker_view(workers[id], now) for id in sorted(workers)]})


@routes.get("/api/v1/workers/{id}", OVERSEERS)
async def get_worker(request: web.Request) -> web.Response:
    worker = await read_worker(request)
    console = await asyncio.to_thread(request.app[NODE].history.console, worker.id)
    return web.json_response({**worker_view(worker, time.time()), "console": console})


@routes.post("/api/v1/workers/{id}/{action:drain|hold|resume|terminate|retest}", ADMINS)
async def command_worker(request: web.Request) -> web.StreamResponse:
    worker, action = await read_worker(request), request.match_info["action"]
    await loop_of(request.app[NODE]).ask(WorkerCommand(worker.id, cast(WorkerAction, action)))
    return await get_worker(request)


async def read_worker(request: web.Request) -> Worker:
    node, id = request.app[NODE], request.match_info["id"]
    stored = await asyncio.to_thread(node.history.workers, limit=1, id=id)
    if not stored:
        raise Problem(404, "not_found", f"there is no worker {quote(id)}")
    return loop_of(node).core.state.workers.get(id, stored[0])
