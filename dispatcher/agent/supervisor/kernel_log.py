"""Reads the OOM kills that the kernel logs, which most systems let only root see."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from typing import NamedTuple

_KERNEL_LOG = "/dev/kmsg"
_KILL = re.compile(r"(?:,oom_memcg=(.*))?,task_memcg=(.*),task=.*,pid=(\d+)")


class LoggedKill(NamedTuple):
    """An OOM kill in the kernel's log, with its victim's cgroup and pid."""

    cgroup: str
    pid: int
    full_cgroup: str
    """The cgroup that reached its limit, or "" if the whole machine ran out of memory."""


@functools.cache
def _opened(path: str) -> int | None:
    """Return a descriptor for the life of the process, or None if this user may not read there."""
    try:
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None


class KernelLog:
    """The kernel's log from now on. Instances share a descriptor, so read only the newest.

    Records are told apart by their position, since the log's clock drifts from every other clock.
    """

    def __init__(self) -> None:
        self._kills: list[LoggedKill] = []
        self._file = _opened(_KERNEL_LOG)
        if self._file is not None:
            with contextlib.suppress(OSError):
                os.lseek(self._file, 0, os.SEEK_END)

    def kills(self) -> list[LoggedKill]:
        """Return the kills so far. The kernel describes only ten kills in five seconds."""
        while record := self._next_record():
            if found := _KILL.search(record):
                self._kills.append(LoggedKill(found[2], int(found[3]), found[1] or ""))
        return self._kills

    def _next_record(self) -> str:
        while self._file is not None:
            try:
                return os.read(self._file, 8192).decode(errors="replace")
            except BrokenPipeError:
                continue  # Records were overwritten. The next read gives the oldest that is left.
            except OSError:
                break
        return ""
