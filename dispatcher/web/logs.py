"""`GET /api/v1/jobs/{id}/logs`: an attempt's output, as a stream or in pages."""

import base64
import bisect
from typing import Annotated, Literal

from aiohttp import web
from pydantic import Field
from typing_extensions import TypedDict
from yarl import URL

from dispatcher.daemon.leadership import Leadership
from dispatcher.model import fields
from dispatcher.model.fields import Section
from dispatcher.model.records import Attempt
from dispatcher.model.states import Outcome
from dispatcher.model.units import count
from dispatcher.store.logs import LogStorage
from dispatcher.web.attachments import attachment_headers
from dispatcher.web.encoding import JsonResponse
from dispatcher.web.fairness import in_thread
from dispatcher.web.problems import Problem
from dispatcher.web.requests import LEADERSHIP, check_rank, read_job, read_query
from dispatcher.web.routes import ALL_ROLES, Routes, ServedBy
from dispatcher.web.signed_links import SignedLink, link_reply

routes = Routes()

_CHUNK = 256 * 1024
_PAGE = 64 * 1024


class LogChoice(Section):
    """The query that names a log: its stream, attempt and rank."""

    stream: Literal["stdout", "stderr"] = "stdout"
    attempt: Annotated[fields.Whole, Field(ge=1)] | None = None
    rank: Annotated[fields.Whole, Field(ge=0)] = 0


class LogQuery(LogChoice):
    """The query for a log as a stream: where to start, and whether to follow."""

    offset: Annotated[fields.Whole, Field(ge=0)] = 0
    tail: Annotated[fields.Whole, Field(ge=0)] | None = None
    follow: bool = False
    whole: bool = False
    signature: str | None = None
    """What a signed link has in place of a token."""


class LogPageQuery(LogChoice):
    """The query for a page of a log. With neither `offset` nor `before`, it is the last page."""

    offset: Annotated[fields.Whole, Field(ge=0)] | None = None
    """Where the page starts, or the first stored byte after that."""
    before: Annotated[fields.Whole, Field(ge=0)] | None = None
    """Where the page ends, or the last stored byte before that."""


class LogPage(TypedDict):
    """Up to 64 KiB of a log, with no gap in them."""

    offset: Annotated[int, Field(description="Where in the log the page starts.")]
    data: Annotated[str, Field(description="The page's bytes, in base64.")]
    size: Annotated[int, Field(description="The length of the whole log so far.")]
    ended: Annotated[bool, Field(description="Whether the log will grow no more.")]


class _Gap(Exception):
    """A log that was asked for whole lacks some bytes."""


@routes.get("/api/v1/jobs/{id}/logs", ALL_ROLES, ServedBy.ANY)
async def get_logs(request: web.Request) -> web.StreamResponse:
    """Stream one attempt's stdout or stderr. With `follow`, continue until the attempt ends."""
    leadership, query = request.app[LEADERSHIP], read_query(request, LogQuery)
    attempt = await _choose_attempt(request, query, query.follow)
    headers = attachment_headers(_file_name(request.match_info["id"], attempt, query.stream))
    if attempt is None:
        return web.Response(headers=headers)
    _check_not_expired(attempt)
    offset = query.offset
    if query.tail is not None:
        tail = await in_thread(_tail_start, leadership.logs, attempt.id, query.stream, query.tail)
        offset = max(offset, tail)
    if query.whole:
        start, _ = await in_thread(leadership.logs.read, attempt.id, query.stream, offset, 1)
        if start > offset:
            why = "past retention.log_size, or for lack of room"
            raise Problem(
                410, "cut", f"the log lacks {start - offset:,} bytes at {offset:,}, {why}"
            )
    # These headers let a client resume where a broken connection left it.
    headers |= {"Dispatcher-Attempt": str(attempt.run), "Dispatcher-Offset": str(offset)}
    response = web.StreamResponse(headers=headers)
    await response.prepare(request)
    with leadership.watchers.watch(attempt.id) as notified:
        while True:
            # Logs are stored before an attempt's end is committed, so check for the end first.
            last_round = not query.follow or await _has_ended(request, attempt)
            try:
                offset = await _send_available(leadership, attempt.id, query, offset, response)
            except _Gap:
                # It is too late for a status. The client resumes here, and is told then.
                if request.transport:
                    request.transport.close()
                return response
            if last_round:
                return response
            await notified.wait()
            notified.clear()


@routes.get("/api/v1/jobs/{id}/logs/page", ALL_ROLES, ServedBy.ANY)
async def get_log_page(request: web.Request) -> JsonResponse[LogPage]:
    """Reply at once with one page of a log, for a reader that polls or goes backwards."""
    logs, query = request.app[LEADERSHIP].logs, read_query(request, LogPageQuery)
    if query.offset is not None and query.before is not None:
        raise Problem(422, "invalid", "give offset or before, and not both")
    attempt = await _choose_attempt(request, query, wait=False)
    if attempt is None:
        return JsonResponse({"offset": 0, "data": "", "size": 0, "ended": False})
    _check_not_expired(attempt)
    return JsonResponse(await in_thread(_read_page, logs, attempt, query))


@routes.get("/api/v1/jobs/{id}/logs/link", ALL_ROLES)
async def link_to_log(request: web.Request) -> JsonResponse[SignedLink]:
    """Reply with a signed link to all that is stored of one log."""
    query = read_query(request, LogChoice)
    if attempt := await _choose_attempt(request, query, wait=False):
        _check_not_expired(attempt)
    path = request.path.removesuffix("/link")
    return link_reply(request, URL.build(path=path, query=query.model_dump(exclude_none=True)))


def _check_not_expired(attempt: Attempt) -> None:
    if attempt.logs_expired:
        raise Problem(410, "expired", "these logs have been deleted, as retention.logs asks")


