"""Passes the directory of a forgotten attempt on to the next attempt.

Creating and deleting a directory and its small files is a third of all that a worker spends on a
short attempt, and moving the directory costs far less. A spare record is called NAME.new, which
nothing reads, and which the first write of NAME overwrites.

home/spare/N   the directory of one attempt
"""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from pathlib import Path

from .base.attempt_dir import AttemptDir
from .base.scratch import SPARE_SCRATCH
from .base.walking import remove_tree
from .protocol import STREAMS

MAX_WAIT = 1.0
"""The seconds for which a directory is kept. It still holds its last attempt's spec."""

_KEPT = {"control", "pulse", "order.json", "process.json", SPARE_SCRATCH}
_RECORDS = {"started", "result.json"}
_DELETED = {"entry.json", *STREAMS}
"""An `exec` or an `attach` that had one of these open must not read the next attempt's."""


class SpareDirectories:
    """The directories that wait for an attempt."""

    def __init__(self, home: Path) -> None:
        self._directory = f"{home}/spare"
        self._numbers = itertools.count()
        self._spares: list[tuple[float, str]] = []
        """Since when each directory has waited, and its path. The oldest comes first."""
        self._as_new: object = None
        remove_tree(self._directory)
        with contextlib.suppress(OSError):
            os.mkdir(self._directory)
            self._as_new = _attributes(self._directory)

    def keep(self, attempt_dir: AttemptDir) -> bool:
        """Keep the directory of an attempt whose supervisor has finished, and return True.

        A directory is not kept if it holds more than a plain process leaves, or if the job has
        changed its attributes or those of its scratch directories.
        """
        try:
            names = set(os.listdir(attempt_dir.file("")))
            if names - _KEPT - _RECORDS - _DELETED:
                return False
            inner = (SPARE_SCRATCH, f"{SPARE_SCRATCH}/home") if SPARE_SCRATCH in names else ()
            if any(_attributes(attempt_dir.file(name)) != self._as_new for name in (".", *inner)):
                return False
            for name in names & _DELETED:
                os.unlink(attempt_dir.file(name))
            for name in names & _RECORDS:
                os.rename(attempt_dir.file(name), attempt_dir.file(f"{name}.new"))
            spare = f"{self._directory}/{next(self._numbers)}"
            os.rename(attempt_dir.file(""), spare)
        except OSError:
            return False
        self._spares.append((time.monotonic(), spare))
        return True

    def make(self, attempt_dir: AttemptDir) -> None:
        """Create a new attempt's directory, from a spare one if there is any."""
        if self._spares:
            _, spare = self._spares.pop()
            with contextlib.suppress(FileNotFoundError):
                os.rename(spare, attempt_dir.file(""))
                return
        os.mkdir(attempt_dir.file(""))

    def trim(self) -> None:
        """Delete the directories that no attempt has needed within `MAX_WAIT`."""
        while self._spares and self._spares[0][0] + MAX_WAIT < time.monotonic():
            _, spare = self._spares.pop(0)
            remove_tree(spare)


def _attributes(path: str) -> object:
    """Return a file's type, mode, owner and extended attributes, which include its ACLs."""
    status = os.lstat(path)
    extended = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return status.st_mode, status.st_uid, status.st_gid, extended
