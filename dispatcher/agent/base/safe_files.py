"""Files in directories that others can write to, reached without ever following a symlink."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from . import file_times
from .failures import Failure, describe_error

BUFFER = 256 * 1024
_COPY_CHUNK = 32 * 2**20
_TRAVERSE_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW

CancelCheck = Callable[[], object]
"""A function that long work calls regularly, and that raises if the work should stop."""


@contextlib.contextmanager
def _opened(path: str, flags: int, directory: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600, dir_fd=directory)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _make_directory(parent: int, name: str, mode: int) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, mode, dir_fd=parent)
        with _opened(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, parent) as made:
            os.fchmod(made, mode)


class SafePath(NamedTuple):
    """A path in two parts: a directory that is trusted, and names below it that are not."""

    root: str
    names: tuple[str, ...] = ()
    mode: int = 0o755
    """The mode of the directories that are created along this path."""

    def __str__(self) -> str:
        return os.path.join(self.root, *self.names)

    def below(self, path: str) -> SafePath:
        """Return this path extended by a relative one. Raises `Failure` on `..` or a NUL."""
        names = [name for name in path.split("/") if name not in ("", ".")]
        if ".." in names or "\0" in path:
            raise Failure(f"the name {path!r} leads out of its directory")
        return SafePath(self.root, (*self.names, *names), self.mode)

    @contextlib.contextmanager
    def _parent(self, make: bool = False) -> Iterator[tuple[int, str]]:
        """Yield a descriptor of the parent directory, and the last name. `make` creates parents."""
        directory = os.open(self.root, os.O_PATH | os.O_DIRECTORY)
        try:
            for name in self.names[:-1]:
                if make:
                    _make_directory(directory, name, self.mode)
                outer = directory
                directory = os.open(name, _TRAVERSE_FLAGS, dir_fd=outer)
                os.close(outer)
            yield directory, self.names[-1] if self.names else "."
        finally:
            os.close(directory)

    def status(self) -> os.stat_result | None:
        """Return the `lstat` of the path, or None if nothing is there."""
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            self._parent() as (parent, name),
        ):
            return os.lstat(name, dir_fd=parent)
        return None

    def link(self) -> str:
        """Return the target of the symlink at this path."""
        with self._parent() as (parent, name):
            return os.readlink(name, dir_fd=parent)

    def entries(self) -> list[tuple[str, os.stat_result]]:
        """Return the name and the `lstat` of each entry of this directory, sorted by name."""
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        with self._parent() as (parent, name), _opened(name, flags, parent) as directory:
            return [(n, os.lstat(n, dir_fd=directory)) for n in sorted(os.listdir(directory))]

    @contextlib.contextmanager
    def open(self, flags: int = os.O_RDONLY) -> Iterator[int]:
        """Yield a descriptor of a regular file, or raise `Failure` for anything else.

        Merely opening a FIFO or a device could hang, or worse.
        """
        with (
            self._parent() as (parent, name),
            _opened(name, os.O_PATH | os.O_NOFOLLOW, parent) as handle,
        ):
            if not stat.S_ISREG(os.fstat(handle).st_mode):
                raise Failure("it is not a regular file")
            file = os.open(f"/proc/self/fd/{handle}", flags | os.O_NONBLOCK)
        try:
            yield file
        finally:
            os.close(file)

    @contextlib.contextmanager
    def create(self, mode: int = 0o755) -> Iterator[int]:
        """Yield a descriptor of a new file, replacing any file or link and creating its parents."""
        with (
            self._vacated() as (parent, name),
            _opened(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, parent) as file,
        ):
            os.fchmod(file, mode)
            yield file

    def create_symlink(self, target: str) -> None:
        """Create a symlink here, replacing any file or link and creating its parents."""
        with self._vacated() as (parent, name):
            os.symlink(target, name, dir_fd=parent)

    def create_hard_link(self, original: SafePath) -> None:
        """Create a hard link here, replacing any file or link and creating its parents."""
        with original._parent() as (source, old), self._vacated() as (parent, name):
            os.link(old, name, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)

    def make_directory(self) -> None:
        """Create this directory and its parents, where they are missing."""
        with self._replace(names=(*self.names, "."))._parent(make=True):
            pass

    def set_directory_mode(self, mode: int) -> None:
        """Set the permissions of this directory."""
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        with self._parent() as (parent, name), _opened(name, flags, parent) as directory:
            os.fchmod(directory, mode)

    def set_time(self, mtime: float) -> None:
        """Set both the access time and the modification time."""
        with self._parent() as (parent, name):
            os.utime(name, (mtime, mtime), dir_fd=parent, follow_symlinks=False)

    def discard(self) -> None:
        """Delete the file or link, ignoring any error."""
        with contextlib.suppress(OSError), self._parent() as (parent, name):
            os.unlink(name, dir_fd=parent)

    @contextlib.contextmanager
    def _vacated(self) -> Iterator[tuple[int, str]]:
        with self._parent(make=True) as (parent, name):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=parent)
            yield parent, name


def stamp(status: os.stat_result) -> list[int]:
    """Return values that differ once a file has been touched. Nobody can set a ctime back."""
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def checksum_unless_times_suffice(path: SafePath, status: os.stat_result) -> int:
    """Return a CRC of a regular file whose times may hide a write, and 0 for anything else."""
    if not stat.S_ISREG(status.st_mode):
        return 0
    with path.open(os.O_PATH) as handle:
        if file_times.are_reliable(handle):
            return 0
    checksum = 0
    with path.open() as file:
        for offset in range(0, status.st_size, BUFFER):
            data = os.pread(file, min(BUFFER, status.st_size - offset), offset)
            checksum = zlib.crc32(data, checksum)
    return checksum


def chunks(file: int, offset: int, length: int, check: CancelCheck) -> Iterator[bytes]:
    """Yield a range of a file in chunks. Raises `Failure` if it is unreadable or has shrunk."""
    end = offset + length
    while offset < end:
        check()
        try:
            data = os.pread(file, min(BUFFER, end - offset), offset)
        except OSError as error:  # An uploader would take an OSError for a network failure.
            raise Failure(describe_error(error)) from None
        if not data:
            raise Failure("it shrank while it was being read")
        offset += len(data)
        yield data


def write_at(file: int, offset: int, data: bytes) -> int:
    """Write all of `data` at `offset`, and return the offset that follows it."""
    written = 0
    while written < len(data):
        written += os.pwrite(file, data[written:], offset + written)
    return offset + written


def sha256(file: int, size: int, check: CancelCheck) -> str:
    """Return the SHA-256 of a file's first `size` bytes, in hex."""
    digest = hashlib.sha256()
    for data in chunks(file, 0, size, check):
        digest.update(data)
    return digest.hexdigest()


def copy(source: int, target: int, size: int, check: CancelCheck) -> None:
    """Copy `size` bytes, in the kernel if possible, which on XFS and Btrfs shares the blocks."""
    done = 0
    with contextlib.suppress(OSError, AttributeError):  # A real fault shows again below.
        while done < size:
            check()
            copied = os.copy_file_range(source, target, min(size - done, _COPY_CHUNK), done, done)
            if not copied:
                break
            done += copied
    for data in chunks(source, done, size - done, check):
        done = write_at(target, done, data)
