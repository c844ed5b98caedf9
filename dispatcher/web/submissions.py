"""`POST /api/v1/jobs`: all or nothing, and at most once for each idempotency key."""

import asyncio
import hashlib
from collections.abc import Sequence
from weakref import WeakValueDictionary

from aiohttp import web

from dispatcher.core.changes import Submission
from dispatcher.core.events import NewJob, Submitted
from dispatcher.core.jobs import Impossible
from dispatcher.documents.jobs import about_job, read_jobs
from dispatcher.loop import Loop
from dispatcher.store.database import StoreError
from dispatcher.web.problems import Problem
from dispatcher.web.requests import read_body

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
            id, jobs = await self._submit(body, json_only, None, None)
        elif 0 < len(key) <= LONGEST_KEY and key.isascii():
            # Shielded, so that the key stays locked until the commit even if the client leaves.
            id, jobs = await asyncio.shield(self._submit_once(body, json_only, key))
        else:
            raise Problem(
                400, "unreadable", f"Idempotency-Key takes 1 to {LONGEST_KEY} ASCII characters"
            )
        return web.json_response({"submission": id, "ids": jobs}, status=201)

    async def _submit_once(
        self, body: bytes, json_only: bool, key: str
    ) -> tuple[str, Sequence[str]]:
        digest = hashlib.sha256(body).hexdigest()
        async with self._key_locks.setdefault(key, asyncio.Lock()):
            earlier = await asyncio.to_thread(self._loop.history.submission, ADMIN, key)
            if earlier is None:
                return await self._submit(body, json_only, key, digest)
        if earlier.digest != digest:
            detail = f"this Idempotency-Key was used for other jobs ({earlier.id}); use a new one"
            raise Problem(422, "key_reused", detail)
        return earlier.id, earlier.jobs

    async def _submit(
        self, body: bytes, json_only: bool, key: str | None, digest: str | None
    ) -> tuple[str, Sequence[str]]:
        if len(body) <= _SMALL_BODY:
            jobs = _new_jobs(body, json_only)
        else:
            async with self._parsing:
                jobs = await asyncio.to_thread(_new_jobs, body, json_only)
        await self._loop.acquainted()
        if trouble := self._loop.storage_error:
            raise StoreError(trouble)
        try:
            accepted = await self._loop.ask(Submitted(ADMIN, jobs, key, digest))
        except Impossible as error:
            raise Problem(
                422, "impossible", about_job(error.index, len(jobs), str(error))
            ) from None
        assert isinstance(accepted, Submission)
        return accepted.id, accepted.jobs


def _new_jobs(body: bytes, json_only: bool) -> list[NewJob]:
    return [NewJob.of(spec) for spec in read_jobs(body, json_only=json_only)]
