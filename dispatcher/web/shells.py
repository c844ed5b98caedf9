"""The WebSockets that carry a command in a running job, and a shell on a worker."""

from typing import Annotated, Literal, cast

import structlog
from aiohttp import WSMsgType, web
from pydantic import Field, TypeAdapter

from dispatcher.agent import spec
from dispatcher.fleet.link import Link
from dispatcher.fleet.shells import Exit, Request, Shell
from dispatcher.model.fields import Section, Whole
from dispatcher.model.interactive import Cells, Terminal
from dispatcher.model.records import Attempt
from dispatcher.model.states import Phase
from dispatcher.model.steps import Command
from dispatcher.web import websockets
from dispatcher.web.problems import Problem
from dispatcher.web.requests import LEADERSHIP, caller, check_rank, loop_of, read_job, read_query
from dispatcher.web.routes import ADMINS, SUBMITTERS, Routes
from dispatcher.web.workers import read_worker

log = structlog.get_logger()
routes = Routes()

_STREAM_BYTES = {"stdout": b"\x01", "stderr": b"\x02"}
"""The first byte of a binary message to the client, which says whose output follows."""


class ExecQuery(Section):
    """The query of `exec`: in which rank of a gang to run the command."""

    rank: Annotated[Whole, Field(ge=0)] = 0


class OpenMessage(Section):
    """A client's first message: the command to run, and the terminal if it wants one."""

    command: Command = ()
    terminal: Terminal | None = None


class Resize(Section):
    """A client's message that its terminal has a new size."""

    op: Literal["resize"]
    rows: Cells
    columns: Cells


class Eof(Section):
    """A client's message that the command's input has ended."""

    op: Literal["eof"]


_OPEN_MESSAGE = TypeAdapter(OpenMessage)
_CONTROL: TypeAdapter[Resize | Eof] = TypeAdapter(
    Annotated[Resize | Eof, Field(discriminator="op")]
)


@routes.get("/api/v1/jobs/{id}/exec", SUBMITTERS, audited=True)
async def exec_in_job(request: web.Request) -> web.StreamResponse:
    """Run a command in a running job, and relay its input and output over a WebSocket."""
    attempt = await running_attempt(request, read_query(request, ExecQuery).rank)
    return await _serve(request, attempt.worker, attempt.id)


async def running_attempt(request: web.Request, rank: int = 0) -> Attempt:
    """Return the running attempt of the job that the path names, if the caller may enter it."""
    job, loop = await read_job(request), loop_of(request.app[LEADERSHIP])
    container = loop.queries.container(job.container or "")
    if job.ended_at or not container or not container.wanted:
        why = f"it has ended as {job.state}" if job.ended_at else f"see `dispatcher why {job.id}`"
        raise Problem(409, "not_running", f"job {job.id} is not running; {why}")
    across_users = request.app[LEADERSHIP].config.data.reuse.across_users
    if container.sharing and across_users and caller(request).restricted_to:
        detail = f"other users may reuse the result of job {job.id}, so only an admin may enter it"
        raise Problem(403, "forbidden", detail)
    check_rank(job.id, rank, container.shape.nodes)
    wanted = [each for each in container.wanted if each.rank == rank]
    attempt = next((each for each in wanted if each.phase is Phase.RUN), None)
    if not attempt:
        is_preparing = bool(wanted) and wanted[0].phase is Phase.PREPARE
        why = "is still being prepared; try again" if is_preparing else "has ended"
        raise Problem(409, "not_running", f"the program of job {job.id} {why}")
    return attempt


@routes.get("/api/v1/workers/{id}/ssh", ADMINS, audited=True)
async def ssh_to_worker(request: web.Request) -> web.StreamResponse:
    """Open a shell on a worker, and relay its input and output over a WebSocket."""
    worker = await read_worker(request)
    if worker.state.leaving:
        raise Problem(409, "not_running", f"worker {worker.id} is {worker.state}")
    return await _serve(request, worker.id, None)


async def _serve(request: web.Request, worker: str, attempt: str | None) -> web.StreamResponse:
    """Run one shell session: in the attempt, or on the worker itself if `attempt` is None."""
    id = request.match_info["id"]

    async def session(websocket: web.WebSocketResponse, link: Link) -> Exit | None:
        async def send(stream: str, data: bytes) -> None:
            await websocket.send_bytes(_STREAM_BYTES[stream] + data)

        opening = await websockets.first_message(websocket, _OPEN_MESSAGE)
        if attempt and not opening.command:
            raise websockets.BadMessage("the first message has no command")
        terminal = cast(spec.Terminal | None, opening.model_dump()["terminal"])
        # Log the start too: the audit line is written at the end, and a crash would lose it.
        where = {"worker": worker}
        if attempt:
            where |= {"job": id, "attempt": attempt}
        log.info("shell opened", user=caller(request).name, command=list(opening.command), **where)
        async with link.shell(attempt, Request(opening.command, terminal)) as shell:
            return await websockets.relay(
                request,
                websocket,
                shell.follow(send),
                _take_input(websocket, shell),
                if_deposed="the dispatcher no longer leads, and so the command was killed",
            )

    subject = f"job {id}" if attempt else f"worker {id}"
    return await websockets.serve(request, worker, subject, session)


async def _take_input(websocket: web.WebSocketResponse, shell: Shell) -> None:
    async for message in websocket:
        if message.type is WSMsgType.BINARY:
            await shell.write(message.data)
        elif message.type is WSMsgType.TEXT:
            control = websockets.parse(_CONTROL, message)
            if isinstance(control, Resize):
                await shell.resize(control.rows, control.columns)
            else:
                await shell.end_input()
        else:
            return
