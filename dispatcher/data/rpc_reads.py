"""Serves the RPC requests with which an attempt lists and reads its inputs and its checkpoint."""

import base64
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dispatcher.agent.rpc import (
    MAX_INLINE_BYTES,
    ListedFile,
    Listing,
    Route,
)
from dispatcher.data import audit, rpc_snapshots
from dispatcher.data.blocking import Threads
from dispatcher.data.checkpoints import SavedCheckpoint
from dispatcher.data.contract import AFTER_PINNING, DataError, Entry
from dispatcher.data.rpc_requests import RpcRequest
from dispatcher.data.services import DataServices
from dispatcher.data.storage import Storage, identity_of
from dispatcher.data.traffic_meter import TrafficMeter
from dispatcher.model.data import Input, bare
from dispatcher.model.records import Attempt
from dispatcher.model.urls import Place, parse_url
from dispatcher.store.work import Work


class ReadHandlers:
    """The `input` and `read` handlers for one worker.

    `route` says how that worker reaches a place's bytes.
    """

    def __init__(
        self,
        data_services: DataServices,
        threads: Threads,
        route: Callable[[Place], Route],
        meter: TrafficMeter,
    ) -> None:
        self._data_services = data_services
        self._threads = threads
        self._route = route
        self._meter = meter
        self._inputs: dict[str, dict[str, Input]] = {}
        """The inputs by attempt and path, since a job may have thousands and sends a request for
        each."""
        self._taken: dict[str, dict[str, set[str]]] = {}
        """By attempt and path, the URLs of the files that an input takes from other jobs."""

    def register(self, attempt: str, work: Work) -> None:
        """Index an attempt's inputs, before its first request is served."""
        self._inputs[attempt] = {bare(entry.path): entry for entry in work.spec.all_inputs}
        self._taken[attempt] = {}

    def forget(self, attempt: str) -> None:
        """Drop the index of an attempt's inputs."""
        self._inputs.pop(attempt, None)
        self._taken.pop(attempt, None)

    def _input(self, attempt: Attempt, path: str) -> Input:
        input = self._inputs.get(attempt.id, {}).get(path)
        if input and input.content is None:
            return input
        raise DataError(f"The job has no input at {path}.")

    async def upload(self, attempt: Attempt, work: Work, request: RpcRequest) -> Any:
        """Serve a `snapshot` or a `pack` request."""
        input = self._input(attempt, request.path or "")
        if request.about == "snapshot":
            return await self._threads(rpc_snapshots.listing, self._data_services, work, input)
        answer = await self._threads(rpc_snapshots.read, self._data_services, work, input, request)
        await self._meter.count(
            attempt.id, "input", [(Place("kept", work.user, ""), request.length)]
        )
        return answer

    async def checkpoint_listing(
        self, storage: Storage, attempt: Attempt, work: Work
    ) -> Listing | None:
        """List the checkpoint that the attempt should restore, or return None if there is none.

        A job that resumes another gets an empty listing with a note instead of None.
        """
        saves = await self._data_services.checkpoints.restore_candidates(
            self._threads, storage, attempt.container, work
        )
        if not saves:
            note = "The job that it resumes saved no checkpoint, so it starts from the beginning."
            return {**self._no_files(storage, ""), "note": note} if work.resume_from else None
        listing = await self._threads(self._checkpoint_listing, storage, saves[0])
        self._meter.listed(attempt.id, None, listing)
        audit.used(work, "read", str(saves[0].place))
        return {**listing, "has_fallback": len(saves) > 1}

    def _checkpoint_listing(self, storage: Storage, save: SavedCheckpoint) -> Listing:
        # Put the URL in the version, so that each read finds this file even after a newer save.
        entries = [replace(entry, version=f"{at}\n{entry.version}") for at, entry in save.files]
        routes = {self._route(place) for place, _ in save.files}
        route = routes.pop() if len(routes) == 1 else "link"
        listing = self._listed(storage, str(save.place), entries, route)
        if route == "shared":
            for file, (place, _) in zip(listing["files"], save.files, strict=True):
                file["place"] = str(storage.files.real_path(place))
        return listing

    async def input_listing(
        self, storage: Storage, attempt: Attempt, work: Work, path: str
    ) -> Listing:
        """List the files of the input at `path`.

        Raises `DataError` if they differ from those that were pinned for reuse.
        """
        listing = await self._input_listing(storage, attempt, work, path)
        self._meter.listed(attempt.id, path, listing)
        return listing

    async def _input_listing(
        self, storage: Storage, attempt: Attempt, work: Work, path: str
    ) -> Listing:
        input = self._input(attempt, path)
        versions = work.pin.versions if work.pin else None
        pinned = versions.inputs.get(path) if versions else None
        if input.job:
            return await self._job_listing(storage, work, input, pinned)
        place = parse_url(input.url or "")
        handle = versions.handles.get(path) if versions else None
        storage.backend(place, "read")  # Raises if the user may not read the URL.
        if place.scheme == "https":
            audit.used(work, "read", str(place))
            return {**self._no_files(storage, str(place)), "identity": pinned, "etag": handle}
        if handle:
            entries = [Entry(*json.loads(handle))]  # `Pinning` stored the fields in order.
            note = None
        else:
            inputs = self._data_services.inputs
            entries, note = await inputs.listing(self._threads, storage, work, input, bool(pinned))
        if pinned not in (None, identity_of(entries)):
            raise DataError(f"{place} changed {AFTER_PINNING}")
        audit.used(work, "read", str(place), len(entries))
        return {**await self._threads(self._listing, storage, place, entries), "note": note}

    async def _job_listing(
        self, storage: Storage, work: Work, input: Input, pinned: str | None
    ) -> Listing:
        """List an input that is another job's output. Its files may lie in several stores."""
        entries = await self._data_services.job_outputs.entries(self._threads, storage, work, input)
        if pinned not in (None, identity_of(entries)):
            raise DataError(f"The output of {input.job} changed {AFTER_PINNING}")
        places = [parse_url(e.version.rpartition("\n")[0]) for e in entries if not e.is_directory]
        is_direct = await self._threads(lambda: all(map(storage.presigner, places)))
        audit.used(work, "read", input.source or "", len(entries))
        return self._listed(
            storage, input.source or "", entries, "presigned" if is_direct else "link"
        )

    def _no_files(self, storage: Storage, url: str) -> Listing:
        """Return a listing with no files, which is the base of every other listing."""
        return {
            "route": "https",
            "identity": None,
            "files": [],
            "directories": [],
            "note": None,
            "has_fallback": False,
            "url": url,
            "etag": None,
            "hosts": self._data_services.settings.storage.host_patterns,
            "private_hosts": storage.permissions.private_hosts,
        }

    def _listing(self, storage: Storage, place: Place, entries: list[Entry]) -> Listing:
        route = self._route(place)
        listing = self._listed(storage, str(place), entries, route)
        if route == "shared":
            for file in listing["files"]:
                file["place"] = str(storage.files.real_path(place.below(file["name"])))
        return listing

    def _listed(self, storage: Storage, url: str, entries: list[Entry], route: Route) -> Listing:
        listed: list[ListedFile] = [
            {
                "name": entry.name,
                "size": entry.size,
                "version": entry.version,
                "sha256": entry.sha256,
                "mode": entry.mode,
                "mtime": entry.mtime,
                "place": None,
            }
            for entry in entries
            if not entry.is_directory
        ]
        return {
            **self._no_files(storage, url),
            "route": route,
            "identity": identity_of(entries),
            "files": listed,
            "directories": [entry.name for entry in entries if entry.is_directory],
        }

    def _source(self, attempt: Attempt, work: Work, request: RpcRequest) -> tuple[Place, str]:
        """Return the file that a `read` request names, and its version."""
        input = None if request.path is None else self._input(attempt, request.path)
        if input and not input.job:
            return parse_url(input.url or "").below(request.name), request.version
        url, _, version = request.version.rpartition("\n")
        if input:
            taken = self._taken.get(attempt.id, {})
            if input.path not in taken:
                files = self._data_services.job_outputs.files(work, input)
                taken[input.path] = {each.file.url for each in files}
            if url not in taken[input.path]:
                raise DataError(f"The input {input.path} has no file at {url}.")
            return parse_url(url), version
        return self._data_services.checkpoints.file_at(attempt.container, work, url), version

    async def read(
        self, storage: Storage, attempt: Attempt, work: Work, request: RpcRequest
    ) -> Any:
        """Return a presigned request for an S3 object, or a range of a local file's bytes."""
        place, version = await self._threads(self._source, attempt, work, request)
        answer = await self._threads(self._read, storage, place, version, request)
        await self._meter.read(attempt.id, request.path, request.name, place)
        return answer

    def _read(self, storage: Storage, place: Place, version: str, request: RpcRequest) -> Any:
        backend = storage.backend(place, "read")
        if presigner := storage.presigner(place):
            return presigner.presign_read(place, version)
        if place.scheme == "https" or request.length > MAX_INLINE_BYTES:
            raise DataError(
                f"{place} cannot be read through the dispatcher, which serves only local files, "
                f"at most {MAX_INLINE_BYTES:,} bytes at a time."
            )
        data = b"".join(backend.read(place, version, request.offset, request.length))
        return {"data": base64.b64encode(data).decode()}
