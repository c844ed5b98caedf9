"""The routes that list workers, show one, and send one a command."""

from typing import cast

from aiohttp import web

from dispatcher import clock
from dispatcher.core.events import WorkerAction, WorkerCommand
from dispatcher.documents.validate import Invalid
from dispatcher.model.fields import Section
from dispatcher.model.hardware import Gpu
from dispatcher.model.shape import WHOLE_GPU
from dispatcher.model.states import WorkerState
from dispatcher.model.units import format_time, quote, whole_cpus
from dispatcher.model.worker import Worker
from dispatcher.model.worker_health import RELIABLE, BarScope, scope_fields
from dispatcher.web import replies
from dispatcher.web.encoding import JsonResponse, format_known_time
from dispatcher.web.fairness import in_thread
from dispatcher.web.problems import Problem
from dispatcher.web.requests import LEADERSHIP, loop_of, read_query
from dispatcher.web.routes import ADMINS, ADMINS_AND_VIEWERS, Routes
from dispatcher.web.views import reason_view
from drivers.contract import AllocationEndpoint, SocketEndpoint, SshEndpoint

routes = Routes()

PAST_WORKERS_SHOWN = 1000


class CommandQuery(Section):
    """The query of a command to a worker."""

    move: bool = False
    """With `drain`, whether the worker's jobs are stopped, to carry on elsewhere."""


class WorkersQuery(Section):
    """The query of a worker listing. `all` includes workers that are gone."""

    all: bool = False
    troubled: bool = False
    """Whether to list only the workers that need an operator's attention."""


@routes.get("/api/v1/workers", ADMINS_AND_VIEWERS)
async def list_workers(request: web.Request) -> JsonResponse[replies.Workers]:
    """List the present workers, and with `all` up to `PAST_WORKERS_SHOWN` from the store too."""
    leadership = request.app[LEADERSHIP]
    workers: dict[str, Worker] = {}
    query = read_query(request, WorkersQuery)
    if query.all:
        stored = await in_thread(leadership.history.workers, limit=PAST_WORKERS_SHOWN)
        workers = {worker.id: worker for worker in stored}
    workers |= loop_of(leadership).queries.workers
    now = clock.now()
    if query.troubled:
        workers = {id: worker for id, worker in workers.items() if _is_troubled(worker, now)}
    return JsonResponse({"items": [_view(workers[id], now) for id in sorted(workers)]})


@routes.get("/api/v1/workers/{id}", ADMINS_AND_VIEWERS)
async def get_worker(request: web.Request) -> JsonResponse[replies.Worker]:
    """Show one worker, present or gone, with its saved console output."""
    return await _worker_response(request)


@routes.post("/api/v1/workers/{id}/{action:drain|hold|resume|terminate|retest}", ADMINS)
async def command_worker(request: web.Request) -> JsonResponse[replies.Worker]:
    """Drain, hold, resume, terminate or retest a worker, and reply with the worker."""
    worker, action = await read_worker(request), request.match_info["action"]
    move = read_query(request, CommandQuery).move
    if move and action != "drain":
        raise Invalid("move goes only with drain")
    command = WorkerCommand(worker.id, cast(WorkerAction, action), move)
    await loop_of(request.app[LEADERSHIP]).ask(command)
    return await _worker_response(request)


async def _worker_response(request: web.Request) -> JsonResponse[replies.Worker]:
    worker = await read_worker(request)
    console = await in_thread(request.app[LEADERSHIP].history.console, worker.id)
    return JsonResponse({**_view(worker, clock.now()), "console": console})


async def read_worker(request: web.Request) -> Worker:
    """Return the worker that the path names: the core's record, or the store's if it is gone."""
    leadership, id = request.app[LEADERSHIP], request.match_info["id"]
    stored = await in_thread(leadership.history.workers, limit=1, id=id)
    if not stored:
        raise Problem(404, "not_found", f"there is no worker {quote(id)}")
    return loop_of(leadership).queries.workers.get(id, stored[0])


