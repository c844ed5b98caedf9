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
    newest: int
    """The mtime of the newest file at that time."""


class OpenFileKinds(NamedTuple):
    """The names of a checkpoint's open files, sorted by how a save treats them."""

    logs: set[str]
    """Files that are only appended to. A save includes them."""
    stalled: set[str]
    """Files that were created after all the others were finished, and that have not grown.

    The directory was consistent just before they were created, so a save leaves them out.
    """
    doubtful: set[str]
    """Files that may be half written. A save waits for them."""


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
        newest = max((scan.items[name].mtime_ns for name in scan.stamps()), default=0)
        for name in scan.being_written:
            item = scan.items[name]
            known = self._known.get((item.name, item.inode))
            has_grown = known is not None and item.size > known.latest.item.size
            try:
                if not (is_last or has_grown):
                    self._directory.write_back(item)
                latest = FileFingerprint(item, self._directory.head_hash(item))
                if known and known.latest.has_only_grown(self._directory, item):
                    known = known._replace(latest=latest)
                else:
                    known = _OpenFile(time.monotonic(), item.size, latest, newest)
            except FileNotFoundError:
                raise DirectoryBusy from None
            seen[item.name, item.inode] = known
        self._known = seen

    def classify(self, scan: Scan, saved: Mapping[str, FileFingerprint]) -> OpenFileKinds:
        """Sort the open files of a scan that was passed to `observe`."""
        kinds = OpenFileKinds(logs=set(), stalled=set(), doubtful=set())
        newest_closed = _newest_closed(scan)
        for name in scan.being_written:
            item = scan.items[name]
            known = self._known.get((item.name, item.inode))
            old = saved.get(name)
            try:
                if not (known and self._may_be_log(item, known, old)):
                    kinds.doubtful.add(name)
                elif old or item.size > known.first_size or _has_job_moved_on(known, newest_closed):
                    kinds.logs.add(name)
                elif self._directory.is_created_since(item, newest_closed):
                    kinds.stalled.add(name)
                else:  # The finished files may count on what it holds.
                    kinds.doubtful.add(name)
            except FileNotFoundError:
                raise DirectoryBusy from None
        return kinds

    def _may_be_log(self, item: FileInfo, known: _OpenFile, saved: FileFingerprint | None) -> bool:
        age = time.monotonic() - known.since
        if age < self.log_age:
            return False
        if item.size - known.first_size > _MAX_LOG_RATE * age:
            return False
        return not saved or saved.has_only_grown(self._directory, item)


def _newest_closed(scan: Scan) -> int:
    closed = scan.stamps(exclude=scan.being_written)
    return max((scan.items[name].mtime_ns for name in closed), default=0)


def _has_job_moved_on(idle: _OpenFile, newest_closed: int) -> bool:
    """Return whether the job has finished another file since it last wrote to this one.

    The mtime of a mapped file may be older than its last write, so only an empty file's is trusted.
    """
    if not idle.latest.item.size:
        return idle.latest.item.mtime_ns < newest_closed
    return idle.newest < newest_closed
