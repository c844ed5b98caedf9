"""Hashes files' chunks, and remembers the hashes, so that an unchanged file is not read again."""

import contextlib
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from dispatcher.agent.base import file_times
from dispatcher.model.snapshots import CHUNK_SIZE
from dispatcher.model.units import MiB

_SETTLING_TIME = 2 * 10**9
"""The nanoseconds within which a file may change again and keep its times, as on FAT."""
_WORTH_SAVING = MiB
_READS = 3
_KEPT_FOR = 60 * 86400.0


class FileChanged(Exception):
    """A file changed while it was being read, so the snapshot must be taken again."""


def stamp(status: os.stat_result) -> str:
    """Return a value that differs once a file has been written. Nobody can set a ctime back."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "dispatcher", "hashes")


def forget_unused() -> None:
    """Delete what is remembered of paths that have not been submitted for a long time."""
    with contextlib.suppress(OSError):
        for file in _folder().iterdir():
            if file.stat().st_mtime < time.time() - _KEPT_FOR:
                file.unlink()


class Hashes:
    """The chunks' SHA-256s of the files at or below one path."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._file = _folder() / hashlib.sha256(bytes(top)).hexdigest()
        self._known: dict[str, list[str]] = {}
        with contextlib.suppress(OSError, ValueError):
            self._known = json.loads(self._file.read_bytes())
        self._current: dict[str, list[str]] = {}
        self._settled_before = time.time_ns() - _SETTLING_TIME
        self._bytes_read = 0

    def known(self, name: str, status: os.stat_result) -> str | None:
        """Return the file's joined SHA-256s, if it is unchanged since they were worked out."""
        known = self._known.get(name)
        if known is None or known[0] != stamp(status):
            return None
        self._current[name] = known
        return known[1]

    def read(self, name: str, advance: Callable[[int], object]) -> tuple[os.stat_result, str]:
        """Read the file as it is now, and return its status and its joined SHA-256s.

        One that changes meanwhile is read again. If it grows every time, as a log does, it is
        taken at the length that it had. Otherwise this raises `FileChanged`.
        """
        only_grows = True
        for _ in range(_READS):
            digests = []
            with (self._top / name).open("rb") as file:
                status = os.fstat(file.fileno())
                if file_times.may_be_dirty(status):
                    file_times.write_back(file.fileno())
                has_reliable_times = file_times.are_reliable(file.fileno())
                for offset in range(0, status.st_size, CHUNK_SIZE):
                    data = file.read(min(CHUNK_SIZE, status.st_size - offset))
                    digests.append(hashlib.sha256(data).hexdigest())
                    advance(len(data))
                after = os.fstat(file.fileno())
            self._bytes_read += status.st_size
            if stamp(after) == stamp(status):
                if has_reliable_times and status.st_ctime_ns < self._settled_before:
                    self._current[name] = [stamp(status), "".join(digests)]
                return status, "".join(digests)
            only_grows = only_grows and after.st_size > status.st_size
        if only_grows:
            return status, "".join(digests)
        raise FileChanged(self._top / name)

    def save(self) -> bool:
        """Remember the hashes if that spares more reading than it costs, and say if it did."""
        with contextlib.suppress(OSError):
            if self._bytes_read < _WORTH_SAVING:
                os.utime(self._file)
                return False
            _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=_folder(), delete=False) as file:
                file.write(json.dumps(self._current))
            os.replace(file.name, self._file)
            return True
        return False

    def forget(self) -> None:
        """Drop what is remembered, since it has proved wrong."""
        with contextlib.suppress(OSError):
            self._file.unlink()