def _view(worker: Worker, now: float) -> replies.ListedWorker:
    """Return a worker's view. Until it is measured, it shows its type's figures and no GPUs."""
    hardware = worker.hardware
    measured = worker.ready_at is not None
    return {
        "id": worker.id,
        "pool": worker.pool,
        "instance": worker.instance,
        "address": _address(worker),
        "image": worker.offer.image,
        "instance_type": worker.type_name,
        "zone": worker.offer.zone,
        "state": worker.state,
        "mode": worker.mode,
        "reason": reason_view(worker.reason),
        "mode_reason": reason_view(worker.mode_reason),
        "spot": worker.offer.spot,
        "price": worker.offer.price,
        "cost": sum(worker.costs(now).values()),
        "launched_at": format_known_time(worker.launched_at),
        "ready_at": format_time(worker.ready_at),
        "expires_at": format_time(worker.offer.expires_at),
        "gone_at": format_time(worker.since) if worker.state is WorkerState.GONE else None,
        "queued": worker.is_queued,
        "resting_until": format_time(worker.backoff_until) if worker.backoff_until > now else None,
        "running": len(worker.attempts),
        "cpus": whole_cpus(hardware.millicpus),
        "memory": hardware.usable_memory,
        "disk": hardware.disk,
        "cpus_given": whole_cpus(sum(a.shape.millicpus for a in worker.attempts.values())),
        "memory_given": sum(attempt.shape.memory for attempt in worker.attempts.values()),
        "engines": hardware.engines if measured else None,
        "cuda": hardware.cuda if measured else None,
        "driver_version": hardware.driver_version if measured else None,
        "gpu_fault": hardware.gpu_fault if measured else None,
        "warnings": list(hardware.warnings),
        "gpus": [_gpu_view(worker, gpu) for gpu in hardware.gpus] if measured else [],
        "cpu_model": hardware.cpu_model,
        "reliable": worker.successes >= RELIABLE,
        "trusted": worker.agreements >= RELIABLE,
        "barred": [
            _bar_view(worker, scope, until) for scope, until in worker.health.barred.items()
        ],
        "idle_gpu_jobs": [
            {"job": attempt.job, "user": attempt.shape.user, "message": attempt.gpu_idle}
            for attempt in worker.attempts.values()
            if attempt.gpu_idle
        ],
    }


def _is_troubled(worker: Worker, now: float) -> bool:
    """Return whether the worker has a fault or a warning, or a job whose GPUs are idle."""
    hardware = worker.hardware
    if worker.state is WorkerState.GONE:
        return False
    return bool(
        worker.state is WorkerState.UNREACHABLE
        or worker.backoff_until > now
        or worker.health.barred
        or hardware.warnings
        or hardware.gpu_fault
        or any(gpu.fault for gpu in hardware.gpus)
        or any(attempt.gpu_idle for attempt in worker.attempts.values())
    )


def _bar_view(worker: Worker, scope: BarScope, until: float) -> replies.Bar:
    parts = scope_fields(scope)
    return {
        "user": parts["user"],
        "app": parts["app"],
        "variant": parts["variant"],
        "until": format_known_time(until),
        "reason": worker.health.why_barred,
    }


def _gpu_view(worker: Worker, gpu: Gpu) -> replies.Gpu:
    utilisation, memory_used = worker.readings.get(gpu.uuid, (None, None))
    needs = (a.shape.gpu for a in worker.attempts.values() if gpu.uuid in a.gpus)
    return {
        "uuid": gpu.uuid,
        "model": gpu.model,
        "memory": gpu.memory,
        "capability": gpu.capability,
        "fault": gpu.fault,
        "busy": gpu.busy,
        "stack": gpu.stack,
        "target": gpu.target,
        "utilisation": utilisation,
        "memory_used": memory_used,
        "healthy": not gpu.fault,
        "quarantined": gpu.lasting,
        "given": sum(need.share for need in needs if need) / WHOLE_GPU,
    }


def _address(worker: Worker) -> str | None:
    match worker.endpoint:
        case SshEndpoint(host=address) | SocketEndpoint(path=address):
            return address
        case AllocationEndpoint(node=node):
            return node
    return "localhost" if worker.endpoint else None
