"""Files on their way to a store: each is recorded, and then either published or discarded."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

import structlog

from dispatcher.data.blocking import Threads, each
from dispatcher.data.contract import DataError
from dispatcher.data.storage import Storage
from dispatcher.model.data import OutputFile
from dispatcher.model.places import Place, parse_url
from dispatcher.model.sameness import digest
from dispatcher.store.uploads import Upload, Uploads

log = structlog.get_logger()


def planned(
    owner: str, job: str, output: str | None, name: str, place: Place, size: int, sha256: str
) -> Upload:
    """The same file gets the same id, so that asking again stages nothing twice."""
    id = digest([owner, output, name, size, sha256])[:32]
    return Upload(id, owner, job, output, name, str(place), size, sha256, "")


class Staging:
    def __init__(self, uploads: Uploads, storage: Storage) -> None:
        self.uploads, self.storage = uploads, storage
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    async def stage(self, threads: Threads, wanted: Sequence[Upload]) -> list[Upload]:
        """Shielded, so that what a store has begun is recorded even if the link drops."""
        task = asyncio.create_task(self._stage(threads, wanted))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(task)

    async def _stage(self, threads: Threads, wanted: Sequence[Upload]) -> list[Upload]:
        begun: list[Upload] = []

        async def begin(upload: Upload) -> None:
            place = parse_url(upload.url)
            handle = await threads(self.storage.backend(place).stage, place, upload.sha256)
            begun.append(replace(upload, handle=handle))

        async with self.lock(wanted[0].owner):
            known = await threads(self.uploads.with_ids, [upload.id for upload in wanted])
            try:
                await each(begin, list({u.id: u for u in wanted if u.id not in known}.values()))
            finally:
                await threads(self.uploads.add, begun)
        known |= {upload.id: upload for upload in begun}
        return [known[upload.id] for upload in wanted]

    def publish(self, upload: Upload) -> OutputFile:
        tag = self.storage.publish(parse_url(upload.url), upload.handle, upload.size, upload.sha256)
        return OutputFile(
            upload.output or "", upload.name, upload.url, upload.size, upload.sha256, tag
        )

    async def discard(self, threads: Threads, uploads: Sequence[Upload]) -> None:
        """One that its store will not let go of stays on record, for the next time."""
        failures: dict[str, DataError] = {}

        async def drop(upload: Upload) -> None:
            place = parse_url(upload.url)
            try:
                await threads(self.storage.holder(place).discard, place, upload.handle)
            except DataError as error:
                failures[upload.id] = error

        await each(drop, uploads)
        await threads(self.uploads.remove, [u.id for u in uploads if u.id not in failures])
        if failures:
            first = str(next(iter(failures.values())))
            log.warning("abandoned uploads remain", uploads=len(failures), error=first)

    async def sweep(self, threads: Threads) -> None:
        after = ""
        while abandoned := await threads(self.uploads.abandoned, after):
            await self.discard(threads, abandoned)
            after = abandoned[-1].id
