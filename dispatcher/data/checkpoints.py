"""Where a container's checkpoints are kept, and which of them an attempt resumes from.

The checkpoint before the latest is kept too, since the latest may have been saved while the job had
written only some of its files.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import structlog

from dispatcher.data import gang_checkpoints, gang_index
from dispatcher.data.blocking import Threads
from dispatcher.data.contract import DataError, Entry, NotReady
from dispatcher.data.staging import Staging, plan_upload
from dispatcher.data.storage import Storage
from dispatcher.model.data import previous_of
from dispatcher.model.records import Attempt
from dispatcher.model.urls import Place, parse_url
from dispatcher.store import origins, pins, replays
from dispatcher.store.errors import StoreError
from dispatcher.store.history import History
from dispatcher.store.uploads import Upload
from dispatcher.store.work import Work

log = structlog.get_logger()


class SavedCheckpoint(NamedTuple):
    """A checkpoint that exists in a store."""

    place: Place
    """Where its tar file is, or a gang's index."""
    identity: str
    files: list[tuple[Place, Entry]]
    """Its one tar file, or the parts of a gang's."""


def saves_at(storage: Storage, latest: Place, is_gang: bool) -> Iterator[SavedCheckpoint]:
    """Yield one container's checkpoints, newest first. This blocks."""
    if is_gang:
        index = gang_index.index_place(latest)
        for save in gang_checkpoints.read_index(storage, latest).whole_saves():
            if files := gang_checkpoints.find_parts(storage, latest, save):
                yield SavedCheckpoint(index, gang_index.identity(save), files)
        return
    for place in (latest, previous_of(latest)):
        if entry := storage.backend(place, "read").find(place, hashed=True):
            yield SavedCheckpoint(place, entry.identity, [(place, entry)])


class Checkpoints:
    """Locates containers' checkpoints, chooses which to restore, and stages new ones."""

    def __init__(self, staging: Staging, history: History) -> None:
        self._staging = staging
        self._history = history
        self._copies: set[asyncio.Task[None]] = set()

    def place(self, container: str) -> Place:
        """Return where the container's latest checkpoint is kept.

        The job that the container was made for decides that, so it stays the same when jobs leave a
        shared container.
        """
        first_job = self._history.ask(pins.first_job, container)
        if spec := self._history.work_of_job(first_job).spec.checkpoint:
            return spec.place(container)
        raise DataError("The job has no checkpoint.")

    def _sources(self, container: str, work: Work) -> list[Place]:
        """Return the container's own place, and then those of the jobs that it resumes."""
        return [self.place(container), *(parse_url(url) for _, url in work.resume_from)]

    def file_at(self, container: str, work: Work, url: str) -> Place:
        """Return the place at a URL. Raises `DataError` unless an attempt may resume from it."""
        for latest in self._sources(container, work):
            for place in (latest, previous_of(latest), gang_index.part_at(latest, url)):
                if place and url in ("", str(place)):
                    return place
        raise DataError(f"The job has no checkpoint at {url}.")

    async def restore_candidates(
        self, threads: Threads, storage: Storage, container: str, work: Work
    ) -> list[SavedCheckpoint]:
        """Return the checkpoint to resume from and the one to fall back on, where they exist.

        Raises `NotReady` while a job that this one resumes is still stopping, and so may still
        save.
        """
        resumed = [id for id, _ in work.resume_from]
        if resumed and await threads(self._history.ask, replays.is_still_stopping, resumed):
            raise NotReady
        async with self._staging.lock(container):
            return await threads(self._restore_candidates, storage, container, work)

    def _restore_candidates(
        self, storage: Storage, container: str, work: Work
    ) -> list[SavedCheckpoint]:
        failed = self._history.ask(origins.failed_checkpoints, container)
        saves: dict[str, SavedCheckpoint] = {}
        sources, is_gang = self._sources(container, work), work.spec.nodes > 1
        for save in (each for place in sources for each in saves_at(storage, place, is_gang)):
            saves.setdefault(save.identity, save)
            if len(saves.keys() - failed) == 2:
                break
        untried = [save for identity, save in saves.items() if identity not in failed]
        if not untried:
            return list(saves.values())[:1]
        # One fallback is enough to tell a broken checkpoint from a broken job.
        newest_has_failed = next(iter(saves)) in failed
        return untried[:1] if newest_has_failed else untried

    async def stage(
        self, threads: Threads, storage: Storage, attempt: Attempt, upload: Upload
    ) -> Upload:
        """Stage the upload of a new checkpoint, and discard the attempt's unfinished ones.

        The current checkpoint is copied aside in the background while the new one uploads.
        """
        staging = self._staging
        async with staging.lock(attempt.container):
            unfinished = await threads(staging.uploads.checkpoints_of, attempt.id)
            await staging.discard(threads, unfinished)
        (staged,) = await staging.stage(threads, storage, [upload])
        task = asyncio.create_task(self._keep_previous(threads, storage, attempt.container, staged))
        self._copies.add(task)
        task.add_done_callback(self._copies.discard)
        return staged

    async def _keep_previous(
        self, threads: Threads, storage: Storage, container: str, new: Upload
    ) -> None:
        """Copy the latest checkpoint to the previous one's place, unless it failed to resume."""
        staging = self._staging
        latest = parse_url(new.url)
        previous = previous_of(latest)
        try:
            async with staging.lock(container):
                failed = await threads(self._history.ask, origins.failed_checkpoints, container)
                entry = await threads(storage.backend(latest, "read").find, latest, bool(failed))
                if not entry or entry.identity in failed:
                    return
                if latest.scheme == "file" and await threads(storage.files.link, latest, previous):
                    return
                entry = await threads(storage.backend(latest, "read").find, latest, True) or entry
                wanted = plan_upload(
                    new.owner, new.job, None, "previous", previous, entry.size, entry.sha256 or ""
                )
                (copy,) = await staging.stage(threads, storage, [wanted], is_copy=True)
                await threads(
                    storage.copy_into, previous, copy.handle, latest, replace(entry, name="")
                )
                await threads(staging.publish, storage, copy)
                await threads(staging.uploads.remove, [copy.id])
        except (DataError, StoreError) as error:
            log.warning("the checkpoint before the latest is not kept", error=str(error))
