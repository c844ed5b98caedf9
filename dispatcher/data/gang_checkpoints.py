"""Stores the parts of gangs' checkpoints, and keeps each gang's index of them."""

import contextlib
import hashlib
import secrets
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import structlog
from pydantic import ValidationError

from dispatcher.data import gang_index
from dispatcher.data.blocking import Threads, map_concurrently
from dispatcher.data.contract import DataError, Entry
from dispatcher.data.gang_index import Index, Part, Save, index_place, part_place
from dispatcher.data.staging import Staging, plan_upload
from dispatcher.data.storage import Storage
from dispatcher.model.records import Attempt
from dispatcher.model.urls import Place
from dispatcher.store import origins
from dispatcher.store.errors import StoreError
from dispatcher.store.history import History
from dispatcher.store.uploads import Upload

log = structlog.get_logger()

_MAX_INDEX_BYTES = 16 * 2**20


class Offer(NamedTuple):
    """What a rank gives to a save. With neither an upload nor a digest, it has no files."""

    attempt: str
    upload: str
    """The id of the part that it has uploaded."""
    sha256: str
    """The digest of a part that is stored already, if the rank has changed nothing since."""
    is_new: bool


class PartGone(DataError):
    """A part that a rank has offered is no longer there."""


def read_index(storage: Storage, checkpoint: Place) -> Index:
    """Return a gang's index, which is empty if there is none. This blocks."""
    place = index_place(checkpoint)
    backend = storage.backend(place, "read")
    entry = backend.find(place, hashed=False)
    while entry:
        try:
            pieces = backend.read(place, entry.version, 0, min(entry.size, _MAX_INDEX_BYTES))
            return Index.model_validate_json(b"".join(pieces))
        except ValidationError:
            raise DataError(f"{place} is not the index of a checkpoint; remove it.") from None
        except DataError:
            # A download holds no lock, so a save may have replaced the index meanwhile.
            tried, entry = entry, backend.find(place, hashed=False)
            if entry and entry.version == tried.version:
                raise
    return Index()


def find_parts(storage: Storage, checkpoint: Place, save: Save) -> list[tuple[Place, Entry]]:
    """Return a save's files, or none if any has been changed or removed. This blocks."""
    found = []
    for rank, part in sorted(save.items()):
        place = part_place(checkpoint, rank, part.slot)
        entry = storage.backend(place, "read").find(place, hashed=True)
        if not entry or entry.sha256 != part.sha256:
            return []
        found.append((place, replace(entry, name=gang_index.name_of(rank))))
    return found


