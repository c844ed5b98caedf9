"""One interface to every store that the config allows, which checks one user's permissions."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from dispatcher.config.permissions import Action, Permissions
from dispatcher.data import audit
from dispatcher.data.blocking import Threads, map_concurrently
from dispatcher.data.contract import Backend, Changed, DataError, Denied, Entry, Missing
from dispatcher.data.files import Files
from dispatcher.data.kept import KeptFiles
from dispatcher.data.s3 import S3
from dispatcher.model.reuse_key import digest
from dispatcher.model.urls import Place
from dispatcher.store import pins
from dispatcher.store.history import History


def identity_of(entries: Sequence[Entry]) -> str:
    """Return a digest of an input's file names and contents, regardless of where the input is."""
    return digest(
        sorted((entry.name, entry.identity) for entry in entries if not entry.is_directory)
    )


class Storage:
    """S3, the file roots and the kept files, as one user may use them. Plain methods block."""

    def __init__(self, permissions: Permissions, s3: S3, kept: KeptFiles, history: History) -> None:
        self.permissions = permissions
        self._history = history
        self.files = Files(permissions)
        self.s3 = s3
        self.kept = kept

    def backend(self, place: Place, action: Action) -> Backend:
        """Return the place's backend, or raise `DataError` if the user may not do that there.

        Call this at each use, since a reload may forbid what was allowed at submission.
        """
        if objection := self.permissions.why_not_allowed(place, action):
            audit.denied(self.permissions.user, objection)
            raise DataError(f"{objection}.")
        return self.unchecked_backend(place)

    def unchecked_backend(self, place: Place) -> Backend:
        """Return the place's backend without a permission check. Use it only to discard uploads."""
        if place.scheme == "kept":
            return self.kept
        return self.s3 if place.scheme == "s3" else self.files

    def presigner(self, place: Place, handle: str | None = None) -> S3 | KeptFiles | None:
        """Return the backend that gives workers URLs for a file or a staged upload, if any does."""
        if place.scheme == "kept" and self.kept.is_presigned(place, handle):
            return self.kept
        return self.s3 if place.scheme == "s3" else None

    def find(self, place: Place, hashed: bool) -> Entry | None:
        """Return the file's entry, or None if there is no file at that place.

        The SHA-256 in an S3 object's metadata is trusted only if we published it with that ETag.
        """
        entry = self.backend(place, "read").find(place, hashed)
        if entry and entry.sha256 and place.scheme == "s3":
            is_trusted = self._history.ask(pins.was_published, entry.sha256, entry.tag)
            return entry if is_trusted else replace(entry, sha256=None)
        return entry

    async def listing(self, threads: Threads, place: Place, hashed: bool) -> list[Entry]:
        """List the files at a place.

        A single file gives one entry with an empty name. Raises `Missing` if nothing is there.
        """
        backend = self.backend(place, "read")
        entry = await threads(self.find, place, hashed)
        if entry and not await threads(self._is_folder_marker, place, entry):
            return [entry]
        if (entries := await threads(backend.below, place)) is None:
            raise Missing(f"{place} does not exist.")

        async def with_digest(listed: Entry) -> Entry:
            if listed.is_directory:
                return listed
            if entry := await threads(self.find, place.below(listed.name), True):
                return replace(entry, name=listed.name)
            raise DataError(f"{place.below(listed.name)} vanished while it was being read.")

        try:
            for entry in entries:
                place.below(entry.name)  # Raises if the name is not valid in a URL.
        except ValueError as error:
            raise DataError(f"{error}.") from None
        return await map_concurrently(with_digest, entries) if hashed else entries

    def _is_folder_marker(self, place: Place, entry: Entry) -> bool:
        """Return whether an empty S3 object only marks a folder.

        Some tools show folders that way, as does SeaweedFS in a versioned bucket.
        """
        if place.scheme != "s3" or entry.size:
            return False
        try:
            return self.s3.below(place) is not None
        except Denied:  # An object may be readable in a bucket that is not listable.
            return False

    def find_matching(self, place: Place, sha256: str) -> Entry | None:
        """Return the file's entry if it has this SHA-256, or else None.

        For a URL that ends in a slash, check only that the directory exists.
        """
        if place.is_directory:
            backend = self.backend(place, "read")
            if backend is self.kept:
                return Entry.directory("")
            if backend is self.files:
                return Entry.directory("") if self.files.is_directory(place) else None
            return Entry.directory("") if self.s3.is_folder(place) else None
        entry = self.find(place, True)
        return entry if entry and entry.sha256 == sha256 else None

    def publish(self, place: Place, handle: str, size: int, sha256: str) -> str | None:
        """Publish a staged file, and return its tag. This is safe to repeat."""
        try:
            return self.backend(place, "write").publish(place, handle, size, sha256)
        except Missing:
            entry = self.backend(place, "read").find(place, True)
            if not entry or (entry.size, entry.sha256) != (size, sha256):
                raise DataError(
                    f"The upload for {place} was removed before it was published."
                ) from None
            return entry.tag if place.scheme == "s3" else None

    def remove(self, place: Place) -> None:
        """Delete a file, if there is one. In a bucket, where the daemon may not, empty it."""
        entry = self.backend(place, "write").find(place, hashed=False)
        if place.scheme == "kept":
            self.kept.remove(place)
        elif entry and place.scheme == "file":
            self.files.remove(place)
        elif entry and entry.size:
            self.s3.put(place, b"")

    def copy_into(self, place: Place, handle: str, source: Place, entry: Entry) -> None:
        """Write a copy of `source`, at the version in `entry`, into the staged upload `handle`."""
        target = self.backend(place, "write")
        origin = self.backend(source, "read")
        if origin is target is self.kept and source.host == place.host:
            return  # Publishing finds the user's object with this content, and shares it.
        if origin is self.s3 and target is self.s3 and entry.size:
            # SeaweedFS holds a copy's condition against the wrong ETag if the source was uploaded
            # in parts. Reading the source, below, tells whether it has really changed.
            with contextlib.suppress(Changed):
                self.s3.copy(source, entry, place, handle)
                return
        step = target.part_size(handle, entry.size)
        part = 1
        pending = bytearray()
        for data in origin.read(source, entry.version, 0, entry.size):
            pending += data
            while len(pending) > step:
                target.write(place, handle, entry.size, part, bytes(pending[:step]))
                part += 1
                del pending[:step]
        target.write(place, handle, entry.size, part, bytes(pending))
