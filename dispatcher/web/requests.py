"""Reads the parts of a request: who sent it, its query, its body, and the job that it names."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeVar, get_origin

from aiohttp import web
from pydantic import BeforeValidator, Field

from dispatcher import clock
from dispatcher.daemon.leadership import Leadership
from dispatcher.daemon.loop import Loop
from dispatcher.documents.parse import MAX_BYTES
from dispatcher.documents.validate import Invalid, validate
from dispatcher.model import fields
from dispatcher.model.fields import Section
from dispatcher.model.moments import parse_moment
from dispatcher.model.states import JobState
from dispatcher.model.units import quote
from dispatcher.model.users import Role
from dispatcher.store.errors import StoreError
from dispatcher.store.history import JobRecord, Selection
from dispatcher.web.fairness import current_scope, in_thread
from dispatcher.web.problems import Problem, body_too_large

Q = TypeVar("Q", bound=Section)

SMALL_BODY = 64 * 1024
"""The largest body that is read at once.

A larger one is read only under its user's heavy lock, which bounds the memory of the requests that
wait.
"""

_HINTS_BY_ID_PREFIX = {
    "s-": "; for a submission's jobs, use `dispatcher jobs --submission`",
    "w-": "; for a worker, use `dispatcher workers show`",
}


@dataclass(frozen=True, slots=True)
class Caller:
    """The authenticated user who sent a request."""

    name: str
    role: Role
    token_digest: bytes = field(repr=False)
    """The digest of the token that they sent, or that their signed link stands in for."""

    @property
    def restricted_to(self) -> str | None:
        """The only user whose jobs the caller may see, or None if they may see everyone's."""
        return self.name if self.role is Role.USER else None

    @property
    def sees_redacted_jobs(self) -> bool:
        """Whether jobs' variables and inline inputs are hidden from the caller."""
        return self.role is Role.VIEWER


LEADERSHIP = web.AppKey("leadership", Leadership)
CALLER = web.RequestKey("caller", Caller)
AUDIT_FIELDS = web.RequestKey("change", dict[str, object])
"""The fields of a request's body to add to its audit line, which otherwise has only the URL."""
IDEMPOTENCY_KEY = web.RequestKey("retry_key", str)
"""The idempotency key with which a follower has forwarded a submission."""


def caller(request: web.Request) -> Caller:
    """Return the authenticated user who sent the request."""
    return request[CALLER]


def loop_of(leadership: Leadership) -> Loop:
    """Return the leader's loop, or raise `StoreError` if this daemon is no longer the leader."""
    if not leadership.loop:
        raise StoreError(leadership.store_error or "this dispatcher no longer leads")
    return leadership.loop


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{quote(text)} has no value; write KEY=VALUE")
    return key, value


Label = Annotated[tuple[str, str], fields.scalar(_label)]
_WorkerId = Annotated[
    fields.ShortText, fields.matching(r"w-\w+", "a worker's id; `dispatcher jobs` shows those")
]
CommaSeparated = BeforeValidator(lambda texts: [w for text in texts for w in text.split(",")])


class SelectionQuery(Section):
    """The query parameters that select jobs. A job must match all that are given."""

    id: Annotated[tuple[fields.Text, ...], CommaSeparated] = ()
    state: Annotated[tuple[Annotated[JobState, fields.Lowercase], ...], CommaSeparated] = ()
    label: Annotated[tuple[Label, ...], Field(max_length=64)] = ()
    app: fields.Text | None = None
    submission: fields.Text | None = None
    user: fields.Text | None = None
    name: fields.ShortText | None = None
    since: fields.Text | None = None
    worker: _WorkerId | None = None

    def selection(self, request: web.Request) -> Selection:
        """Return the selection, limited to the jobs that the caller may see."""
        own = caller(request).restricted_to
        if own and self.user not in (None, own):
            raise Problem(403, "forbidden", f"{own} has the role user, and sees no one else's jobs")
        try:
            since = parse_moment(self.since, clock.now()) if self.since else None
        except ValueError as error:
            raise Invalid(f"since: {error}") from None
        return Selection(
            ids=self.id,
            states=self.state,
            app=self.app,
            submission=self.submission,
            labels=self.label,
            user=own or self.user,
            name=self.name,
            since=since,
            worker=self.worker,
        )


