"""Scans a job's checkpoint directory, and packs a consistent copy of it while the job runs.

The job is not told when that happens. A copy is therefore valid only if none of its files was being
written, and each stayed unchanged from the scan until it had been copied.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import posixpath
import signal
import stat
import tarfile
import time
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from ..base import file_times, safe_files
from ..base.failures import Failure
from ..base.safe_files import CancelCheck, SafePath
from ..base.writers import ListWriters
from ..rpc import MAX_FILES
from .unclosed_files import UnclosedFiles
from .view import JobView

QUIET_SECONDS = 2.0
"""Seconds without a change after which a file counts as closed, where leases do not work."""
_HEAD_BYTES = 64 * 1024
_SQLITE_MAGIC = b"SQLite format 3\0"
_SQLITE_SUFFIXES = ("", "-journal", "-wal", "-shm")


class DirectoryBusy(Exception):
    """The job is writing to its checkpoint directory, so a copy could be inconsistent."""

    def __init__(self, open_file: str | None = None) -> None:
        self.open_file = open_file
        """The name of a file that may be half written, if that is the cause."""


class FileInfo(NamedTuple):
    """The metadata of one file, directory or symlink in a checkpoint directory."""

    name: str
    mode: int
    inode: int
    size: int
    mtime_ns: int
    checksum: int = 0
    """Of the content, only where a write may leave the mtime unchanged."""

    @classmethod
    def of(cls, name: str, path: SafePath, status: os.stat_result) -> FileInfo:
        """Build the record from a `stat` result."""
        checksum = safe_files.checksum_unless_times_suffice(path, status)
        return cls(
            name, status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, checksum
        )

    @property
    def stamp(self) -> tuple[int, ...]:
        """The fields that show a change of content.

        Mode and ctime are left out, because they change when the agent gives itself access to a
        container's files.
        """
        return self.inode, self.size, self.mtime_ns, self.checksum


class Scan(NamedTuple):
    """The contents of a checkpoint directory at one moment."""

    items: dict[str, FileInfo]
    """Every entry by name, with each directory before its contents."""
    being_written: set[str]
    """The files that are open for writing, other than databases."""
    databases: frozenset[str] = frozenset()
    """The files of open SQLite databases, which are safe to copy if none changes meanwhile."""

    def stamps(self, exclude: Iterable[str] = ()) -> dict[str, tuple[int, ...]]:
        """Return the stamp of each file and symlink, except those in `exclude`."""
        left_out = set(exclude)
        return {
            name: item.stamp
            for name, item in self.items.items()
            if name not in left_out and not stat.S_ISDIR(item.mode)
        }


class CheckpointDirectory:
    """A job's checkpoint directory, read without its secrets and volumes."""

    def __init__(self, view: JobView, path: str) -> None:
        self._view = view
        self._path = path
        self._unclosed = UnclosedFiles(is_needed=os.geteuid() != 0 and not view.on_host)

    @property
    def safe_path(self) -> SafePath:
        """The directory's current location on the worker."""
        return self._view.find(self._path)

    def scan(self, running: bool) -> Scan:
        """List the directory and, if the job is `running`, find the files open for writing.

        Raises `DirectoryBusy` if a file disappears or is locked meanwhile.
        """
        found = Scan({}, set())
        databases: set[str] = set()
        try:
            with self._unclosed.scanning():
                for item, path, is_unclosed in self._walk():
                    found.items[item.name] = item
                    if len(found.items) > MAX_FILES:
                        raise Failure(f"it has more than {MAX_FILES:,} files")
                    if not (running and stat.S_ISREG(item.mode)):
                        continue
                    with path.open() as file:
                        if _is_being_written(file, is_unclosed):
                            found.being_written.add(item.name)
                            if os.pread(file, len(_SQLITE_MAGIC), 0) == _SQLITE_MAGIC:
                                databases.update(item.name + end for end in _SQLITE_SUFFIXES)
        except (FileNotFoundError, BlockingIOError):
            raise DirectoryBusy from None
        if not running:
            self._unclosed.mark_closed(found.items)
        return Scan(found.items, found.being_written - databases, frozenset(databases))

    def scan_with_writers(self, list_writers: ListWriters) -> Scan:
        """Scan while the job runs, and look among its processes for files that only may be open.

        That look can take a second, so the directory is scanned again after it.
        """
        scan = self.scan(running=True)
        unknown = self._unclosed.unknown() & (scan.being_written | scan.databases)
        if not unknown or (writers := list_writers()) is None:
            return scan
        self._unclosed.mark_closed(unknown.difference(*(each.holds(unknown) for each in writers)))
        return self.scan(running=True)

    def _walk(self) -> Iterator[tuple[FileInfo, SafePath, bool | None]]:
        """Yield each file, directory and symlink, its path, and whether inotify shows it open."""
        top = self._view.resolve(self._path)
        todo = [""] if self._view.safe_path(top).status() else []
        while todo:
            directory = todo.pop()
            path = self._view.safe_path(posixpath.join(top, directory))
            watch = self._unclosed.watch(str(path))
            for basename, status in path.entries():
                name = posixpath.join(directory, basename)
                real = posixpath.join(top, name)
                mode = status.st_mode
                if self._view.is_private(real, status):
                    continue
                if stat.S_ISDIR(mode):
                    todo.append(name)
                if stat.S_ISDIR(mode) or stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                    entry = self._view.safe_path(real)
                    item = FileInfo.of(name, entry, status)
                    yield item, entry, self._unclosed.is_open(watch, name, status, item.stamp)

    def has_changed_database(self, scan: Scan) -> bool:
        """Return whether any file of an open database has changed or appeared since `scan`."""
        for name in scan.databases:
            if item := scan.items.get(name):
                if self._has_changed(item):
                    return True
            elif self._path_of(FileInfo(name, 0, 0, 0, 0)).status():  # A journal has appeared.
                return True
        return False

    def head_hash(self, item: FileInfo) -> bytes:
        """Return a hash of the file's first 64 KiB, reading no further than `item.size`."""
        with self._path_of(item).open() as file:
            return hashlib.sha256(os.pread(file, min(item.size, _HEAD_BYTES), 0)).digest()

    def is_created_since(self, item: FileInfo, time_ns: int) -> bool:
        """Return whether the file is that new. Where that is unknown, an empty file counts."""
        with self._path_of(item).open(os.O_PATH) as file:
            born = file_times.birth_time_ns(file)
        return not item.size if born is None else born >= time_ns

    def write_back(self, item: FileInfo) -> None:
        """Make the next write through a memory map of the file set its mtime."""
        with self._path_of(item).open() as file:
            file_times.write_back(file)

    def pack(
        self,
        archive: SafePath,
        items: Iterable[FileInfo],
        growing: set[str],
        check: CancelCheck,
        first: bytes = b"",
    ) -> None:
        """Write `items` to a tar file, after the members in `first`.

        Raises `DirectoryBusy` if one that is not in `growing` changes.
        """
        # Small files change most often, so they are copied first.
        ordered = sorted(items, key=lambda item: -1 if stat.S_ISDIR(item.mode) else item.size)
        with archive.create(0o600) as file, open(file, "wb", closefd=False) as stream:
            stream.write(first)
            for item in ordered:
                try:
                    _pack(stream, self._path_of(item), item, check)
                except (Failure, OSError):
                    if not self._has_changed(item):
                        raise
                    raise DirectoryBusy from None
                if item.name not in growing and self._has_changed(item):
                    raise DirectoryBusy
            stream.write(bytes(2 * tarfile.BLOCKSIZE))

    def _path_of(self, item: FileInfo) -> SafePath:
        return self._view.safe_path(posixpath.join(self._view.resolve(self._path), item.name))

    def _has_changed(self, item: FileInfo) -> bool:
        if stat.S_ISDIR(item.mode):
            return False
        path = self._path_of(item)
        with contextlib.suppress(FileNotFoundError):
            if status := path.status():
                return FileInfo.of(item.name, path, status).stamp != item.stamp
        return True


