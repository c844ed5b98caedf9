"""Serves the RPC requests with which an attempt lists and reads its project and its uploads."""

import base64
import posixpath
import stat
from typing import Any

from dispatcher.agent.rpc import MAX_INLINE_BYTES, SnapshotListing
from dispatcher.data.contract import DataError, Missing
from dispatcher.data.homes import S3Home
from dispatcher.data.rpc_requests import RpcRequest
from dispatcher.data.services import DataServices
from dispatcher.model.data import PROJECT_PATH, Input
from dispatcher.model.reuse_key import digest
from dispatcher.model.snapshots import Reference, SnapshotEntry, identity
from dispatcher.store import kept
from dispatcher.store.work import Work


def entries_for(
    data_services: DataServices, work: Work, input: Input
) -> tuple[list[SnapshotEntry], str | None]:
    """Return the files that a job gets for an upload, and perhaps a line for its log. This blocks.

    A project comes without what it has in the job's checkpoint directory, or the job would resume
    from a run on the submitter's machine.
    """
    entries = data_services.snapshots.entries(work.user, Reference.parse(input.upload or ""))
    if input.path != PROJECT_PATH:
        return entries, None
    if not stat.S_ISDIR(entries[0].mode):
        raise DataError("Its project is a file, and not a folder.")
    if not work.spec.checkpoint:
        return entries, None
    workdir = work.spec.workdir or ""
    folder = posixpath.normpath(work.spec.checkpoint.path).removeprefix(f"{workdir.rstrip('/')}/")
    rest = [entry for entry in entries if not entry.name.startswith(f"{folder}/")]
    if len(rest) == len(entries):
        return entries, None
    return rest, f"The project's files in {folder} are left out, since that is the checkpoint."


def listing(data_services: DataServices, work: Work, input: Input) -> SnapshotListing:
    """List an upload's files, and where their chunks are. This blocks."""
    entries, note = entries_for(data_services, work, input)
    packs: dict[str, list[tuple[str, int, int]]] = {}
    for chunk, place in data_services.snapshots.places(work.user, entries).items():
        packs.setdefault(place.object, []).append((chunk, place.start, place.size))
    stored = data_services.history.ask(kept.objects_by_id, packs).values()
    home_of = data_services.kept.home_of
    return {
        "identity": identity(entries),
        "owner": digest(work.user),
        "entries": [
            (e.name, e.mode, e.mtime, e.size, e.content if stat.S_ISLNK(e.mode) else "", chunks)
            for e in entries
            for chunks in [[chunk for chunk, _, _ in e.chunks()]]
        ],
        "packs": packs,
        "presigned": [each.id for each in stored if isinstance(home_of(each), S3Home)],
        "note": note,
    }


def read(data_services: DataServices, work: Work, input: Input, request: RpcRequest) -> Any:
    """Return a presigned request for one of the upload's packs, or a range of it. This blocks."""
    snapshot = Reference.parse(input.upload or "").snapshot
    pack = data_services.history.ask(kept.held_object, work.user, snapshot, request.name)
    if pack is None:
        raise Missing("Some of the uploaded files are no longer kept; submit the job anew.")
    home = data_services.kept.home_of(pack)
    if isinstance(home, S3Home):
        data_services.snapshots.doubt([pack.id])  # Only the worker will see if it is missing.
        return home.presign_read(pack)
    if request.length > min(MAX_INLINE_BYTES, pack.size - request.offset):
        raise DataError("The worker asked for too much of a pack.")
    try:
        data = b"".join(home.read(pack, request.offset, request.length))
    except Missing:
        data_services.snapshots.doubt([pack.id])
        raise Missing("Some of the uploaded files have been lost; submit the job anew.") from None
    return {"data": base64.b64encode(data).decode()}
