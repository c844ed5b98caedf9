"""Serves the RPC requests of one worker's attempts.

An attempt can reach only the data and credentials that its own job names.
"""

import asyncio
import base64
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from dispatcher import clock
from dispatcher.agent.rpc import (
    MAX_FILES,
    ResolvedTag,
    Route,
    StagedUpload,
)
from dispatcher.data import audit
from dispatcher.data.blocking import Threads
from dispatcher.data.contract import AFTER_PINNING, DataError, NotReady
from dispatcher.data.destinations import places_of
from dispatcher.data.digests import sources_of
from dispatcher.data.gang_checkpoints import GangCheckpoint
from dispatcher.data.rpc_reads import ReadHandlers
from dispatcher.data.rpc_requests import ReportedFile, RpcRequest
from dispatcher.data.services import DataServices
from dispatcher.data.staging import plan_upload, upload_id
from dispatcher.data.storage import Storage
from dispatcher.data.traffic_meter import Report, TrafficMeter
from dispatcher.model.data import bare
from dispatcher.model.records import Attempt
from dispatcher.model.urls import ImageName, Place, parse_url
from dispatcher.store.uploads import Upload
from dispatcher.store.work import Work

AttemptLookup = Callable[[str], Attempt | None]


class RpcHandlers:
    """Dispatches one worker's RPC requests, and serves those for images, uploads and secrets."""

    def __init__(
        self,
        data_services: DataServices,
        pool: str,
        wanted: AttemptLookup,
        unended: AttemptLookup,
        report: Report,
    ) -> None:
        """`wanted` and `unended` both return an attempt only if it is this worker's.

        `wanted` also requires that its result is still wanted. `report` hears of traffic.
        """
        self._data_services = data_services
        self._pool = pool
        self._wanted = wanted
        self._unended = unended
        self._threads = Threads(32)
        self._work_cache: dict[str, Work] = {}
        self._storages: dict[str, Storage] = {}
        self._meter = TrafficMeter(data_services, self._threads, report)
        self._reads = ReadHandlers(data_services, self._threads, self._route, self._meter)

    def forget(self, attempt: str) -> None:
        """Drop everything that is cached for an attempt."""
        self._work_cache.pop(attempt, None)
        self._reads.forget(attempt)
        self._meter.forget(attempt)
        self._storages.pop(attempt, None)

    async def _storage(self, attempt: Attempt, work: Work) -> Storage:
        """Return the attempt's cached `Storage`, which is rebuilt after a reload."""
        storage = self._storages.get(attempt.id)
        if not storage or storage.permissions.settings is not self._data_services.settings:
            storage = await self._threads(self._data_services.storage_for_attempt, work)
            if attempt.id in self._work_cache:
                self._storages[attempt.id] = storage
        return storage

    def _storage_to_write(self, storage: Storage, attempt: Attempt, job: str) -> Storage:
        """Return the `Storage` for the job whose destinations are written.

        This blocks. A shared container writes for another job once its first job has left.
        """
        first = self._work_cache.get(attempt.id)
        if first and first.job == job:
            return storage
        return self._data_services.storage_for_attempt(self._data_services.history.work_of_job(job))

    def _attempt(self, id: str, saving: bool = False) -> Attempt:
        """Return the attempt, or raise `DataError` if it is no longer wanted.

        `saving` also accepts a cancelled attempt, which may still save its checkpoint.
        """
        attempt = self._unended(id) if saving else self._wanted(id)
        if attempt:
            return attempt
        raise DataError("The attempt is no longer wanted.")

    async def answer(self, id: str, request: RpcRequest) -> Any:
        """Serve one RPC request of the attempt `id`, and return the reply's JSON value.

        Raises `DataError` if it fails, or `NotReady` if the worker must send it again.
        """
        saving = request.about in ("write", "checkpoint", "part") or request.stages_a_checkpoint
        attempt = self._attempt(id, saving)
        credentials = self._data_services.credentials
        if (work := self._work_cache.get(id)) is None:
            work = await self._threads(self._data_services.history.work_of, attempt.container)
            # Check again before caching, since the attempt may have been forgotten meanwhile.
            self._work_cache[self._attempt(id, saving).id] = work
            self._reads.register(id, work)
        try:
            storage = await self._storage(attempt, work)
            match request.about:
                case "image":
                    return await self._resolve_tag(attempt, work, request.name, request.version)
                case "outputs":
                    await self._data_services.destinations.check(storage, work.spec)
                    return await self._threads(self._shared_directories, storage, work)
                case "input" if request.path is None:
                    return await self._reads.checkpoint_listing(storage, attempt, work)
                case "input" if request.path:
                    return await self._reads.input_listing(storage, attempt, work, request.path)
                case "read":
                    return await self._reads.read(storage, attempt, work, request)
                case "snapshot" | "pack":
                    return await self._reads.upload(attempt, work, request)
                case "stage" if request.stages_a_checkpoint and attempt.shape.nodes > 1:
                    return await self._stage_part(storage, attempt, work, request.files[0])
                case "part" if attempt.shape.nodes > 1:
                    checkpoint = await self._gang_checkpoint(storage, attempt, work)
                    return await self._data_services.rounds.answer(checkpoint, request)
                case "stage" if request.stages_a_checkpoint:
                    return await self._stage_checkpoint(storage, attempt, work, request.files[0])
                case "stage" if request.files and attempt.shape.nodes > 1:
                    # One rank at a time, so that each sees the job and the URLs of the others.
                    async with self._data_services.staging.lock(f"{attempt.container} outputs"):
                        return await self._stage(storage, attempt, request.files)
                case "stage" if request.files:
                    return await self._stage(storage, attempt, request.files)
                case "discard":
                    return await self._discard(attempt, request.files)
                case "write":
                    return await self._threads(self._write, storage, attempt, request)
                case "checkpoint" if attempt.shape.nodes == 1:
                    return await self._replace_checkpoint(storage, attempt, work, request.upload)
                case "secrets":
                    return await self._threads(self._secrets, work)
                case "role" if work.spec.aws_role:
                    return await self._threads(credentials.assume, work.spec.aws_role, id)
                case "login":
                    return await self._threads(self._login, attempt, work, request.registry)
        except ValueError as error:
            raise DataError(f"{error}.") from None
        raise DataError(f"The worker's {request.about} request does not apply to this job.")

    def _route(self, place: Place, handle: str | None = None) -> Route:
        """Return how this worker reaches the bytes at a place, or of an upload staged there."""
        if place.scheme == "kept":
            return "presigned" if self._data_services.kept.is_presigned(place, handle) else "link"
        if place.scheme != "file":
            return "presigned"
        pool = self._data_services.rules.pools.get(self._pool)
        return "shared" if pool and pool.shared_filesystem else "link"

    def _images(self, attempt: Attempt, work: Work) -> list[str]:
        build = self._data_services.rules.pools[self._pool].apps.get(work.spec.app or "")
        return work.spec.variant_spec(attempt.variant, build).images()

    async def _resolve_tag(
        self, attempt: Attempt, work: Work, name: str, found: str
    ) -> ResolvedTag:
        if name not in self._images(attempt, work):
            raise DataError(f"The job no longer runs {name}, since the config has changed.")
        digests = self._data_services.digests
        # Waiting long for a registry would hold one of the worker's RPC slots.
        done, _ = await asyncio.wait([digests.lookup(work.submission, name)], timeout=1)
        if not done:
            raise NotReady
        is_digest = re.fullmatch("sha256:[0-9a-f]{64}", found)
        digest, _ = await digests.resolve(work.submission, name, found if is_digest else "")
        return {
            "sources": sources_of(name, digest, self._data_services.settings),
            "settled": digest is not None,
            "age": max(0, clock.now() - work.submitted_at),
        }

    def _shared_directories(self, storage: Storage, work: Work) -> list[str]:
        files = (place for place in places_of(work.spec) if place.scheme == "file")
        shared = (place for place in files if self._route(place) == "shared")
        return sorted({str(storage.files.directory_for(place)) for place in shared})

    async def _stage_checkpoint(
        self, storage: Storage, attempt: Attempt, work: Work, file: ReportedFile
    ) -> list[StagedUpload]:
        checkpoints = self._data_services.checkpoints
        place = await self._threads(checkpoints.place, attempt.container)
        upload = plan_upload(attempt.id, work.job, None, file.name, place, file.size, file.sha256)
        staged = await checkpoints.stage(self._threads, storage, attempt, upload)
        return [self._staged(storage, staged)]

    async def _gang_checkpoint(
        self, storage: Storage, attempt: Attempt, work: Work
    ) -> GangCheckpoint:
        services, threads = self._data_services, self._threads
        place = await threads(services.checkpoints.place, attempt.container)
        return GangCheckpoint(
            services.staging, services.history, threads, storage, attempt, work.job, place
        )

    async def _stage_part(
        self, storage: Storage, attempt: Attempt, work: Work, file: ReportedFile
    ) -> list[StagedUpload]:
        checkpoint = await self._gang_checkpoint(storage, attempt, work)
        staged = await checkpoint.stage(file.size, file.sha256)
        audit.used(work, "write", staged.url)
        await self._meter.count(attempt.id, "checkpoint", self._sent([staged]))
        return [self._staged(storage, staged)]

    async def _stage(
        self, storage: Storage, attempt: Attempt, files: list[ReportedFile]
    ) -> list[StagedUpload]:
        """Stage a batch of output files.

        All of an attempt's outputs go to one job's destinations, even if that job leaves the
        container meanwhile. So do all of a gang's.
        """
        history = self._data_services.history
        staging = self._data_services.staging
        job, count = await self._threads(staging.uploads.tally, attempt.id)
        if count > MAX_FILES:
            raise DataError(
                f"The job has over {MAX_FILES:,} output files; pack them in an archive."
            )
        if not job and attempt.shape.nodes > 1:
            job = await self._threads(staging.uploads.job_of_gang, attempt.container)
        if job:
            work = await self._threads(history.work_of_job, job)
        else:
            work = await self._threads(history.work_of, attempt.container)
        storage = await self._threads(self._storage_to_write, storage, attempt, work.job)
        outputs = {bare(output.path): output for output in work.spec.outputs}

        def plan(file: ReportedFile) -> Upload:
            if file.output not in outputs or not outputs[file.output].is_from(attempt.rank):
                raise DataError(f"The job has no output at {file.output}.")
            is_directory = stat.S_ISDIR(file.mode or 0)
            name = outputs[file.output].name_from(attempt.rank, file.name, is_directory)
            place = staging.destination(storage, outputs[file.output], name, is_directory)
            upload = plan_upload(
                attempt.id, work.job, file.output, file.name, place, file.size, file.sha256
            )
            return replace(upload, name=name, mode=file.mode, mtime=file.mtime)

        wanted = await self._threads(lambda: list(map(plan, files)))
        staged = await staging.stage(self._threads, storage, wanted, work.spec)
        await self._meter.count(attempt.id, "output", self._sent(staged))
        return [self._staged(storage, upload) for upload in staged]

    def _sent(self, uploads: Sequence[Upload]) -> Iterator[tuple[Place, int]]:
        """Yield the place and size of each upload that does not go through a shared file system."""
        for upload in uploads:
            place = parse_url(upload.url)
            if place.scheme != "file" or self._route(place) != "shared":
                yield place, upload.size

    async def _discard(self, attempt: Attempt, files: list[ReportedFile]) -> None:
        staging = self._data_services.staging
        ids = [upload_id(attempt.id, f.output, f.name, f.size, f.sha256) for f in files]
        async with staging.lock(attempt.id):
            uploads = await self._threads(staging.uploads.with_ids, ids)
            await staging.discard(self._threads, list(uploads.values()))
            await self._threads(staging.uploads.abandon, ids)

    def _staged(self, storage: Storage, upload: Upload) -> StagedUpload:
        place = parse_url(upload.url)
        if upload.is_directory and place.scheme == "kept":  # It has no handle, and sends nothing.
            return {
                "upload": upload.id,
                "url": upload.url,
                "route": "link",
                "part_size": 1,
                "place": None,
            }
        route = self._route(place, upload.handle)
        return {
            "upload": upload.id,
            "url": upload.url,
            "route": route,
            "part_size": storage.backend(place, "write").part_size(upload.handle, upload.size),
            "place": upload.handle if route == "shared" else None,
        }

    def _upload(self, attempt: Attempt, id: str) -> Upload | None:
        upload = self._data_services.staging.uploads.with_ids([id]).get(id)
        return upload if upload and upload.owner == attempt.id else None

    def _write(self, storage: Storage, attempt: Attempt, request: RpcRequest) -> Any:
        """Write one part of a local file, or return a presigned request for a part in S3."""
        if (upload := self._upload(attempt, request.upload)) is None:
            raise DataError("The dispatcher has no record of that upload.")
        self._attempt(attempt.id, saving=upload.output is None)
        storage = self._storage_to_write(storage, attempt, upload.job)
        place = parse_url(upload.url)
        backend = storage.backend(place, "write")
        step = backend.part_size(upload.handle, upload.size)
        data = request.data or b""
        expected = min(step, upload.size - (request.part - 1) * step)
        presigner = storage.presigner(place, upload.handle)
        if presigner and expected >= 0:
            return presigner.presign_write(place, upload.handle, request.part, request.md5)
        if len(data) != expected:
            raise DataError(f"Part {request.part} of {place} has the wrong size.")
        return backend.write(place, upload.handle, upload.size, request.part, data)

    async def _replace_checkpoint(
        self, storage: Storage, attempt: Attempt, work: Work, id: str
    ) -> None:
        """Publish an uploaded checkpoint.

        The container's lock keeps an attempt that was given up from overwriting its successor's.
        """
        staging = self._data_services.staging
        async with staging.lock(attempt.container):
            upload = await self._threads(self._upload, attempt, id)
            if upload and upload.output is None and self._attempt(attempt.id, saving=True):
                await self._threads(staging.publish, storage, upload)
                audit.used(work, "write", upload.url)
                await self._meter.count(attempt.id, "checkpoint", self._sent([upload]))
                await self._threads(staging.uploads.remove, [id])

    def _secrets(self, work: Work) -> dict[str, str]:
        credentials = self._data_services.credentials
        values = {}
        pinned = work.pin.versions.secrets if work.pin else {}
        for name in {entry.name for entry in work.spec.secrets}:
            value = credentials.secret(name)
            if pinned.get(name) not in (None, credentials.fingerprint(value)):
                raise DataError(f"Secret {name} changed {AFTER_PINNING}")
            values[name] = base64.b64encode(value).decode()
        return values

    def _login(self, attempt: Attempt, work: Work, host: str) -> dict[str, str]:
        images = map(ImageName.parse, self._images(attempt, work))
        sources = [
            source for image in images for source in self._data_services.settings.sources(image)
        ]
        if any(source.registry == host for source in sources):
            login = self._data_services.credentials.login(host)
            if login:
                username, password = login
                return {"username": username, "password": password}
        raise DataError(f"The dispatcher has no login for {host} to give this job.")