def _is_being_written(file: int, is_unclosed: bool | None) -> bool:
    """Return whether any process has the file open for writing, by trying for a read lease."""
    try:
        # A writer that opens the file during the lease signals us, by default with a fatal SIGIO.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError as error:
        # A network file system has no leases either, but its times may change after a close.
        if is_unclosed is not None and isinstance(error, PermissionError):
            return is_unclosed
        return abs(time.time() - os.fstat(file).st_mtime) < QUIET_SECONDS
    return False


def _pack(stream: IO[bytes], safe_path: SafePath, item: FileInfo, check: CancelCheck) -> None:
    """Write one tar member by hand, since `tarfile` cannot be cancelled within a large file."""
    member = tarfile.TarInfo(item.name)
    member.mode = stat.S_IMODE(item.mode)
    member.mtime = item.mtime_ns / 1e9
    if stat.S_ISDIR(item.mode):
        member.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(item.mode):
        member.type = tarfile.SYMTYPE
        member.linkname = safe_path.link()
    else:
        member.size = item.size
    stream.write(member.tobuf(tarfile.PAX_FORMAT, "utf-8"))
    if member.isreg():
        with safe_path.open() as file:
            stream.writelines(safe_files.chunks(file, 0, item.size, check))
        stream.write(bytes(-item.size % tarfile.BLOCKSIZE))
