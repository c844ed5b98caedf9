"""The storage backend for files on the dispatcher's own machine, confined to `storage.file_roots`.

A path is first resolved and checked. It is then opened without following any link, so a link that
is created between the two steps cannot lead elsewhere.
"""

import contextlib
import errno
import hashlib
import os
import secrets
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from dispatcher.agent.base import file_times
from dispatcher.agent.rpc import MAX_FILES, MAX_INLINE_BYTES, published_mode
from dispatcher.config.permissions import Action, Permissions
from dispatcher.data import audit
from dispatcher.data.conflicts import directories_above
from dispatcher.data.contract import DataError, Entry, Missing, Transient
from dispatcher.model.urls import Place

STAGED_PREFIX = ".dispatcher-upload-"
"""The start of the name of a staged file. Listings leave such files out."""

_TRANSIENT_ERRORS = (
    errno.EIO,
    errno.ESTALE,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EMFILE,
    errno.ENFILE,
)
_MAX_LINKS = 40
_WALK_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


@contextlib.contextmanager
def _translate_errors(place: Place) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Missing(f"{place} does not exist.") from None
    except OSError as error:
        kind = Transient if error.errno in _TRANSIENT_ERRORS else DataError
        raise kind(f"The dispatcher cannot use {place}: {error.strerror}.") from None


@contextlib.contextmanager
def _directory(path: Path, make: bool = False) -> Iterator[int]:
    """Yield a directory's descriptor, opened one component at a time without following links."""
    here = os.open("/", _WALK_FLAGS)
    try:
        for name in path.parts[1:]:
            if make and not os.access(name, os.F_OK, dir_fd=here):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=here)
                    _make_readable(name, here)
            above = here
            here = os.open(name, _WALK_FLAGS, dir_fd=above)
            os.close(above)
        yield here
    finally:
        os.close(here)


def _make_readable(name: str, parent: int) -> None:
    """Make a new directory readable by everyone.

    The service's umask is meant for its own state, and outputs are for people to read.
    """
    made = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        os.fchmod(made, stat.S_IMODE(os.fstat(made).st_mode) | 0o755)
    finally:
        os.close(made)


@contextlib.contextmanager
def _opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    """Yield a file's descriptor, opened without following any link."""
    with _directory(path.parent) as parent:
        file = os.open(path.name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644, dir_fd=parent)
    try:
        yield file
    finally:
        os.close(file)


def _target_of_grant(granted: str) -> Path | None:
    """Resolve the links in a granted path, such as a home that is on another disk.

    Return None unless root owns every link on the way.
    """
    here = Path("/")
    names = list(Path(granted).parts)
    links = 0
    try:
        while names:
            name = names.pop(0)
            step = here.parent if name == ".." else here / name
            if not step.is_symlink():
                here = step
                continue
            links += 1
            if step.lstat().st_uid != 0 or links > _MAX_LINKS:
                return None
            names[:0] = step.readlink().parts
    except OSError:
        return None
    return here


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _sha256(path: Path, version: str) -> str | None:
    """Return the file's SHA-256, or None unless it still has that version once it has been read."""
    with _opened(path) as descriptor, open(descriptor, "rb", closefd=False) as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return digest if _version(os.fstat(descriptor)) == version else None


@dataclass(slots=True)
class _LatestHash:
    """A file's version when it was last hashed, and that hash."""

    known: tuple[str, str | None] = "", None


@lru_cache(50_000)
def _latest_hash(path: Path) -> _LatestHash:
    return _LatestHash()


def _remembered_sha256(path: Path, version: str) -> str | None:
    """Return `_sha256`'s answer for a file that stays, which is read again only once it changes.

    A staged file is hashed once, and would only crowd those out.
    """
    latest = _latest_hash(path)
    hashed_version, digest = latest.known
    if hashed_version != version:
        latest.known = _, digest = version, _sha256(path, version)
    return digest


