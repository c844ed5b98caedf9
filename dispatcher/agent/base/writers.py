"""Finds the files that a job's processes have open for writing."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Optional

from . import processes
from .attempt_dir import read_file


class Writer(NamedTuple):
    """One process, and what it may be writing."""

    files: Mapping[str, bool]
    """The paths that it has open or mapped for writing, as it sees them, and whether to append."""
    has_written: bool
    """False for a process such as `sleep`, which has only inherited its files."""
    dies_of_term: bool
    name: str | None

    @classmethod
    def of(cls, pid: int) -> Writer:
        """Read a process's state. Another user's process shows no files."""
        files = {}
        has_written = True
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(FileNotFoundError, IndexError):
                    details = read_file(f"/proc/{pid}/fdinfo/{descriptor}")
                    flags = int(details.partition(b"flags:")[2].split()[0], 8)
                    if flags & os.O_ACCMODE != os.O_RDONLY:
                        path = os.readlink(f"/proc/{pid}/fd/{descriptor}")
                        files[path] = bool(flags & os.O_APPEND)
            maps = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            mapped = [line.split(maxsplit=5)[-1] for line in maps if line.split()[1] == b"rw-s"]
            files.update(dict.fromkeys(map(os.fsdecode, mapped), False))
            has_written = bool(mapped) or b"wchar: 0\n" not in read_file(f"/proc/{pid}/io")
        return cls(
            files, has_written, processes.dies_of_signal(pid, signal.SIGTERM), processes.name(pid)
        )

    def holds(self, names: Collection[str]) -> dict[str, bool]:
        """Return those of a directory's `names` that it has open, and whether as a log.

        A container has the directory at a path of its own, so only the ends of paths are compared.
        """
        held = {}
        for path, only_appends in self.files.items():
            parts = path.split("/")
            for name in ("/".join(parts[start:]) for start in range(1, len(parts))):
                if name in names:
                    held[name] = only_appends or self.name == "tee"
        return held


ListWriters = Callable[[], Optional[list[Writer]]]
"""A function that returns a step's processes, or None if they cannot be listed."""


def below(ancestor: int) -> list[Writer]:
    """Return every process below `ancestor`."""
    return [Writer.of(pid) for pid in processes.descendants(ancestor)]


def are_hidden(pids: Iterable[int]) -> bool:
    """Return whether the open files of any of the processes are closed to this user."""
    for pid in pids:
        try:
            os.readlink(f"/proc/{pid}/cwd")
        except PermissionError:
            return True
        except OSError:
            pass
    return False
