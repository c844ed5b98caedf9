"""Puts outputs at their destinations: the winning attempt's uploads, or copies of an identical
job's outputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from sqlalchemy import Select

from dispatcher.agent.rpc import MAX_FILES_PER_CALL
from dispatcher.core.effects import Deliver, Publish
from dispatcher.core.events import Delivered, Published
from dispatcher.data import audit
from dispatcher.data.blocking import Threads, map_concurrently
from dispatcher.data.contract import DataError, Entry, Transient
from dispatcher.data.services import DataServices
from dispatcher.data.staging import plan_upload
from dispatcher.data.storage import Storage
from dispatcher.model.data import OutputFile, bare
from dispatcher.model.urls import parse_url
from dispatcher.store import pins
from dispatcher.store.uploads import Upload
from dispatcher.store.work import Work

_MAX_CACHE_ENTRIES = 10_000
_MAX_CONFLICTS_SHOWN = 3

OutputSet = Sequence[tuple[OutputFile, Entry]]
"""One job's published files, each with its current entry in the store."""


async def publish(
    data_services: DataServices, threads: Threads, call: Publish, may_retry: bool
) -> Published:
    """Publish all that can be of the uploads of an attempt or its gang, and return the event.

    If `may_retry` is set, a transient failure is raised instead of being reported in the event.
    """
    uploads: list[Upload] = []
    for owner, count in (call.attempt, call.files), *call.peers:
        staged = await threads(data_services.staging.uploads.outputs_of, owner) if count else []
        if len(staged) != count:
            raise DataError("The record of its uploads was lost, as when a backup is restored.")
        uploads += staged
    errors: list[str] = []
    work = await threads(data_services.history.work_of_job, uploads[0].job)
    if call.only_always:  # A rank that succeeded has uploaded all its outputs.
        always = {bare(each.path) for each in work.spec.outputs if each.when == "always"}
        uploads = [u for u in uploads if u.owner == call.attempt or u.output in always]
    storage = await threads(data_services.storage_for_attempt, work)

    async def publish_one(upload: Upload) -> OutputFile | None:
        try:
            return await threads(data_services.staging.publish, storage, upload)
        except DataError as error:
            if isinstance(error, Transient) and may_retry:
                raise
            errors.append(str(error))
            return None

    files = [file for file in await map_concurrently(publish_one, uploads) if file]
    audit.used_outputs(work, "write", files)
    if errors:
        message = errors[0]
        if len(errors) > 1:
            message += f" {len(errors) - 1:,} more of the job's files also failed."
        return Published(call.container, work.job, files, message)
    conflict = _conflict(uploads)
    return Published(call.container, work.job, files, conflict, bool(conflict))


def _conflict(uploads: Sequence[Upload]) -> str | None:
    """Return why uploads were diverted, or None if none was."""
    reasons = sorted({upload.diverted for upload in uploads if upload.diverted})
    return " ".join(reasons[:_MAX_CONFLICTS_SHOWN]) or None


async def intact_copy(
    data_services: DataServices,
    threads: Threads,
    storage: Storage,
    key: str,
    candidates: Select[str, str],
) -> tuple[str, OutputSet] | None:
    """Find a job among `candidates` whose outputs are all unchanged and readable.

    Return its container and its outputs, or None if there is no such job.
    """

    async def check(file: OutputFile) -> tuple[OutputFile, Entry]:
        if entry := await threads(storage.find_matching, parse_url(file.url), file.sha256):
            return file, entry
        raise DataError(f"{file.url} has changed.")

    damaged = set()
    # Start where the last search succeeded, and only then from the beginning. Otherwise each job
    # of a sweep would check every run whose outputs have been deleted.
    for start in dict.fromkeys([data_services.last_intact.get(key, ""), ""]):
        after = start
        while candidate := await threads(
            data_services.history.ask, pins.next_of, candidates, after
        ):
            job, container = candidate
            files = tuple(await threads(data_services.history.ask, pins.outputs_of, job))
            try:
                if hash(files) not in damaged:  # Runs of one pipeline all name the same files.
                    copy = await map_concurrently(check, files)
                    if len(data_services.last_intact) > _MAX_CACHE_ENTRIES:
                        data_services.last_intact.clear()
                    data_services.last_intact[key] = after
                    return container, copy
            except Transient:
                raise
            except DataError:
                damaged.add(hash(files))
            after = job
    return None


