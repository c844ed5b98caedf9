"""The routes that list and send a job's outputs and its checkpoint."""

import posixpath
from collections.abc import Iterator
from typing import Annotated

from aiohttp import web
from pydantic import Field
from typing_extensions import TypedDict
from yarl import URL

from dispatcher.data import audit
from dispatcher.data.checkpoints import saves_at
from dispatcher.data.contract import Entry, Missing
from dispatcher.data.services import DataServices
from dispatcher.data.storage import Storage
from dispatcher.model import fields
from dispatcher.model.data import bare
from dispatcher.model.fields import Section
from dispatcher.model.urls import Place, parse_url
from dispatcher.store import pins
from dispatcher.store.history import JobRecord
from dispatcher.web.attachments import attachment_headers
from dispatcher.web.encoding import JsonResponse, large_response
from dispatcher.web.fairness import in_thread
from dispatcher.web.problems import Problem
from dispatcher.web.requests import LEADERSHIP, Caller, caller, loop_of, read_job, read_query
from dispatcher.web.routes import SUBMITTERS, Routes
from dispatcher.web.signed_links import SignedLink, link_reply

_CHECKPOINT = "checkpoint-"
"""The start of a checkpoint's id. It ends with its SHA-256, since a newer one may replace it."""

routes = Routes()


class JobFile(TypedDict):
    """One file of a job, or an empty directory if its path ends with a slash."""

    id: str
    path: str
    size: int
    sha256: str
    mode: int | None
    mtime: float | None
    kept: Annotated[bool, Field(description="Whether the dispatcher keeps it, for want of a URL.")]


class JobFiles(TypedDict):
    """The files that can be downloaded from a job."""

    items: list[JobFile]


class FilesQuery(Section):
    """The query of a job's list of files."""

    checkpoint: bool = False
    """Whether to list its latest checkpoint, as one tar file, in place of its outputs."""


class DownloadQuery(Section):
    """The query of a download."""

    offset: Annotated[fields.Whole, Field(ge=0)] = 0
    """The first byte to send."""
    signature: str | None = None
    """What a signed link has in place of a token."""


class _Files:
    """One job's files, as one caller may read them. Its methods block."""

    def __init__(self, data_services: DataServices, reader: Caller, job: JobRecord) -> None:
        self._data_services = data_services
        self._job = job
        self._work = data_services.history.work_of_job(job.id)
        self._declared = {bare(output.path): output for output in self._work.spec.outputs}
        self.storage: Storage = data_services.storage_of(reader.name)
        if reader.name == job.user:  # An output may have been diverted to beside its URL.
            self.storage = data_services.storage_for_reuse(self._work)

    def outputs(self) -> list[JobFile]:
        """List what the job has published."""
        return [
            {
                "id": str(position),
                "path": self._declared[f.output].path_of(f.name) + ("/" if f.is_directory else ""),
                "size": f.size,
                "sha256": f.sha256,
                "mode": f.mode,
                "mtime": f.mtime,
                "kept": f.is_kept,
            }
            for position, f in self._data_services.history.ask(pins.numbered_outputs, self._job.id)
        ]

    def _checkpoint(self) -> dict[str, tuple[Place, Entry]]:
        """Return the files of the latest checkpoint, by id."""
        spec = self._work.spec
        if not (spec.checkpoint and self._job.container):
            return {}
        place = self._data_services.checkpoints.place(self._job.container)
        save = next(saves_at(self.storage, place, spec.nodes > 1), None)
        return {
            f"{_CHECKPOINT}{entry.name}{entry.sha256}": (place, entry)
            for place, entry in (save.files if save else ())
            if entry.sha256
        }

    def checkpoints(self) -> list[JobFile]:
        """List the job's latest checkpoint, if it has saved one."""
        return [
            {
                "id": id,
                "path": f"checkpoint.{entry.name or 'tar'}",
                "size": entry.size,
                "sha256": entry.sha256 or "",
                "mode": None,
                "mtime": None,
                "kept": place.scheme == "kept",
            }
            for id, (place, entry) in self._checkpoint().items()
        ]

    def find(self, id: str) -> tuple[Place, Entry]:
        """Return where a listed file is, or raise unless it is still as the job wrote it."""
        if id.startswith(_CHECKPOINT):
            found = self._checkpoint().get(id)
            if not found:
                raise Missing("That checkpoint has been replaced or removed; download it anew.")
            return found
        position = int(id) if id.isdecimal() and len(id) < 9 else -1
        listed = self._data_services.history.ask(pins.numbered_outputs, self._job.id, position)
        if not listed or (file := listed[0][1]).is_directory:
            raise Problem(404, "not_found", f"job {self._job.id} has no such file")
        place = parse_url(file.url)
        if entry := self.storage.find_matching(place, file.sha256):
            return place, entry
        if file.is_kept:
            raise Missing("It is no longer kept: it was removed, or is past its retention.")
        raise Missing(f"{place} has changed or gone since the job wrote it.")


async def _files_of(request: web.Request) -> _Files:
    job = await read_job(request)
    data_services = loop_of(request.app[LEADERSHIP]).data_services
    return await in_thread(_Files, data_services, caller(request), job)


@routes.get("/api/v1/jobs/{id}/files", SUBMITTERS)
async def list_job_files(request: web.Request) -> JsonResponse[JobFiles]:
    """List the job's published files, or its checkpoint."""
    query = read_query(request, FilesQuery)
    files = await _files_of(request)
    items = await in_thread(files.checkpoints if query.checkpoint else files.outputs)
    return await large_response({"items": items})


@routes.get("/api/v1/jobs/{id}/files/{file}", SUBMITTERS)
async def download_job_file(request: web.Request) -> web.StreamResponse:
    """Stream one of the job's files. A browser saves it, and never shows it as a page of ours."""
    offset = read_query(request, DownloadQuery).offset
    files = await _files_of(request)
    place, entry = await in_thread(files.find, request.match_info["file"])
    length = max(0, entry.size - offset)
    backend = files.storage.backend(place, "read")
    pieces: Iterator[bytes] = await in_thread(backend.read, place, entry.version, offset, length)
    data = await in_thread(next, pieces, b"")  # A failure to begin still gets a proper reply.
    audit.downloaded(caller(request).name, request.match_info["id"], str(place))
    response = web.StreamResponse(headers=attachment_headers(posixpath.basename(place.path)))
    response.content_length = length
    await response.prepare(request)
    while data:
        await response.write(data)
        data = await in_thread(next, pieces, b"")
    await response.write_eof()
    return response


@routes.get("/api/v1/jobs/{id}/files/{file}/link", SUBMITTERS)
async def link_to_job_file(request: web.Request) -> JsonResponse[SignedLink]:
    """Reply with a signed link to one of the job's files, if the file is still there."""
    files = await _files_of(request)
    await in_thread(files.find, request.match_info["file"])
    return link_reply(request, URL.build(path=request.path.removesuffix("/link")))