@dataclass(frozen=True, slots=True)
class GangCheckpoint:
    """One gang's checkpoint, as one of its ranks changes it."""

    staging: Staging
    history: History
    threads: Threads
    storage: Storage
    attempt: Attempt
    job: str
    place: Place

    async def running_ranks(self) -> set[int]:
        """Return the ranks of this run that have not ended."""
        first = self.attempt.number - self.attempt.rank
        numbers = await self.threads(
            self.history.ask, origins.unended_attempts, self.attempt.container
        )
        return {number - first for number in numbers} & set(range(self.attempt.shape.nodes))

    async def note_writer(self) -> None:
        """Record that no save of this run is whole without this rank's part."""
        async with self._changing() as index:
            index.writers.add(self.attempt.rank)

    async def require_last_parts(self, running: Collection[int]) -> None:
        """Raise `DataError` if a rank has ended, and has taken files with it."""
        async with self._changing() as index:
            _last_parts(index, running)

    async def stage(self, size: int, sha256: str) -> Upload:
        """Stage the upload of this rank's next part, and discard its unfinished ones."""
        attempt, staging = self.attempt, self.staging
        async with self._changing() as index:
            unfinished = await self.threads(staging.uploads.checkpoints_of, attempt.id)
            await staging.discard(self.threads, unfinished)
            slot = index.free_slots(attempt.rank)[0]
            place = part_place(self.place, attempt.rank, slot)
            wanted = plan_upload(attempt.id, self.job, None, str(slot), place, size, sha256)
            (staged,) = await staging.stage(self.threads, self.storage, [wanted])
        return staged

    async def commit(self, offers: Mapping[int, Offer]) -> None:
        """Make a save of the running ranks' offers, and of the last parts of those that ended."""
        async with self._changing(tidy=True) as index:
            parts = _last_parts(index, offers) | await self._publish(index, offers)
            save = {rank: part for rank, part in parts.items() if part}
            index.writers |= save.keys()
            index.add(save, await self._failed())

    async def leave(self, offer: Offer) -> bool:
        """Keep this rank's last part. Return whether the last parts now make a new save."""
        rank = self.attempt.rank
        running = await self.running_ranks()
        async with self._changing() as index:
            if rank not in index.last_parts:  # The request may be a repeat.
                index.last_parts |= await self._publish(index, {rank: offer})
            if index.last_parts[rank]:
                index.writers.add(rank)
            index.has_news |= offer.is_new
            is_whole = index.last_save() is not None
            is_last = running <= index.last_parts.keys()
        if is_last:
            async with self._changing(tidy=True) as index:
                index.end_run(await self._failed())
        return is_whole

    @contextlib.asynccontextmanager
    async def _changing(self, tidy: bool = False) -> AsyncIterator[Index]:
        """Yield the index under the container's lock, and store it if the block changes it."""
        async with self.staging.lock(self.attempt.container):
            stored = await self.threads(read_index, self.storage, self.place)
            index = stored.model_copy(deep=True)
            if index.run > self.attempt.run:
                raise DataError("The attempt is no longer wanted.")
            if index.run < self.attempt.run:
                tidy |= index.run > 0
                index.end_run(await self._failed())
                index.run, index.writers = self.attempt.run, set()
            try:
                yield index
                if index != stored:
                    await self._write(index)
            finally:
                if tidy:
                    await self._tidy()

    async def _failed(self) -> set[str]:
        container = self.attempt.container
        return await self.threads(self.history.ask, origins.failed_checkpoints, container)

    async def _publish(self, index: Index, offers: Mapping[int, Offer]) -> dict[int, Part | None]:
        """Put the offered uploads in their slots, and return each rank's part."""
        records = self.staging.uploads
        uploads = await self.threads(records.with_ids, [each.upload for each in offers.values()])
        parts: dict[int, Part | None] = {}
        for rank, offer in offers.items():
            upload = uploads.get(offer.upload)
            if upload and upload.owner == offer.attempt and upload.output is None:
                parts[rank] = Part(slot=int(upload.name), size=upload.size, sha256=upload.sha256)
                continue
            same = (part for part in index.parts_of(rank) if part.sha256 == offer.sha256)
            parts[rank] = next(same, None)
            if (offer.upload or offer.sha256) and not parts[rank]:
                raise PartGone(f"The part of rank {rank} is no longer there.")

        async def publish(upload: Upload) -> None:
            await self.threads(self.staging.publish, self.storage, upload)

        await map_concurrently(publish, list(uploads.values()))
        await self.threads(records.remove, list(uploads))
        return parts

    async def _write(self, index: Index) -> None:
        text, place = index.model_dump_json().encode(), index_place(self.place)
        sha256, name = hashlib.sha256(text).hexdigest(), f"index-{secrets.token_hex(8)}"
        wanted = plan_upload(self.attempt.id, self.job, None, name, place, len(text), sha256)
        (staged,) = await self.staging.stage(self.threads, self.storage, [wanted], is_copy=True)
        backend = self.storage.backend(place, "write")
        step = backend.part_size(staged.handle, len(text))
        for number, start in enumerate(range(0, len(text), step), 1):
            piece = text[start : start + step]
            await self.threads(backend.write, place, staged.handle, len(text), number, piece)
        await self.threads(self.staging.publish, self.storage, staged)
        await self.threads(self.staging.uploads.remove, [staged.id])

    async def _tidy(self) -> None:
        """Remove the parts that the stored index does not name, as a crash may leave them too."""

        async def remove(place: Place) -> None:
            await self.threads(self.storage.remove, place)

        try:
            index = await self.threads(read_index, self.storage, self.place)
            ranks = range(self.attempt.shape.nodes)
            free = [part_place(self.place, r, slot) for r in ranks for slot in index.free_slots(r)]
            await map_concurrently(remove, free)
        except (DataError, StoreError) as error:
            log.warning("unused parts of a checkpoint remain", error=str(error))


def _last_parts(index: Index, running: Collection[int]) -> dict[int, Part | None]:
    """Return the parts of the ranks that have ended. Raises `DataError` if a writer left none."""
    if missing := index.writers - {*running, *index.last_parts}:
        raise DataError(f"Rank {min(missing)} has ended without giving its part.")
    return {rank: part for rank, part in index.last_parts.items() if rank not in running}
