"""The routes that submit jobs: all or nothing, and at most once for each idempotency key."""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from aiohttp import web

from dispatcher import clock
from dispatcher.core.changes import Submission
from dispatcher.core.events import Impossible, NewJob, Stale, Submitted
from dispatcher.daemon.leadership import Leadership
from dispatcher.daemon.loop import Loop
from dispatcher.data.destinations import MAX_CHECKED_AT_SUBMISSION
from dispatcher.documents.allowance import LIGHT, Allowance, TooLarge, Unreadable
from dispatcher.documents.jobs import MAX_JOBS, about_job, check_jobs, split_jobs
from dispatcher.documents.validate import Invalid
from dispatcher.model.spec import JobSpec
from dispatcher.model.states import JobState
from dispatcher.model.units import quote
from dispatcher.store.errors import StoreError
from dispatcher.store.history import Selection
from dispatcher.store.replays import to_rerun
from dispatcher.web import replies
from dispatcher.web.encoding import JsonResponse
from dispatcher.web.fairness import current_scope, in_thread
from dispatcher.web.new_jobs import holding_kept_files, rerun_denial, stored_size, submission_event
from dispatcher.web.problems import Problem
from dispatcher.web.requests import (
    IDEMPOTENCY_KEY,
    LEADERSHIP,
    BulkQuery,
    Caller,
    caller,
    loop_of,
    read_body,
    read_query,
    read_strict_selection,
)
from dispatcher.web.routes import SUBMITTERS, Routes

MAX_KEY_LENGTH = 255
_LIGHT_BODY = 16 * 1024
"""The largest body that is first tried on the event loop, with a light allowance."""

Reader = Callable[[bytes, Allowance], Submitted]
Check = Callable[[], Awaitable[None]]

routes = Routes()


class RerunQuery(BulkQuery):
    """The query of a rerun: which finished jobs, and how to run them again."""

    resume: bool = False
    """Whether each job starts from its last checkpoint."""
    force: bool = False
    """Whether to rerun a job even if one that it waited for did not succeed."""


