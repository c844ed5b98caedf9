"""Puts outputs at their destinations: a winner's uploads, or copies of an identical job's."""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import Select

from dispatcher.agent.questions import FILES_AT_ONCE
from dispatcher.core.effects import Deliver, Publish
from dispatcher.core.events import Delivered, Published
from dispatcher.data.blocking import Threads, each
from dispatcher.data.contract import DataError, Entry, Transient
from dispatcher.data.depot import Depot
from dispatcher.data.staging import planned
from dispatcher.model.data import OutputFile, bare
from dispatcher.model.places import parse_url
from dispatcher.store import pins
from dispatcher.store.uploads import Upload

Copy = Sequence[tuple[OutputFile, Entry]]


async def publish(depot: Depot, threads: Threads, order: Publish) -> Published:
    uploads = await threads(depot.staging.uploads.outputs_of, order.attempt)
    if len(uploads) != order.files:
        raise DataError("The record of its uploads was lost, as when a backup is restored.")
    await each(lambda upload: threads(depot.staging.publish, upload), uploads)
    files = [OutputFile(u.output or "", u.name, u.url, u.size, u.sha256) for u in uploads]
    return Published(order.container, uploads[0].job, files)


async def intact_copy(
    depot: Depot, threads: Threads, holders: Select[str, str]
) -> tuple[str, Copy] | None:
    """The first of these jobs whose outputs are unchanged and may be read, by its container."""

    async def check(file: OutputFile) -> tuple[OutputFile, Entry]:
        if entry := await threads(depot.storage.holds, parse_url(file.url), file.sha256):
            return file, entry
        raise DataError(f"{file.url} has changed.")

    after, spoilt = "", set()
    while holder := await threads(depot.history.ask, pins.next_of, holders, after):
        after, container = holder
        files = tuple(await threads(depot.history.ask, pins.outputs_of, after))
        try:
            if hash(files) not in spoilt:  # Runs of one pipeline all name the same files.
                return container, await each(check, files)
        except Transient:
            raise
        except DataError:
            spoilt.add(hash(files))
    return None


async def deliver(depot: Depot, threads: Threads, order: Deliver) -> Delivered:
    work = await threads(depot.history.work_of_job, order.job)
    if not work.spec.outputs:
        return Delivered(order.job)
    assert work.pin and work.pin.key
    holders = pins.holders(work.pin.key, order.container)
    if (found := await intact_copy(depot, threads, holders)) is None:
        return Delivered(order.job, None)
    outputs = {bare(output.path): output for output in work.spec.outputs}
    files = [replace(f, url=str(outputs[f.output].destination(f.name))) for f, _ in found[1]]
    try:
        await _copy(depot, threads, order.job, files, found[1])
    except DataError:
        if await intact_copy(depot, threads, holders) != found:
            raise Transient("The outputs that it was copying changed meanwhile.") from None
        raise
    return Delivered(order.job, files)


async def _copy(
    depot: Depot, threads: Threads, job: str, files: Sequence[OutputFile], sources: Copy
) -> None:
    """One that is there already is left alone. None is published until all are staged."""
    storage, staging = depot.storage, depot.staging
    there = await each(lambda f: threads(storage.holds, parse_url(f.url), f.sha256), files)
    wanted = [
        (planned(job, job, f.output, f.name, parse_url(f.url), f.size, f.sha256), source)
        for f, source, present in zip(files, sources, there, strict=True)
        if not present
    ]
    await staging.discard(threads, await threads(staging.uploads.outputs_of, job))
    staged: list[Upload] = []
    for start in range(0, len(wanted), FILES_AT_ONCE):
        staged += await staging.stage(
            threads, [u for u, _ in wanted[start : start + FILES_AT_ONCE]]
        )

    def fill(index: int) -> None:
        upload, (file, entry) = staged[index], wanted[index][1]
        storage.fill(parse_url(upload.url), upload.handle, parse_url(file.url), entry)

    await each(lambda index: threads(fill, index), range(len(staged)))
    await each(lambda upload: threads(staging.publish, upload), staged)