def _file_name(job: str, attempt: Attempt | None, stream: str) -> str:
    parts = [job]
    if attempt:
        parts.append(f"attempt-{attempt.run}")
    if attempt and attempt.shape.nodes > 1:
        parts.append(f"rank-{attempt.rank}")
    return ".".join([*parts, stream, "log"])


def _read_page(logs: LogStorage, attempt: Attempt, query: LogPageQuery) -> LogPage:
    size = logs.size(attempt.id, query.stream)
    if query.offset is None:
        before = size if query.before is None else min(size, query.before)
        start, data = _page_before(logs, attempt.id, query.stream, before)
    elif query.offset < size:
        start, data = logs.read(attempt.id, query.stream, query.offset, _PAGE)
    else:
        start, data = query.offset, b""
    return {
        "offset": start,
        "data": base64.b64encode(data).decode(),
        "size": max(size, start + len(data)) if data else size,
        "ended": attempt.ended_at is not None,  # Logs are stored before the end is committed.
    }


def _page_before(logs: LogStorage, attempt: str, stream: str, end: int) -> tuple[int, bytes]:
    """Return the start and the bytes of the last page before `end`, from the start of a line."""

    def has_none_from(offset: int) -> bool:
        start, data = logs.read(attempt, stream, offset, 1)
        return start >= end or not data

    if end and has_none_from(end - 1):  # The log was cut here, so find where the gap begins.
        end = bisect.bisect_left(range(end), True, key=has_none_from)
    start, data = _read_back(logs, attempt, stream, end, _PAGE)
    if start and len(data) == _PAGE:
        partial_line = data.find(b"\n", 0, _PAGE // 2) + 1
        return start + partial_line, data[partial_line:]
    return start, data


async def _send_available(
    leadership: Leadership, attempt: str, query: LogQuery, offset: int, response: web.StreamResponse
) -> int:
    """Send all of the log that is stored from `offset` on, and return the next offset.

    Where bytes were cut from the log, a note says how many and why.
    """
    stream = query.stream
    while True:
        start, data = await in_thread(leadership.logs.read, attempt, stream, offset, _CHUNK)
        if not data:
            return offset
        if start > offset and query.whole:
            raise _Gap
        if start > offset:
            size = await in_thread(leadership.logs.size, attempt, stream)
            is_long = size > leadership.config.rules.retention.log_size
            why = "past retention.log_size" if is_long else "to make room for other logs"
            note = f"\n[dispatcher: {start - offset:,} bytes left out, {why}]\n"
            await response.write(note.encode())
        await response.write(data)
        offset = start + len(data)


async def _choose_attempt(request: web.Request, query: LogChoice, wait: bool) -> Attempt | None:
    """Return the attempt whose log is asked for, or None if the job has had no attempt.

    With `wait`, wait for an attempt that has yet to start.
    """
    with request.app[LEADERSHIP].watchers.watch(request.match_info["id"]) as notified:
        while True:
            job = await read_job(request)
            if job.attempts:
                check_rank(job.id, query.rank, job.attempts[0].shape.nodes)
            attempts = [each for each in job.attempts if each.rank == query.rank]
            number = query.attempt or _default_attempt_number(attempts)
            if number <= len(attempts):
                return attempts[number - 1]
            if not wait or job.state.final:
                break
            await notified.wait()
            notified.clear()
    if query.attempt:
        had = count(len(attempts), "attempt")
        raise Problem(404, "not_found", f"job {job.id} has had {had}, so no attempt {number}")
    return None


def _default_attempt_number(attempts: list[Attempt]) -> int:
    """Return the number of the last attempt, skipping replicas that lost or were not needed."""
    succeeded = [a for a in attempts if a.outcome is Outcome.SUCCEEDED and not a.outvoted]
    if succeeded and succeeded[-1].shape.nodes == 1:
        return succeeded[-1].run
    return attempts[-1].run if attempts else 1


async def _has_ended(request: web.Request, attempt: Attempt) -> bool:
    loop = request.app[LEADERSHIP].loop
    if loop and loop.queries.attempt(attempt.id):
        return False
    return (await read_job(request)).attempts[attempt.number - 1].ended_at is not None


def _tail_start(logs: LogStorage, attempt: str, stream: str, lines: int) -> int:
    """Return the offset of the last `lines` lines. Each redraw of a progress bar is a line."""
    end = logs.size(attempt, stream)
    if not lines:
        return end
    # A final line break ends the last line; it does not begin another.
    _, last_bytes = _read_back(logs, attempt, stream, end, 2)
    end -= 2 if last_bytes == b"\r\n" else 1
    before_newline = False
    while end > 0:
        start, chunk = _read_back(logs, attempt, stream, end)
        if not chunk:
            return end  # The rest of the tail was left out.
        if before_newline and chunk.endswith(b"\r"):
            chunk = chunk[:-1]
        before_newline = chunk.startswith(b"\n")
        chunk = chunk.replace(b"\r\n", b" \n").replace(b"\r", b"\n")
        if (found := chunk.count(b"\n")) >= lines:
            return start + len(chunk.rsplit(b"\n", lines)[0]) + 1
        lines -= found
        end = start
    return 0


def _read_back(
    logs: LogStorage, attempt: str, stream: str, end: int, limit: int = _CHUNK
) -> tuple[int, bytes]:
    """Return the start and the bytes of the unbroken run that ends at `end`, up to `limit`."""
    offset = max(0, end - limit)
    run = b""
    while offset < end:
        start, data = logs.read(attempt, stream, offset, end - offset)
        if start >= end or not data:
            return end, b""
        data = data[: end - start]
        if start != offset:  # The log has a gap here, so the run starts again.
            run = b""
        run += data
        offset = start + len(data)
    return end - len(run), run