class Submissions:
    """Submits jobs to the core, for the API and for TES, and enforces idempotency keys."""

    def __init__(self, leadership: Leadership) -> None:
        self._leadership = leadership
        self._key_locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def from_body(
        self, request: web.Request, read: Reader, check: Check | None = None
    ) -> replies.Accepted:
        """Submit the jobs in the request's body, or repeat the reply to its idempotency key.

        `read` may be called twice: on the event loop with a light allowance, and then in a thread
        with the full one. `check` runs after `read`, and may raise to refuse the jobs.
        """
        submitter = caller(request)
        body = await read_body(request)
        key = request.get(IDEMPOTENCY_KEY, request.headers.get("Idempotency-Key"))
        if key is not None and not (0 < len(key) <= MAX_KEY_LENGTH and key.isascii()):
            detail = f"Idempotency-Key takes 1 to {MAX_KEY_LENGTH} ASCII characters"
            raise Problem(400, "unreadable", detail)
        async with contextlib.AsyncExitStack() as held:
            submitted = None
            read_error = None
            try:
                if len(body) <= _LIGHT_BODY:
                    submitted = read(body, Allowance(LIGHT))
            except TooLarge:
                pass  # The body is read again below, in a thread and with the full allowance.
            except (Unreadable, Invalid) as error:
                # Raised later: an earlier reply to this key stands, even if the config has changed.
                read_error = error
            if not (submitted or read_error):
                await held.enter_async_context(current_scope().heavy())
            digest = None
            if key is not None:
                digest = hashlib.sha256(body).hexdigest()
                await held.enter_async_context(self._lock_of(submitter, key))
                if earlier := await self._earlier_reply(submitter, key, digest):
                    return earlier
            if read_error:
                raise read_error
            is_light = submitted is not None
            if submitted is None:
                submitted = await in_thread(read, body, Allowance())
            if check:
                await check()
            if key is None and is_light:
                return await self.submit(submitter, submitted)
            # Hold the key's lock and the heavy slot until the commit, even if the client leaves.
            return await _run_to_completion(
                self.submit(submitter, replace(submitted, idempotency_key=key, digest=digest))
            )

    def _lock_of(self, submitter: Caller, key: str) -> asyncio.Lock:
        return self._key_locks.setdefault((submitter.name, key), asyncio.Lock())

    async def _earlier_reply(
        self, submitter: Caller, key: str, digest: str
    ) -> replies.Accepted | None:
        earlier = await in_thread(self._leadership.history.submission, submitter.name, key)
        if earlier and earlier.digest != digest:
            detail = f"this Idempotency-Key was used for other jobs ({earlier.id}); use a new one"
            raise Problem(422, "key_reused", detail)
        return {"submission": earlier.id, "ids": earlier.jobs} if earlier else None

    async def rerun(
        self, submitter: Caller, selection: Selection, query: RerunQuery
    ) -> replies.Accepted:
        """Submit the selected finished jobs again, as one new submission."""
        async with current_scope().heavy():
            submitted = await in_thread(self._rerun_event, submitter, selection, query)
            return await _run_to_completion(self.submit(submitter, submitted))

    def _rerun_event(self, submitter: Caller, selection: Selection, query: RerunQuery) -> Submitted:
        allowance = Allowance()
        permissions = cache(self._leadership.config.permissions)

        def admit(job: NewJob) -> None:
            allowance.keep(stored_size(job))
            if denial := rerun_denial(job, permissions(job.shape.user)):
                raise Invalid(f"job {job.reruns[0].of}: {denial}")

        history = self._leadership.history
        jobs, gates, after_any = to_rerun(
            history, selection, MAX_JOBS, clock.now(), query.resume, query.force, admit
        )
        if not jobs:
            raise Invalid("no finished job matches that selection")
        count = sum(job.count for job in jobs)
        if count > MAX_JOBS:
            raise TooLarge(f"the selection is over the limit of {MAX_JOBS:,} jobs a submission")
        query.check_count(count)
        return Submitted(submitter.name, jobs, gates=gates, after_any=after_any)

    async def submit(self, submitter: Caller, request: Submitted) -> replies.Accepted:
        """Send the event to the core, and return the new ids once they are committed.

        If the core finds the states of its dependencies stale, they are read again and the event is
        sent again.
        """
        loop = loop_of(self._leadership)
        await loop.workers_measured()
        async with holding_kept_files(loop.data_services, request):
            return await self._send(loop, submitter, request)

    async def _send(self, loop: Loop, submitter: Caller, request: Submitted) -> replies.Accepted:
        while True:
            if storage_error := loop.storage_error:
                raise StoreError(storage_error)
            if request.gates:
                earlier = await in_thread(self._external_dependencies, submitter, request)
                request = replace(request, earlier=earlier)
            try:
                with contextlib.suppress(Stale):
                    accepted = await loop.ask(request)
                    assert isinstance(accepted, Submission)
                    tags = dict.fromkeys(tag for job in request.jobs for tag in job.tags)
                    loop.data_services.digests.begin(accepted.id, tags)
                    return {"submission": accepted.id, "ids": accepted.jobs}
            except Impossible as error:
                raise _impossible(request, error) from None

    async def checked(self, submitter: Caller, request: Submitted) -> Submitted:
        """Raise what `submit` would, or return the event with the states of its dependencies."""
        loop = loop_of(self._leadership)
        await loop.workers_measured()
        if storage_error := loop.storage_error:
            raise StoreError(storage_error)
        if request.gates:
            earlier = await in_thread(self._external_dependencies, submitter, request)
            request = replace(request, earlier=earlier)
        try:
            loop.queries.check_submission(request)
        except Impossible as error:
            raise _impossible(request, error) from None
        return request

    def _external_dependencies(self, submitter: Caller, request: Submitted) -> dict[str, JobState]:
        """Return the states of the jobs of other submissions that this one waits for.

        Raises `Invalid` if one does not exist, or if the submitter may not see it.
        """
        ids = {job for gate in request.gates for job in gate if isinstance(job, str)}
        states = self._leadership.history.states(ids, submitter.restricted_to)
        if len(states) >= len(ids):
            return states
        for index, job in enumerate(request.jobs):
            parents = () if job.gate is None else request.gates[job.gate]
            if unknown := [id for id in parents if isinstance(id, str) and id not in states]:
                problem = f"{quote(unknown[0])} is neither a job's id nor a name in this submission"
                is_any = job.gate is not None and unknown[0] in request.after_any.get(job.gate, ())
                key = "after_any" if is_any else "after"
                inputs = json.loads(job.spec).get("inputs", ())
                if any(each.get("job") == unknown[0] for each in inputs):
                    key = "inputs: job"
                raise Invalid(about_job(index, len(request.jobs), f"{key}: {problem}"))
        return states


