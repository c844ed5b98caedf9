"""Keeps one attempt from filling a disk that others need.

Most file systems cannot limit a directory's size, so every supervisor watches the free space. When
space is short, one supervisor evicts the cache, measures all attempts, and blames the one that is
furthest over its request. That attempt's own supervisor then stops it. Supervisors share the latest
measurement in `home/disk`, which is rewritten in place, since a full disk may have no space for a
new file.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..base import processes
from ..base.attempt_dir import AttemptDir
from ..data import cache, overflow
from ..engine import cleanup
from ..protocol import Result
from ..spec import AttemptSpec
from . import disk_usage

MARGIN = 0.05
MAX_MARGIN_BYTES = 2 * 2**30
"""A disk is short of space below `MARGIN` of its size, or below this many bytes if that is less."""
_MAX_MARGIN_INODES = 20_000
_FULL_BYTES = 2**20
_MAX_WRITE_RATE = 4 * 2**30
"""The fastest plausible write, in bytes a second. It sets how often free space is checked."""
_MIN_INTERVAL = 0.05
_MAX_INTERVAL = 1.0
_MEASUREMENT_TTL = 10.0
"""Attempts are measured again after this many seconds, or once half of the free space is gone."""
_BLAME_WINDOW = 60.0
"""The seconds after an attempt is blamed during which other attempts' failures are excused."""
_RECORD = "disk"
_RECORD_SIZE = 512


class Shortage(NamedTuple):
    """A file system whose free bytes or inodes are below the margin."""

    directory: str
    free: int
    of_inodes: bool
    """Whether `free` and `margin` count inodes rather than bytes."""
    margin: float

    @property
    def is_full(self) -> bool:
        """Whether so little is left that writes may be failing."""
        return self.free < (1 if self.of_inodes else _FULL_BYTES)


class Measurement(NamedTuple):
    """The latest measurement of all attempts. It is stored as a JSON list, in this order."""

    boot: str = ""
    at: float = 0
    free: int = 0
    culprit: str = ""
    """The attempt that was last blamed. `blamed_at` says when, and `used` what it held."""
    blamed_at: float = 0
    used: str = ""


def prepare(home: Path) -> None:
    """Create the supervisors' shared records while there is space for them."""
    with contextlib.suppress(OSError):
        (home / cleanup.UNREMOVED).mkdir(exist_ok=True)
    with contextlib.suppress(OSError), open(home / _RECORD, "ab") as record:
        record.write(b" " * (_RECORD_SIZE - record.tell()))
    overflow.prepare(home)


