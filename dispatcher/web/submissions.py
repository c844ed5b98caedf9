"""The routes that submit jobs: all or nothing, and at most once for each idempotency key."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from aiohttp import web

from dispatcher.config.data import DataSettings
from dispatcher.core.changes import Submission
from dispatcher.core.events import NewJob, Submitted
from dispatcher.core.submissions import Impossible, Stale
from dispatcher.documents.jobs import MAX_JOBS, about_job, read_jobs
from dispatcher.documents.order import read_order
from dispatcher.documents.parse import TooLarge
from dispatcher.documents.validate import Invalid
from dispatcher.loop import Loop
from dispatcher.model.states import JobState
from dispatcher.model.units import quote
from dispatcher.store.database import StoreError
from dispatcher.store.replays import to_rerun
from dispatcher.web.problems import Problem
from dispatcher.web.requests import read_body, read_strict_selection

ADMIN = "admin"
LONGEST_KEY = 255
_SMALL_BODY = 8192


class Submissions:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._key_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        # Parsing multiplies a body's size in memory, so large ones take turns.
        self._parsing = asyncio.Lock()

    async def post(self, request: web.Request) -> web.Response:
        body = await read_body(request)
        json_only = request.content_type == "application/json"
        key = request.headers.get("Idempotency-Key")
        if key is None:
            id, jobs = await self._submit(await self._read(body, json_only))
        elif 0 < len(key) <= LONGEST_KEY and key.isascii():
            # Shielded, so that the key stays locked until the commit even if the client leaves.
            id, jobs = await asyncio.shield(self._submit_once(body, json_only, key))
        else:
            raise Problem(
                400, "unreadable", f"Idempotency-Key takes 1 to {LONGEST_KEY} ASCII characters"
            )
        return web.json_response({"submission": id, "ids": jobs}, status=201)

    async def rerun(self, request: web.Request) -> web.Response:
        """Ids may also be the body, separated by white space, since a URL holds only so many."""
        ids = (await read_body(request)).decode(errors="replace").split()
        selection = read_strict_selection(request, ids)
        async with self._parsing:
            new, gates = await asyncio.to_thread(
                to_rerun, self._loop.history, selection, MAX_JOBS, time.time()
            )
        if not new:
            raise Invalid("no finished job matches that selection")
        if sum(job.count for job in new) > MAX_JOBS:
            raise TooLarge(f"that selects over the limit of {MAX_JOBS:,} jobs a submission")
        id, jobs = await self._submit(Submitted(ADMIN, new, gates=gates))
        return web.json_response({"submission": id, "ids": jobs}, status=201)

    async def _submit_once(
        self, body: bytes, json_only: bool, key: str
    ) -> tuple[str, Sequence[str]]:
        digest = hashlib.sha256(body).hexdigest()
        async with self._key_locks.setdefault(key, asyncio.Lock()):
            earlier = await asyncio.to_thread(self._loop.history.submission, ADMIN, key)
            if earlier is None:
                request = await self._read(body, json_only)
                return await self._submit(replace(request, idempotency_key=key, digest=digest))
        if earlier.digest != digest:
            detail = f"this Idempotency-Key was used for other jobs ({earlier.id}); use a new one"
            raise Problem(422, "key_reused", detail)
        return earlier.id, earlier.jobs

    async def _read(self, body: bytes, json_only: bool) -> Submitted:
        settings = self._loop.config.data
        if len(body) <= _SMALL_BODY and b"array" not in body.lower():
            return _request(body, json_only, settings)
        async with self._parsing:
            return await asyncio.to_thread(_request, body, json_only, settings)

    async def _submit(self, request: Submitted) -> tuple[str, Sequence[str]]:
        await self._loop.acquainted()
        while True:
            if trouble := self._loop.storage_error:
                raise StoreError(trouble)
            if request.gates:
                request = replace(request, earlier=await asyncio.to_thread(self._earlier, request))
            try:
                with contextlib.suppress(Stale):
                    accepted = await self._loop.ask(request)
                    assert isinstance(accepted, Submission)
                    return accepted.id, accepted.jobs
            except Impossible as error:
                detail = about_job(error.index, len(request.jobs), str(error))
                raise Problem(422, "impossible", detail) from None

    def _earlier(self, request: Submitted) -> dict[str, JobState]:
        """The jobs of other submissions that it waits for."""
        ids = {job for gate in request.gates for job in gate if isinstance(job, str)}
        states = self._loop.history.states(ids)
        for index, job in enumerate(request.jobs) if len(states) < len(ids) else ():
            parents = () if job.gate is None else request.gates[job.gate]
            if unknown := [id for id in parents if isinstance(id, str) and id not in states]:
                problem = f"{quote(unknown[0])} is neither a job's id nor a name in this submission"
                raise Invalid(about_job(index, len(request.jobs), f"after: {problem}"))
        return states


def _request(body: bytes, json_only: bool, settings: DataSettings) -> Submitted:
    specs = list(read_jobs(body, json_only=json_only))
    for index, spec in enumerate(specs):
        if spec.has_data and (refusal := next(settings.refusals(spec), None)):
            raise Invalid(about_job(index, len(specs), refusal))
    order = read_order(specs)
    return Submitted(
        ADMIN,
        list(map(partial(NewJob.of, now=time.time()), specs, order.gate_of)),
        gates=order.gates,
    )
