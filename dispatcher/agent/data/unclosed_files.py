"""Tells whether a job has closed the files that it wrote, where the agent cannot take a lease.

A lease needs the file's owner. Under Docker that is the container's user, and often not the agent.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import posixpath
import struct
import threading
import time
import weakref
from collections.abc import Container, Iterator
from typing import NamedTuple

_LIBC = ctypes.CDLL(None)
_IN_MODIFY, _IN_ATTRIB, _IN_CLOSE_WRITE, _IN_MOVED_TO = 0x2, 0x4, 0x8, 0x80
_IN_Q_OVERFLOW, _IN_EXCL_UNLINK = 0x4000, 0x4000000
_EVENT = struct.Struct("iIII")
_CLOCK_TICK = 0.05
"""A file's mtime is at most this much earlier than the write that set it."""

Name = tuple[int, str]
"""The inotify watch of a directory, and a name in it."""


class _File(NamedTuple):
    """A file as a scan found it."""

    path: str
    inode: int
    stamp: tuple[int, ...]
    is_open: bool | None
    """None if it appeared without an event to tell, as in a directory that had no watch yet."""


class UnclosedFiles:
    """Compares each scan of some directories with the last, and with what inotify has reported."""

    def __init__(self, is_needed: bool) -> None:
        """A user has few inotify instances. Unless one `is_needed`, nothing is ever known."""
        self._inotify = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if is_needed else -1
        self._lock = threading.Lock()
        if self._inotify >= 0:
            weakref.finalize(self, os.close, self._inotify)
        self._watches: set[int] = set()
        self._watched_throughout: set[int] = set()
        """The directories for which no event has been missed since the last scan."""
        self._events: dict[Name, int] = {}
        """Each file's last write, close or rename since then, and any change of its attributes."""
        self._read_at = 0.0
        self._files: dict[Name, _File] = {}
        self._scanned: dict[Name, _File] = {}

    @contextlib.contextmanager
    def scanning(self) -> Iterator[None]:
        """Enclose one scan. The events are read first, so none is used before its change is seen.

        If the scan fails, its events are kept for the next.
        """
        with self._lock:
            self._read_events()
            self._scanned = {}
            yield
            self._files, self._events = self._scanned, {}
            self._watched_throughout = set(self._watches)

    def watch(self, directory: str) -> int:
        """Watch a directory before it is listed. Return its watch, or -1 if it cannot have one."""
        mask = _IN_MODIFY | _IN_ATTRIB | _IN_CLOSE_WRITE | _IN_MOVED_TO | _IN_EXCL_UNLINK
        watch: int = _LIBC.inotify_add_watch(self._inotify, os.fsencode(directory), mask)
        if watch >= 0:
            self._watches.add(watch)
        return watch

    def is_open(
        self, watch: int, path: str, status: os.stat_result, stamp: tuple[int, ...]
    ) -> bool | None:
        """Return whether the file may have changed with no close to follow.

        Return None if only its age can tell. A write through a memory map makes no event, and shows
        only in the stamp.
        """
        if watch < 0:
            return None
        name = watch, posixpath.basename(path)
        old = self._files.get(name)
        events = self._events.get(name, 0)
        if watch not in self._watched_throughout:
            is_open = None
        elif events & (_IN_MODIFY | _IN_CLOSE_WRITE | _IN_MOVED_TO):
            is_open = bool(events & _IN_MODIFY)
        elif not old or old.inode != status.st_ino:
            is_open = None
        elif stamp != old.stamp and not events & _IN_ATTRIB:
            is_open = True
        else:
            is_open = old.is_open
        self._scanned[name] = _File(path, status.st_ino, stamp, is_open)
        if is_open is not False:
            return True
        return None if status.st_mtime > self._read_at - _CLOCK_TICK else False

    def unknown(self) -> set[str]:
        """Return the paths that count as open only because no event has told of them."""
        with self._lock:
            return {file.path for file in self._files.values() if file.is_open is None}

    def mark_closed(self, paths: Container[str]) -> None:
        """Record that these `unknown` files were seen closed after the last scan."""
        with self._lock:
            for name, file in self._files.items():
                if file.is_open is None and file.path in paths:
                    self._files[name] = file._replace(is_open=False)

    def _read_events(self) -> None:
        self._read_at = time.time()
        with contextlib.suppress(OSError):
            while data := os.read(self._inotify, 2**16):
                offset = 0
                while offset < len(data):
                    watch, mask, _, length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + length
                    name = watch, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                    kept = -1 if mask & _IN_ATTRIB else _IN_ATTRIB
                    self._events[name] = self._events.get(name, 0) & kept | mask
                    if mask & _IN_Q_OVERFLOW:
                        self._watched_throughout = set()
