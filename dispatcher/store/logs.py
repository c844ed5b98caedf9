"""Where attempts' output is kept, so that it outlives the worker."""

import os
from pathlib import Path
from typing import Protocol

STREAMS = ("stdout", "stderr")


class LogStorage(Protocol):
    """Its methods may block."""

    def size(self, attempt: str, stream: str) -> int: ...

    def read(self, attempt: str, stream: str, offset: int, limit: int) -> bytes: ...

    def write(self, attempt: str, stream: str, offset: int, data: bytes) -> None:
        """Writing the same bytes again is harmless."""

    def seal(self, attempt: str) -> None:
        """Makes the logs durable. After this the worker may delete its copy."""

    def last_output_at(self, attempt: str) -> float | None: ...


class LogFiles:
    """One file per attempt and stream, made when the first byte comes."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def _path(self, attempt: str, stream: str) -> Path:
        # The start of an id is its time, so this makes a folder about every ten hours.
        return self._directory / attempt[2:6] / f"{attempt}.{stream}"

    def _stat(self, attempt: str, stream: str) -> os.stat_result | None:
        try:
            return self._path(attempt, stream).stat()
        except FileNotFoundError:
            return None

    def size(self, attempt: str, stream: str) -> int:
        stat = self._stat(attempt, stream)
        return stat.st_size if stat else 0

    def read(self, attempt: str, stream: str, offset: int, limit: int) -> bytes:
        if offset >= self.size(attempt, stream):
            return b""
        with self._path(attempt, stream).open("rb") as file:
            file.seek(offset)
            return file.read(limit)

    def write(self, attempt: str, stream: str, offset: int, data: bytes) -> None:
        path = self._path(attempt, stream)
        self._directory.mkdir(mode=0o700, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(data)

    def seal(self, attempt: str) -> None:
        files = [self._path(attempt, stream) for stream in STREAMS if self.size(attempt, stream)]
        for path in [*files, files[0].parent, self._directory] if files else ():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def last_output_at(self, attempt: str) -> float | None:
        stats = (self._stat(attempt, stream) for stream in STREAMS)
        return max((stat.st_mtime for stat in stats if stat), default=None)
