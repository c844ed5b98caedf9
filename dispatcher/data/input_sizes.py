"""Measures a job's inputs before it is placed: how large they are, and in which regions."""

from collections.abc import Iterator
from functools import partial

import structlog

from dispatcher.data import rpc_snapshots
from dispatcher.data.blocking import Threads, map_concurrently
from dispatcher.data.contract import DataError, Transient
from dispatcher.data.pinning import RETRY_TIMEOUT
from dispatcher.data.services import DataServices
from dispatcher.data.shared_lookups import SharedLookups
from dispatcher.model.data import Input
from dispatcher.model.traffic import Transfer, TransferKind, summed
from dispatcher.model.urls import Place, parse_url
from dispatcher.store.work import Work

log = structlog.get_logger()

_Sizes = list[tuple[str, int]]
"""Some bytes in each of some regions."""


class InputSizes:
    """Measures inputs. One that cannot be measured counts as nothing, and fails when it is read."""

    def __init__(self, data_services: DataServices) -> None:
        self._data_services = data_services
        self._threads = Threads(32)
        self._lookups = SharedLookups(RETRY_TIMEOUT)

    async def of(
        self, job: str, shared: tuple[str, ...], also_free: bool, since: float
    ) -> tuple[Transfer, ...]:
        """Return what the job reads from a cloud, or with `also_free` from anywhere but the web.

        `shared` holds its cache keys, which are of what its whole array has. `since` is when it
        became ready, on the monotonic clock.
        """
        work = await self._threads(self._data_services.history.work_of_job, job)
        is_array = work.is_array

        async def measure(entry: Input) -> list[Transfer]:
            positions = tuple(at for at, each in enumerate(shared) if each == entry.cache_key)
            kind: TransferKind = "shared_input" if is_array and positions else "input"
            key = work.user, entry.url, entry.upload, entry.job, entry.output, work.gate, also_free
            try:
                sizes = await self._lookups.run(
                    key, since, partial(self._sizes, work, entry, also_free)
                )
            except (DataError, ValueError) as error:
                if isinstance(error, Transient):  # Any other is told when the job reads the input.
                    log.warning("inputs were not measured", job=job, error=str(error))
                return []
            return [Transfer(kind, region, size, positions) for region, size in sizes]

        stored = [entry for entry in work.spec.all_inputs if entry.content is None]
        return summed(each for found in await map_concurrently(measure, stored) for each in found)

    async def _sizes(self, work: Work, entry: Input, also_free: bool) -> _Sizes:
        if not entry.url:
            return await self._threads(lambda: list(self._kept_sizes(work, entry)))
        place = parse_url(entry.url)
        storage = self._data_services.storage_of(work.user)
        if place.scheme == "https":
            return []
        storage.backend(place, "read")  # This raises unless the user may read it.
        region = await self._threads(self._data_services.regions.of, place)
        if not (region or also_free):
            return []  # Reading it is free anywhere, and listing it may take long.
        entries = await storage.listing(self._threads, place, hashed=False)
        return [(region, sum(each.size for each in entries))]

    def _kept_sizes(self, work: Work, entry: Input) -> Iterator[tuple[str, int]]:
        """Yield the sizes of an upload, or of another job's output. This blocks."""
        services = self._data_services
        if entry.upload:
            files, _ = rpc_snapshots.entries_for(services, work, entry)
            yield services.regions.of(Place("kept", work.user, "")), sum(f.size for f in files)
        else:
            for _, file, _ in services.job_outputs.files(work, entry):
                yield services.regions.of(parse_url(file.url)), file.size
