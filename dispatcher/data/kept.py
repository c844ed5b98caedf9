"""The storage backend for `kept:` URLs: outputs and checkpoints that their jobs gave no URL."""

import contextlib
import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator
from functools import cache, partial

from dispatcher import clock
from dispatcher.agent.rpc import PresignedRequest
from dispatcher.config import Config
from dispatcher.data.contract import Changed, DataError, Entry, Missing, NoRoom, Transient
from dispatcher.data.homes import Home, Homes, S3Home
from dispatcher.model.data import OutputFile
from dispatcher.model.reuse_key import digest
from dispatcher.model.units import approximate_size
from dispatcher.model.urls import Place, parse_url
from dispatcher.store import kept
from dispatcher.store.history import History
from dispatcher.store.kept import StoredObject
from dispatcher.store.store import Store

OVERDRAFT = 2
"""How many times their quota a user's running jobs may fill, so that finished work is not lost."""


def _holding_and_name(place: Place) -> tuple[str, str]:
    """Return a file's holding, and its name there. The path may be too long for an index."""
    return place.path.partition("/")[0].partition(".")[0], digest(place.path)


def removed_urls(history: History, files: Iterable[OutputFile]) -> set[str]:
    """Return the URLs of the kept files among these that have expired or been given up."""
    names_held = cache(partial(history.ask, kept.names_held))
    removed = set()
    for file in files:
        if file.is_kept and not file.is_directory:
            place = parse_url(file.url)
            holding, name = _holding_and_name(place)
            if name not in names_held(place.host, holding):
                removed.add(file.url)
    return removed


def _unpacked(user: str, handle: str, size: int = 0) -> tuple[StoredObject, str]:
    """Return the object that a handle stands for, and its home's token."""
    id, home, sha256, token = json.loads(handle)
    return StoredObject(id, user, home, size, sha256), token