class RangeQuery(SelectionQuery):
    """A selection that may also be limited to a range of ids, such as a sweep's."""

    from_id: fields.Text | None = None
    to_id: fields.Text | None = None
    """The highest id. Ids sort by time, so this leaves out all that is submitted later."""
    still_on_worker: bool = False
    """Whether `worker` selects only the jobs that are there now, as it always does for a cancel."""

    def selection(self, request: web.Request) -> Selection:
        """Return the selection, limited to the range and to the jobs that the caller may see."""
        return replace(
            super().selection(request),
            from_id=self.from_id,
            to_id=self.to_id,
            is_still_on_worker=self.still_on_worker,
        )


class BulkQuery(RangeQuery):
    """The query of a route that changes the selected jobs."""

    at_most: Annotated[fields.Whole, Field(ge=0)] | None = None
    """The most jobs that the caller means to change. If there are more, none is changed."""

    def check_count(self, count: int) -> None:
        """Raise a 409 if `count` jobs are more than the caller has agreed to."""
        if self.at_most is not None and count > self.at_most:
            detail = f"{count:,} jobs match, and at_most is {self.at_most:,}; none was changed"
            raise Problem(409, "more_than_expected", detail)


def read_query(request: web.Request, model: type[Q]) -> Q:
    """Validate the query string. An empty parameter is ignored, and an unknown one is refused."""
    given: dict[str, Any] = {}
    for key, value in request.query.items():
        if not value:
            continue
        declared = model.model_fields.get(fields.canonical_key(key))
        if declared and get_origin(declared.annotation) is tuple:
            given.setdefault(key, []).append(value)
        else:
            given[key] = value
    return validate(model, given)


def check_rank(job: str, rank: int, nodes: int) -> None:
    """Raise a 404 unless a job on that many nodes has the rank."""
    if rank >= nodes:
        has = f"ranks 0 to {nodes - 1}" if nodes > 1 else "only rank 0"
        raise Problem(404, "not_found", f"job {job} has {has}, so no rank {rank}")


def read_strict_selection(
    request: web.Request, more_ids: Sequence[str] = (), model: type[SelectionQuery] = SelectionQuery
) -> Selection:
    """Return the selection of a route that changes jobs, where selecting too many does harm.

    Raises `Invalid` if there is no filter, or if a parameter is empty.
    """
    query = read_query(request, model)
    if not (more_ids or any(getattr(query, key) for key in SelectionQuery.model_fields)):
        raise Invalid(
            "select the jobs by id, submission, name, label, app, user, state, since or worker"
        )
    if empty := [key for key, value in request.query.items() if not value]:
        raise Invalid(f"{empty[0]} is empty, which would select more than is meant; fill it in")
    return replace(query.selection(request), ids=(*query.id, *more_ids))


async def read_body(request: web.Request) -> bytes:
    """Return the request's body. One that may be large first waits for its user's heavy lock."""
    if (request.content_length or 0) > MAX_BYTES:
        raise body_too_large()
    if request.can_read_body and not _is_surely_small(request):
        await current_scope().acquire_heavy_lock()
    return await request.read()


def _is_surely_small(request: web.Request) -> bool:
    length = request.content_length
    return length is not None and length <= SMALL_BODY and "Content-Encoding" not in request.headers


async def read_job(request: web.Request) -> JobRecord:
    """Return the job that the path names. One that the caller may not see is a 404 too."""
    id = request.match_info["id"]
    job = await in_thread(request.app[LEADERSHIP].history.job, id)
    if job and caller(request).restricted_to in (None, job.user):
        return job
    hint = _HINTS_BY_ID_PREFIX.get(id[:2], "")
    raise Problem(404, "not_found", f"there is no job {quote(id)}{hint}")
