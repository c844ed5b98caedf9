"""One stream of an attempt's output on disk, on the worker and in the store alike.

Past its cap a log keeps its head and its latest part. Offsets always count every byte that was
ever written, so a copy can resume anywhere, and what was dropped shows as a gap.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from .attempt_dir import sync

TAIL = ".tail"
"""The suffix of the directory that holds the pieces after a log's head."""

_TAIL_PIECES = 8
"""How many pieces the tail has.

The tail is dropped a piece at a time, so it holds at least seven eighths of its half of the cap.
"""


class LogFile:
    """A capped log: a head file, and a directory of tail pieces named by their offsets.

    One process may write while others read.
    """

    def __init__(self, path: Path) -> None:
        self._head = path
        self._tail = path.with_name(f"{path.name}{TAIL}")

    def pieces(self) -> list[tuple[int, Path]]:
        """Return the offset and the path of each piece, head first. A file may be missing."""
        try:
            starts = sorted(map(int, os.listdir(self._tail)))
        except FileNotFoundError:
            starts = []
        return [(0, self._head), *((start, self._tail / str(start)) for start in starts)]

    def sync(self) -> None:
        """Make the log survive a power failure."""
        sync(*(path for _, path in self.pieces()), self._tail)

    def size(self) -> int:
        """Return the offset of the log's end, which counts dropped bytes too."""
        while True:
            start, path = self.pieces()[-1]
            try:
                return start + path.stat().st_size
            except FileNotFoundError:
                if not start:
                    return 0

    def read(self, offset: int, limit: int) -> tuple[int, bytes]:
        """Return the first kept bytes at or after `offset`, with the offset they start at."""
        pieces = self.pieces()
        first = sum(start <= offset for start, _ in pieces) - 1
        for start, path in pieces[first:]:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(max(0, offset - start))
                if data := file.read(limit):
                    return max(offset, start), data
        return offset, b""

    def write(self, offset: int, data: bytes, cap: int) -> None:
        """Write `data` at `offset`, keeping within `cap`. Bytes before the end are ignored."""
        end = self.size()
        data = data[max(0, end - offset) :]
        offset = max(offset, end)
        start, path = self.pieces()[-1]
        while data:
            piece_size = cap // 2 // _TAIL_PIECES if start else cap // 2
            space = start + piece_size - offset
            if space <= 0 or offset > end:
                path = self._new_piece(offset)
                start = end = offset
                continue
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
                offset += file.write(data[:space])
            end = offset
            data = data[space:]

    def _new_piece(self, start: int) -> Path:
        self._tail.mkdir(exist_ok=True)
        if tail := self.pieces()[1:]:
            _, last = tail[-1]
            # A full disk may have left an empty piece, which must not push data out.
            if not last.stat().st_size:
                last.unlink()
        path = self._tail / str(start)
        path.touch(0o600)
        for _, old in self.pieces()[1:-_TAIL_PIECES]:
            old.unlink()
        return path

    def kept(self) -> int:
        """Return how many bytes the log holds on disk."""
        total = 0
        for _, path in self.pieces():
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    def trim(self, cap: int) -> None:
        """Shrink the log to what it would hold with this cap. Only its writer may call this."""
        end = self.size()
        older = self.pieces()[1:]
        if end <= cap:
            return
        start = end - cap // 2
        needed = [path for at, path in older if at >= start]
        # The piece that holds the new start is cut there. After a gap there is no such piece.
        first, data = self.read(start, 1)
        if data and first == start and self._tail / str(start) not in needed:
            until = min((at for at, _ in older if at > start), default=end)
            needed.append(self._copy_as_piece(start, until))
        for _, path in older:
            if path not in needed:
                path.unlink()
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self._head, min(cap // 2, self._head.stat().st_size))

    def _copy_as_piece(self, start: int, end: int) -> Path:
        """Copy a range into a new piece, atomically, so that no reader sees the log shrink."""
        temporary = self._head.with_name(f"{self._head.name}.new")
        self._tail.mkdir(exist_ok=True)
        try:
            with open(
                os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb"
            ) as file:
                while (offset := start + file.tell()) < end:
                    at, data = self.read(offset, min(2**20, end - offset))
                    if at != offset or not data:
                        break
                    file.write(data)
            return temporary.replace(self._tail / str(start))
        finally:
            temporary.unlink(missing_ok=True)

    def remove(self) -> None:
        """Delete the log's files."""
        for _, path in self.pieces():
            path.unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            self._tail.rmdir()