class Files:
    """The `Backend` for `file:` URLs, limited to one user's grants.

    A handle is the path of a temporary file.
    """

    def __init__(self, permissions: Permissions) -> None:
        self._permissions = permissions

    def real_path(self, place: Place, action: Action = "read") -> Path:
        """Resolve a place's links.

        Raises `DataError` if the result is outside the file roots or the user's grants.
        """
        path, spellings = self._resolved(place)
        permissions = self._permissions
        if any(permissions.is_granted(each, action) for each in spellings):
            return path
        targets = map(_target_of_grant, permissions.granted_paths(action))
        if any(target and path.is_relative_to(target) for target in targets):
            return path
        denial = f"{place} leads to a place that {permissions.user} may not {action}"
        audit.denied(permissions.user, denial)
        raise DataError(f"{denial}; a link's target needs a grant too.")

    def _resolved(self, place: Place) -> tuple[Path, list[Place]]:
        """Return the real path, and that path under each root as the config spells the root.

        Grants are written with the config's spelling.
        """
        path = Path(os.path.realpath(place.path))
        spellings = []
        for root in self._permissions.settings.storage.file_roots:
            real_root = os.path.realpath(root)
            if path.is_relative_to(real_root):
                spellings.append(Place("file", "", str(root / path.relative_to(real_root))))
        if not spellings:
            raise DataError(f"{place} leads outside storage.file_roots.")
        return path, spellings

    def find(self, place: Place, hashed: bool) -> Entry | None:
        with _translate_errors(place):
            try:
                path = self.real_path(place)
                with _opened(path, os.O_PATH) as file:
                    status = os.fstat(file)
                    is_file = stat.S_ISREG(status.st_mode)
                    has_reliable_times = is_file and file_times.are_reliable(file)
            except (FileNotFoundError, NotADirectoryError):
                return None
            if stat.S_ISDIR(status.st_mode):
                return None
            if not is_file:
                raise DataError(f"{place} is neither a file nor a directory.")
            if file_times.may_be_dirty(status):
                with contextlib.suppress(OSError), _opened(path) as file:
                    file_times.write_back(file)
            if has_reliable_times:
                sha256 = _remembered_sha256(path, _version(status)) if hashed else None
            else:  # Workers' caches need the hash too, since the version may hide a change.
                sha256 = _sha256(path, _version(status))
        if hashed and not sha256:
            raise Transient(f"{place} is being written.")
        version = _version(status)
        return Entry(
            name="",
            size=status.st_size,
            version=version,
            sha256=sha256,
            tag=f"{path} {version}",
            mode=status.st_mode,
            mtime=status.st_mtime,
        )

    def below(self, place: Place) -> list[Entry] | None:
        with _translate_errors(place):
            if not self.real_path(place).is_dir():
                return None
        found: list[Entry] = []
        pending: list[tuple[str, tuple[Path, ...]]] = [("", ())]
        for count, (folder, above) in enumerate(pending):
            here = place.below(folder)
            path = self.real_path(here)
            if path in above:
                raise DataError(f"{here} is a link to a directory that holds it; remove it.")
            with _translate_errors(here), _opened(path, os.O_RDONLY | os.O_DIRECTORY) as directory:
                names = [
                    name for name in os.listdir(directory) if not name.startswith(STAGED_PREFIX)
                ]
            if len(found) + len(pending) - count + len(names) > MAX_FILES + 1:
                raise DataError(f"{place} holds over {MAX_FILES:,} files; pack them in one.")
            if folder and not names:
                found.append(Entry.directory(folder))
            for name in (f"{folder}/{name}".lstrip("/") for name in names):
                if not name.isprintable() and name.encode(errors="replace").decode() != name:
                    raise DataError(f"{place} holds {name!a}, which is not UTF-8; rename it.")
                if entry := self.find(place.below(name), hashed=False):
                    found.append(replace(entry, name=name))
                elif not self.real_path(place.below(name)).exists():
                    gone = "is a link that leads nowhere, or has just been deleted"
                    raise DataError(f"{place.below(name)} {gone}; remove it, or try again.")
                else:
                    pending.append((name, (*above, path)))
        return found

    def read(self, place: Place, version: str, offset: int, length: int) -> Iterator[bytes]:
        with _translate_errors(place), _opened(self.real_path(place)) as file:
            for start in range(offset, offset + length, MAX_INLINE_BYTES):
                data = os.pread(file, min(MAX_INLINE_BYTES, offset + length - start), start)
                if _version(os.fstat(file)) != version:
                    raise DataError(f"{place} changed while it was being read.")
                yield data

    def is_directory(self, place: Place) -> bool:
        """Return whether a directory exists at that place."""
        with _translate_errors(place):
            return self.real_path(place).is_dir()

    def obstacle(self, place: Place) -> str | None:
        """Describe what prevents writing at that place, or return None.

        That is a directory where the file must go, or a file where a directory is needed.
        """
        with _translate_errors(place):
            path = self.real_path(place, "write")
            if path.is_dir():
                return None if place.is_directory else f"{path} is a directory"
            first = path if place.is_directory else path.parent
            nearest = next(each for each in (first, *first.parents) if each.exists())
            return None if nearest.is_dir() else f"{nearest} is a file"

    def file_above(self, place: Place) -> Place | None:
        """Return the file that stands where one of the place's directories must be, if any."""
        for above in directories_above(place):
            if os.path.exists(above.path):
                return None if os.path.isdir(above.path) else above
        return None

    def nearest_directory(self, place: Place) -> Path:
        """Return the nearest ancestor that exists. Raises `DataError` if that is a file."""
        with _translate_errors(place):
            parents = self.real_path(place, "write").parents
            nearest = next(parent for parent in parents if parent.exists())
            if not nearest.is_dir():
                raise DataError(f"{place} cannot be made, since {nearest} is a file.")
        return nearest

    def directory_for(self, place: Place) -> Path:
        """Return the directory in which a file for that place would be staged."""
        directory = self.real_path(place, "write")
        if self.is_directory(place):
            return directory
        return self._resolved(Place("file", "", str(self.nearest_directory(place))))[0]

    def check_writable(self, place: Place) -> None:
        directory = self.directory_for(place)
        if not os.access(directory, os.W_OK | os.X_OK):
            raise DataError(f"The dispatcher cannot write in {directory}.")

    def make_directory(self, place: Place) -> None:
        with _translate_errors(place), _directory(self.real_path(place, "write"), make=True):
            pass

    def link(self, place: Place, other: Place) -> bool:
        """Hard-link the file at `place` to `other`, replacing any file there.

        Return False if the file system cannot.
        """
        temporary = Path(self.stage(other, ""))
        try:
            os.link(self.real_path(place), temporary, follow_symlinks=False)
            os.replace(temporary, self.real_path(other, "write"))
        except OSError:
            return False
        finally:
            temporary.unlink(missing_ok=True)
        return True

    def set_attributes(self, handle: str, mode: int, mtime: float) -> None:
        """Set a staged file's mode and time, and ignore a failure.

        A worker that staged the file directly owns it, and has already set them.
        """
        with contextlib.suppress(OSError), _opened(Path(handle)) as file:
            os.fchmod(file, published_mode(mode))
            os.utime(file, (mtime, mtime))

    def stage(self, place: Place, sha256: str) -> str:
        """Return a temporary path in the nearest directory that exists.

        Publishing is a rename, which must stay on one file system.
        """
        if self.is_directory(place):
            raise DataError(f"{place} is a directory; end the url with / to put a file in it.")
        name = f"{self.nearest_directory(place)}/{STAGED_PREFIX}{secrets.token_hex(12)}"
        return str(self._resolved(Place("file", "", name))[0])

    def part_size(self, handle: str, size: int) -> int:
        return MAX_INLINE_BYTES

    def write(self, place: Place, handle: str, size: int, part: int, data: bytes) -> None:
        with (
            _translate_errors(place),
            _opened(Path(handle), os.O_WRONLY | os.O_CREAT) as descriptor,
        ):
            os.fchmod(descriptor, 0o644)
            with open(descriptor, "wb", closefd=False) as file:
                file.seek((part - 1) * MAX_INLINE_BYTES)
                file.write(data)
            if part * MAX_INLINE_BYTES >= size or part % 128 == 0:
                os.fdatasync(descriptor)

    def publish(self, place: Place, handle: str, size: int, sha256: str) -> None:
        staged = Path(handle)
        path = self.real_path(place, "write")
        with _translate_errors(place):
            with _opened(staged) as file:
                os.fsync(file)
                if _sha256(staged, _version(os.fstat(file))) != sha256:
                    raise DataError(f"What arrived for {place} is not what the worker sent.")
            with _directory(staged.parent) as old, _directory(path.parent, make=True) as new:
                os.replace(staged.name, path.name, src_dir_fd=old, dst_dir_fd=new)
            with _opened(path.parent / ".", os.O_RDONLY | os.O_DIRECTORY) as directory:
                os.fsync(directory)

    def discard(self, place: Place, handle: str) -> None:
        with (
            contextlib.suppress(Missing),
            _translate_errors(place),
            _directory(Path(handle).parent) as parent,
        ):
            os.unlink(Path(handle).name, dir_fd=parent)

    def remove(self, place: Place) -> None:
        """Delete a file, unless it is already gone. A link is deleted, and not its target."""
        folder, _, name = place.path.rpartition("/")
        self.discard(place, str(self.real_path(replace(place, path=folder), "write") / name))
