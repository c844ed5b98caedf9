"""The RPC requests that a supervisor sends to the dispatcher, and their answers.

Workers hold no credentials, so each piece of a file is requested when it is needed. The answer is
a presigned URL, or the bytes themselves. Repeating a request is harmless. The columns below are a
request's kind (its `about` key), its other keys, and the answer.

    image       name, and perhaps version:      a `ResolvedTag`
                the digest that a pull found
    outputs                                     if all its outputs can be written: the directories
                                                that the worker itself must be able to write in
    input       path                            a `Listing`
                                                With null for a path: the checkpoint, as one file,
                                                or null if none was saved. A gang's has the file
                                                rank-N.tar for each rank that has a part
    read        path, name, version,            a `PresignedRequest`, or {data} in base64
                offset, length
    snapshot    path                            a `SnapshotListing`, for an input that is an upload
    pack        path, name (the pack's id),     as for `read`
                offset, length
    stage       files, each a `FileToStage`     a `StagedUpload` for each;
                                                at most `MAX_FILES_PER_CALL`
    write       upload, part (from 1), and      with the part's md5, a `PresignedRequest` for a PUT;
                md5 or data, in base64          with its data, null
    discard     files                           null, once those staged files are deleted
    checkpoint  upload                          null, once the upload is the latest checkpoint
    secrets                                     the secrets' values by name, in base64
    role                                        what a `credential_process` of AWS's prints
    login       registry                        {username, password}
    gang                                        `Peers`, once every rank has sent this; or null if
                                                a rank's worker is gone
    part        step, and others by step        see below

A rank saves its part of a gang's checkpoint with `part` requests. It names a part by `upload`, or
by its SHA-256 in `version` if the dispatcher has it already, or by neither if it has no files.

    wrote                                       null, once no save is made without this rank
    joined                                      a `Meeting`, as for the next three
    scanned     name (the round), is_new
    copied      name
    uploaded    name, and the part              the ranks have met once the save is the latest
    quit        name                            null; the round is abandoned
    succeeded                                   whether every rank has sent this
    left        its last part, is_new           whether the ranks' last parts now make a save
"""

from __future__ import annotations

from typing import Literal, TypedDict

from .spec import ImageSource

MAX_FILES_PER_CALL = 100
MAX_FILES = 100_000
"""The most files in one input, and in all the outputs of an attempt together."""

MAX_INLINE_BYTES = 512 * 1024
"""The most file bytes in one message."""

Route = Literal["presigned", "link", "shared"]
"""How a file travels between a worker and its URL.

`presigned` goes straight to the store, `link` goes through the dispatcher, and `shared` uses a file
system that the worker and the dispatcher both mount.
"""


class ResolvedTag(TypedDict):
    """The answer to an `image` request: what an image's tag stands for in this submission."""

    sources: list[ImageSource]
    """The places to pull from. They name a digest, if the submission has one."""
    settled: bool
    """Whether the tag is resolved.

    False if the dispatcher could not ask the registry, and no worker has reported a digest.
    """
    age: float
    """The submission's age in seconds."""


class Peers(TypedDict):
    """The answer to a `gang` request, which is the same for every rank."""

    addresses: list[str]
    """The IP address of each rank, in order."""
    allowed: list[str]
    """All the addresses of the ranks' workers, since a job may choose another interface."""


ROUND_STEPS = "joined", "scanned", "copied", "uploaded"
"""The steps of a save at which all ranks of a gang meet, in order."""
MeetingState = Literal["met", "waiting", "abandoned"]


class Meeting(TypedDict):
    """The answer to a rank that has reached one of `ROUND_STEPS`. While waiting, it asks again."""

    state: MeetingState
    round: str
    news: list[int]
    """The ranks whose scans have found something new."""


class ListedFile(TypedDict):
    """One file of an input."""

    name: str
    """The file's path below the input's path. Empty if the input is this one file."""
    size: int
    version: str
    sha256: str | None
    place: str | None
    """The file's path on the `shared` route, which contains no symlink."""
    mode: int | None
    mtime: float | None


class Listing(TypedDict):
    """The answer to an `input` request: the input's files, and how to fetch them."""

    route: Route | Literal["https"]
    identity: str | None
    """A value that is equal for equal names and bytes. Only the `https` route may have None."""
    files: list[ListedFile]
    """The input's files. Empty on the `https` route, which is one GET of `url`."""
    directories: list[str]
    """The empty directories below the input."""
    note: str | None
    """A sentence for the job's log."""
    has_fallback: bool
    """Whether an earlier checkpoint is left to try, if the job fails on this checkpoint."""
    url: str
    etag: str | None
    """The ETag that was pinned, on the `https` route."""
    hosts: list[str]
    """Patterns for the hosts that a redirect may lead to, on the `https` route."""
    private_hosts: list[str]
    """Patterns for the hosts that may have a private address, on the `https` route."""


class SnapshotListing(TypedDict):
    """The answer to a `snapshot` request: an upload's files, and where their chunks are."""

    identity: str
    """A value that is equal for equal names, modes and bytes."""
    owner: str
    """A value that stands for the job's user. Users never share cached chunks."""
    entries: list[tuple[str, int, float, int, str, list[str]]]
    """Each entry's name, mode, mtime, size, link target and chunks, with directories first."""
    packs: dict[str, list[tuple[str, int, int]]]
    """By pack, the SHA-256, offset and size of each chunk that is wanted from it."""
    presigned: list[str]
    """The packs that are read on presigned URLs."""
    note: str | None
    """A sentence for the job's log."""


class PresignedRequest(TypedDict):
    """An HTTP request that the worker can send to a store without credentials."""

    url: str
    headers: dict[str, str]
    """All the headers that the URL signs.

    The worker may add only Range or Content-Length: S3 refuses a Content-MD5 or an x-amz-* header
    that is not signed.
    """


class FileToStage(TypedDict):
    """A file that the worker wants to upload, as described in a `stage` request."""

    output: str | None
    """The output's path in the attempt spec, or None for a checkpoint."""
    name: str
    """The file's path below the output, or below the directory where a pattern's wildcards start.

    Empty if the output is this one file.
    """
    size: int
    sha256: str
    mode: int
    """The mode, with its file type bits. An empty directory is staged too, and sends no data."""
    mtime: float


class StagedUpload(TypedDict):
    """The dispatcher's instructions for uploading one file."""

    upload: str
    url: str
    """The destination's URL, for use in messages."""
    route: Route
    part_size: int
    """The size of each part in bytes. Even an empty file has one part."""
    place: str | None
    """The path of the file to create on the `shared` route, which contains no symlink."""


def published_mode(mode: int) -> int:
    """Return the permissions of a published file: readable by all, and executable if it was.

    The file belongs to the dispatcher's account, so the job's user reads it as any other user
    would.
    """
    return 0o755 if mode & 0o111 else 0o644
