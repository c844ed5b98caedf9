"""Tells which of a checkpoint's open files are logs, and which may be half written.

A log stays open while the job runs, so a save takes whatever it holds so far. A save without the
log would hold a state that the job was never in, such as a counter without its rows.
"""

from __future__ import annotations

import stat
import time
from collections.abc import Mapping
from typing import NamedTuple

from .checkpoint_directory import CheckpointDirectory, DirectoryBusy, FileInfo, Scan

LOG_AGE = 30.0
"""Seconds that a file must stay open to count as a log, unless the save interval is shorter."""
_MAX_LOG_RATE = 2**20
"""Bytes per second. A file that grows faster is not treated as a log."""


class FileFingerprint(NamedTuple):
    """A file's metadata and a hash of its first bytes, at some earlier time."""

    item: FileInfo
    head_hash: bytes

    def has_only_grown(self, directory: CheckpointDirectory, now: FileInfo) -> bool:
        """Return whether the file is unchanged or appears only to have been appended to."""
        old = self.item
        if not stat.S_ISREG(now.mode) or now.inode != old.inode or now.size < old.size:
            return False
        if now.size == old.size:
            return now.stamp == old.stamp
        return directory.head_hash(old) == self.head_hash


class _OpenFile(NamedTuple):
    """A file that has stayed open since some time, and has at most been appended to."""

    since: float
    first_size: int
    latest: FileFingerprint


class OpenFileKinds(NamedTuple):
    """The names of a checkpoint's open files, sorted by how a save treats them."""

    logs: set[str]
    """Files that are only appended to. A save includes them."""
    stalled: set[str]
    """New files, written after all the others, that have not grown since they were first seen.

    The directory was consistent just before they were written, so a save leaves them out.
    """


class OpenFiles:
    """Tracks how long each file of a checkpoint has been open for writing."""

    def __init__(self, directory: CheckpointDirectory, every: float) -> None:
        self._directory = directory
        self.log_age = min(every, LOG_AGE)
        self._known: dict[tuple[str, int], _OpenFile] = {}
        """The files that were open at the last scan, by name and inode."""

    def observe(self, scan: Scan, is_last: bool = False) -> None:
        """Record the files that are open in `scan`. A rewritten file's age starts again.

        Unless the scan `is_last`, a file that is not growing is written back to its disk. The job
        may have it mapped, and the next scan would otherwise miss what it writes there.
        """
        seen = {}
        for name in scan.being_written:
            item = scan.items[name]
            known = self._known.get((item.name, item.inode))
            try:
                if not (is_last or (known and item.size > known.latest.item.size)):
                    self._directory.write_back(item)
                latest = FileFingerprint(item, self._directory.head_hash(item))
                if known and known.latest.has_only_grown(self._directory, item):
                    seen[item.name, item.inode] = known._replace(latest=latest)
                else:
                    seen[item.name, item.inode] = _OpenFile(time.monotonic(), item.size, latest)
            except FileNotFoundError:
                raise DirectoryBusy from None
        self._known = seen

    def classify(self, scan: Scan, saved: Mapping[str, FileFingerprint]) -> OpenFileKinds:
        """Sort the open files of a scan that was passed to `observe`.

        Raises `DirectoryBusy` if a file may be half written.
        """
        kinds = OpenFileKinds(logs=set(), stalled=set())
        stamps = scan.stamps(exclude=scan.being_written)
        newest_closed = max((scan.items[name].mtime_ns for name in stamps), default=0)
        for name in scan.being_written:
            item = scan.items[name]
            known = self._known.get((item.name, item.inode))
            if not known:
                raise DirectoryBusy
            age = time.monotonic() - known.since
            if age < self.log_age or item.size - known.first_size > _MAX_LOG_RATE * age:
                raise DirectoryBusy
            old = saved.get(item.name)
            if old and not old.has_only_grown(self._directory, item):
                raise DirectoryBusy
            is_stalled = item.size == known.first_size and item.mtime_ns >= newest_closed
            if is_stalled and not old:
                kinds.stalled.add(item.name)
            else:
                kinds.logs.add(item.name)
        return kinds