async def deliver(
    data_services: DataServices, threads: Threads, call: Deliver, wanted: Callable[[], bool]
) -> Delivered:
    """Copy a reused container's outputs to the job's own destinations.

    Nothing is published once `wanted` returns False. The event's `files` is None if there is no
    intact copy to read from, or if the job stopped waiting during the copy.
    """
    work = await threads(data_services.history.work_of_job, call.job)
    if not (work.spec.outputs and wanted()):
        return Delivered(call.job)
    assert work.pin and work.pin.key
    storage = data_services.storage_for_reuse(work)
    candidates = pins.holders(work.pin.key, call.container)
    find_copy = partial(intact_copy, data_services, threads, storage, work.pin.key, candidates)
    if (found := await find_copy()) is None:
        return Delivered(call.job, None)
    _, sources = found
    outputs = {bare(output.path): output for output in work.spec.outputs}

    def redirect(file: OutputFile) -> OutputFile:
        output = outputs[file.output]
        place = data_services.staging.destination(storage, output, file.name, file.is_directory)
        return replace(file, url=str(place))

    files = await threads(lambda: [redirect(file) for file, _ in sources])
    try:
        staged, existing = await _stage_copies(
            data_services, threads, storage, work, files, sources
        )
    except DataError:
        if await find_copy() != found:
            raise Transient("The outputs that it was copying changed meanwhile.") from None
        raise
    if not wanted():
        return Delivered(call.job, None)
    copied = await map_concurrently(
        lambda upload: threads(data_services.staging.publish, storage, upload), staged
    )
    audit.used_outputs(work, "read", [file for file, _ in sources])
    audit.used_outputs(work, "write", copied)
    conflict = _conflict(staged)
    return Delivered(call.job, existing + copied, conflict, bool(conflict))


async def _stage_copies(
    data_services: DataServices,
    threads: Threads,
    storage: Storage,
    work: Work,
    files: Sequence[OutputFile],
    sources: OutputSet,
) -> tuple[list[Upload], list[OutputFile]]:
    """Stage a copy of each file that is not at its destination yet.

    Return those uploads, and the files that were already in place.
    """
    staging = data_services.staging
    job = work.job
    existing = await map_concurrently(
        lambda f: threads(storage.find_matching, parse_url(f.url), f.sha256), files
    )
    wanted = [
        (_planned_copy(job, f), source)
        for f, source, present in zip(files, sources, existing, strict=True)
        if not present
    ]
    await staging.discard(threads, await threads(staging.uploads.outputs_of, job))
    staged: list[Upload] = []
    for start in range(0, len(wanted), MAX_FILES_PER_CALL):
        batch = [upload for upload, _ in wanted[start : start + MAX_FILES_PER_CALL]]
        staged += await staging.stage(threads, storage, batch, work.spec, is_copy=True)

    def fill(index: int) -> None:
        upload = staged[index]
        _, (file, entry) = wanted[index]
        if not upload.is_directory:
            storage.copy_into(parse_url(upload.url), upload.handle, parse_url(file.url), entry)

    await map_concurrently(lambda index: threads(fill, index), range(len(staged)))
    in_place = [
        replace(file, tag=entry.tag if file.url.startswith("s3:") else None)
        for file, entry in zip(files, existing, strict=True)
        if entry
    ]
    return staged, in_place


def _planned_copy(job: str, file: OutputFile) -> Upload:
    upload = plan_upload(
        job, job, file.output, file.name, parse_url(file.url), file.size, file.sha256
    )
    return replace(upload, mode=file.mode, mtime=file.mtime)