def _impossible(request: Submitted, error: Impossible) -> Problem:
    return Problem(422, "impossible", about_job(error.index, len(request.jobs), str(error)))


async def _run_to_completion(work: Coroutine[Any, Any, replies.Accepted]) -> replies.Accepted:
    """Await `work`. If the request is cancelled, wait for `work` to end before passing that on."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    finally:
        if not task.done():
            await asyncio.wait([task])
            task.exception()  # Retrieved, so that asyncio does not log it.


SUBMISSIONS = web.AppKey("submissions", Submissions)


# This route is not audited, since the log event "jobs submitted" already names the user.
@routes.post("/api/v1/jobs", SUBMITTERS, audited=False)
async def submit_jobs(request: web.Request) -> JsonResponse[replies.Accepted]:
    """Submit the jobs in the body, all or nothing. The first few have their outputs checked."""
    accepted = await request.app[SUBMISSIONS].from_body(request, *reader_and_check(request))
    return JsonResponse(accepted, status=201)


def reader_and_check(request: web.Request) -> tuple[Reader, Check]:
    """Return the reader of a body of jobs, and the check of their outputs that follows it."""
    leadership, user = request.app[LEADERSHIP], caller(request).name
    first_specs: list[JobSpec] = []
    total = 0

    def remember(spec: JobSpec) -> JobSpec:
        if len(first_specs) < MAX_CHECKED_AT_SUBMISSION:
            first_specs.append(spec)
        return spec

    def read(body: bytes, allowance: Allowance) -> Submitted:
        nonlocal total
        first_specs.clear()
        jobs = split_jobs(body, request.content_type == "application/json", allowance)
        total = len(jobs)
        specs = map(remember, check_jobs(jobs, allowance))
        return submission_event(leadership.config.permissions(user), specs, total, allowance)

    async def check() -> None:
        if any(spec.outputs or spec.checkpoint for spec in first_specs):
            data_services = loop_of(leadership).data_services
            storage = data_services.storage_of(user)
            refusal = await data_services.destinations.refusal(storage, first_specs)
            if refusal:
                index, why = refusal
                raise Invalid(about_job(index, total, f"outputs: {why.rstrip('.')}"))

    return read, check


@routes.post("/api/v1/jobs/rerun", SUBMITTERS)
async def rerun_jobs(request: web.Request) -> JsonResponse[replies.Accepted]:
    """Submit the selected finished jobs again.

    Ids may also be sent as the body, separated by white space, since a URL holds only so many.
    """
    text = (await read_body(request)).replace(b"\0", b"?").decode(errors="replace")
    ids = text.split(maxsplit=MAX_JOBS)
    if len(ids) > MAX_JOBS:
        raise TooLarge(f"the list of ids is over the limit of {MAX_JOBS:,} jobs a submission")
    selection = read_strict_selection(request, ids, RerunQuery)
    query = read_query(request, RerunQuery)
    accepted = await request.app[SUBMISSIONS].rerun(caller(request), selection, query)
    return JsonResponse(accepted, status=201)