class DiskMonitor:
    """One supervisor's watch on the free space of the file systems that its attempt writes to."""

    def __init__(self, attempt_dir: AttemptDir, spec: AttemptSpec) -> None:
        self._attempt_dir = attempt_dir
        self._spec = spec
        self._directories = [str(attempt_dir.home)]
        self._began = time.monotonic()
        self.next_check = self._began + _MIN_INTERVAL

    def include(self, directory: str) -> None:
        """Add the file system of `directory`, where an engine keeps containers, to the watch."""
        self._directories.append(directory)

    def check(self) -> Result | None:
        """Return the attempt's result if it must be stopped for filling the disk. Call it often."""
        if time.monotonic() < self.next_check:
            return None
        shortage = self._shortage()
        return self._result_if_culprit(self._measurement(shortage)) if shortage else None

    def check_at_exit(self, failed: bool) -> Result | None:
        """Return the attempt's result if the step that has just exited was filling the disk.

        Call it before the step's container and temporary files are removed. A step that exits with
        0 is blamed only if the disk is full, since some of its writes may then have been lost.
        """
        shortage = self._shortage()
        if not shortage or not (failed or shortage.is_full):
            return None
        return self._result_if_culprit(self._measurement(shortage, force=True))

    def explain(self, failure: Result) -> Result:
        """Return a failed attempt's result, amended if a full disk is the probable cause."""
        shortage = self._shortage()
        measurement = self._measurement(shortage, force=True)
        if own := self._result_if_culprit(measurement):
            return {**own, "exit_code": failure["exit_code"]}
        if measurement.blamed_at > max(self._began, time.monotonic() - _BLAME_WINDOW):
            message = "Another job filled its worker's disk."
            return {**failure, "outcome": "lost", "message": message, "blameless": True}
        window = min(time.monotonic() - self._began, _BLAME_WINDOW)
        if overflow.by_another_since(self._attempt_dir, time.time() - window):
            message = "Another job's image filled its worker's disk."
            return {**failure, "outcome": "lost", "message": message, "blameless": True}
        if shortage and shortage.is_full:
            return {**failure, "outcome": "lost", "message": "Its worker's disk is full."}
        return failure

    def _result_if_culprit(self, measurement: Measurement) -> Result | None:
        if measurement.culprit != self._attempt_dir.attempt:
            return None
        asked = disk_usage.format_size(self._spec.get("disk") or 0)
        message = (
            f"It was filling its worker's disk with {measurement.used}, having asked for {asked}; "
            "raise resources.disk."
        )
        return {"outcome": "out_of_disk", "exit_code": None, "message": message}

    def _shortage(self) -> Shortage | None:
        """Return the shortage on a watched file system, if any, and schedule the next check."""
        least = float("inf")
        found = None
        for directory in self._directories:
            with contextlib.suppress(OSError):
                sizes = os.statvfs(directory)
                free = sizes.f_bavail * sizes.f_frsize
                total = sizes.f_blocks * sizes.f_frsize
                least = min(least, free)
                margin = min(MARGIN * total, MAX_MARGIN_BYTES)
                inode_margin = min(MARGIN * sizes.f_files, _MAX_MARGIN_INODES)
                if free < margin:
                    found = Shortage(directory, free, of_inodes=False, margin=margin)
                elif sizes.f_favail < inode_margin:
                    found = Shortage(directory, sizes.f_favail, of_inodes=True, margin=inode_margin)
        interval = min(max(least / _MAX_WRITE_RATE, _MIN_INTERVAL), _MAX_INTERVAL)
        self.next_check = time.monotonic() + interval
        return found

    def _measurement(self, shortage: Shortage | None, force: bool = False) -> Measurement:
        """Return the shared measurement, first renewing it if space is short and it is stale.

        `force` waits for another supervisor's measurement, and counts any from before this call as
        stale. Without it, the result is empty while another supervisor is measuring.
        """
        asked_at = time.monotonic()
        with contextlib.suppress(OSError), self._locked(wait=force) as record:
            last = _read(record)
            is_recent = last.at > asked_at - (0 if force else _MEASUREMENT_TTL)
            if not shortage or (is_recent and 2 * shortage.free >= last.free):
                return last
            new = self._measure(shortage, last)
            with contextlib.suppress(OSError):
                os.pwrite(record, json.dumps(new).encode().ljust(_RECORD_SIZE), 0)
            return new
        return Measurement()

    def _measure(self, shortage: Shortage, last: Measurement) -> Measurement:
        """Evict from the cache, and if space is still short, blame the attempt furthest over.

        No attempt is blamed if jobs have taken little beyond their requests, since then something
        else has filled the disk.
        """
        if cache.entries(self._attempt_dir.home):
            with contextlib.suppress(OSError):
                cache.Cache(self._attempt_dir, self._spec).evict_while(
                    lambda: bool(self._shortage())
                )
        if still := self._shortage():
            shortage = still
            home = self._attempt_dir.home
            excesses = list(disk_usage.excesses(home, still.directory, still.of_inodes))
            negligible = max(still.free, still.margin / 2, 0 if still.of_inodes else _FULL_BYTES)
            if sum(max(0, each.amount) for each in excesses) > negligible:
                worst = max(excesses)
                last = last._replace(
                    culprit=worst.attempt, blamed_at=time.monotonic(), used=worst.used
                )
        return last._replace(boot=processes.boot_id(), at=time.monotonic(), free=shortage.free)

    @contextlib.contextmanager
    def _locked(self, wait: bool) -> Iterator[int]:
        record = os.open(self._attempt_dir.home / _RECORD, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(record, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            yield record
        finally:
            os.close(record)


def _read(record: int) -> Measurement:
    with contextlib.suppress(ValueError, TypeError):
        measurement = Measurement(*json.loads(os.pread(record, _RECORD_SIZE, 0)))
        if measurement.boot == processes.boot_id():
            return measurement
    return Measurement()