class KeptFiles:
    """The `Backend` for kept files, and the quota on all that a user has stored. Methods block.

    A URL is `kept://USER/JOB/OUTPUT/NAME` or `kept://USER/CONTAINER.tar`. A file's version is its
    object's id. Files of one user that have the same content share one object.
    """

    def __init__(self, homes: Homes, config: Config, store: Store, history: History) -> None:
        self.homes = homes
        self.rules = config.rules
        self._usual_retention = config.data.storage.users.retention
        self.store = store
        self.history = history

    def home_of(self, stored: StoredObject) -> Home:
        """Return the home that holds the object's bytes."""
        return self.homes.named(stored.home)

    def new_object(self, user: str, size: int, sha256: str | None = None) -> StoredObject:
        """Return the record of an object that is yet to be written in the current home."""
        return StoredObject(secrets.token_hex(16), user, self.homes.current, size, sha256)

    def retention(self, user: str) -> float:
        """Return for how long the user's files are kept, even once they have left the config."""
        rules = self.rules.users.get(user)
        return rules.file_retention if rules else self._usual_retention

    def used(self, user: str) -> int:
        """Return the bytes that count against the user's quota."""
        return self.history.ask(kept.bytes_used, user, str(Place("kept", user, "")))

    def check_quota(self, user: str, size: int = 0, is_running: bool = False) -> None:
        """Raise `NoRoom` unless the user has room for so many more bytes."""
        if (quota := self.rules.user(user).quota) is None:
            return
        used = self.used(user)
        if used + size < (OVERDRAFT * quota if is_running else quota):
            return
        more = f", and {approximate_size(size)} more do not fit" if size else ""
        raise NoRoom(
            f"The dispatcher keeps {approximate_size(used)} for {user}, whose quota is "
            f"{approximate_size(quota)}{more}. Free some with `dispatcher files`, or ask an "
            f"admin to raise users.{user}.storage.quota."
        )

    def check_room(self, user: str, size: int = 0) -> None:
        """Raise `DataError` unless both the user's quota and the home have so much room."""
        self.check_quota(user, size)
        self.homes.named(self.homes.current).check_room(size)

    def _object(self, place: Place) -> StoredObject | None:
        return self.history.ask(kept.held_object, place.host, *_holding_and_name(place))

    def _version(self, place: Place, version: str) -> StoredObject:
        if (stored := self._object(place)) is None:
            raise Missing(f"{place} is no longer kept.")
        if stored.id != version:
            raise Changed(f"{place} changed while it was being read.")
        return stored

    def find(self, place: Place, hashed: bool) -> Entry | None:
        stored = self._object(place)
        if not stored or not self.home_of(stored).has(stored):
            return None
        return Entry("", stored.size, stored.id, stored.sha256)

    def below(self, place: Place) -> list[Entry] | None:
        """Return None, since a job's kept files are listed from its record of outputs."""
        return None

    def read(self, place: Place, version: str, offset: int, length: int) -> Iterator[bytes]:
        stored = self._version(place, version)
        return self.home_of(stored).read(stored, offset, length)

    def is_presigned(self, place: Place, handle: str | None = None) -> bool:
        """Return whether a worker reaches this file, or this staged upload, in S3."""
        stored = _unpacked(place.host, handle)[0] if handle else self._object(place)
        return stored is not None and isinstance(self.home_of(stored), S3Home)

    def presign_read(self, place: Place, version: str) -> PresignedRequest:
        """Return a request that downloads a file for which `is_presigned` holds."""
        stored = self._version(place, version)
        home = self.home_of(stored)
        assert isinstance(home, S3Home)
        return home.presign_read(stored)

    def presign_write(
        self, place: Place, handle: str, part: int, md5: str | None
    ) -> PresignedRequest:
        """Return a request that uploads one part of a file for which `is_presigned` holds."""
        stored, token = _unpacked(place.host, handle)
        home = self.home_of(stored)
        assert isinstance(home, S3Home)
        return home.presign_write(stored, token, part, md5)

    def check_writable(self, place: Place) -> str | None:
        handle = self.stage(place, "")
        try:
            self.discard(place, handle)
        except DataError:
            return handle
        return None

    def make_directory(self, place: Place) -> None:
        """Do nothing, since the job's record of outputs is all there is to an empty directory."""

    def stage(self, place: Place, sha256: str) -> str:
        stored = self.new_object(place.host, 0, sha256)
        return json.dumps([stored.id, stored.home, sha256, self.home_of(stored).begin(stored)])

    def part_size(self, handle: str, size: int) -> int:
        return self.home_of(_unpacked("", handle)[0]).part_size(size)

    def write(self, place: Place, handle: str, size: int, part: int, data: bytes) -> None:
        stored, token = _unpacked(place.host, handle, size)
        self.home_of(stored).write(stored, token, part, data)

    def publish(self, place: Place, handle: str, size: int, sha256: str) -> None:
        stored, token = _unpacked(place.host, handle, size)
        for same in self.history.ask(kept.objects_with_content, place.host, sha256):
            if self._is_there(same) and self._name(place, same, is_new=False):
                self.discard(place, handle)
                return
        home = self.home_of(stored)
        home.complete(stored, token)
        if not isinstance(home, S3Home):  # S3 has checked the MD5 of each part.
            arrived = hashlib.sha256()
            for data in home.read(stored, 0, size):
                arrived.update(data)
            if arrived.hexdigest() != sha256:
                raise DataError(f"What arrived for {place} is not what the worker sent.")
        self._name(place, stored, is_new=True)

    def _is_there(self, stored: StoredObject) -> bool:
        """Return False too if its home fails, as an earlier one may, so that a new copy is kept."""
        try:
            return self.home_of(stored).has(stored)
        except Transient:
            raise
        except DataError:
            return False

    def _name(self, place: Place, stored: StoredObject, is_new: bool) -> bool:
        """Make the URL stand for the object. Return False if that has just been deleted."""
        holding, name = _holding_and_name(place)
        with self.store.writing() as db:
            if not kept.objects_by_id(db, [stored.id]):
                if not is_new:
                    return False
                kept.add_object(db, stored, check_at=None)
            kept.mark_used(db, stored.user, [holding], clock.now())
            kept.release(db, stored.user, holding, name)
            kept.hold(db, stored.user, holding, {name: stored.id})
        return True

    def discard(self, place: Place, handle: str) -> None:
        stored, token = _unpacked(place.host, handle)
        if not self.history.ask(kept.objects_by_id, [stored.id]):  # It was never published.
            with contextlib.suppress(Missing):
                self.home_of(stored).abort(stored, token)
            self.home_of(stored).remove(stored)

    def remove(self, place: Place) -> None:
        """Take a file out of its holding. Its object is collected unless another holds it."""
        if self._object(place):
            with self.store.writing() as db:
                kept.release(db, place.host, *_holding_and_name(place))
