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
from pathlib import Path

from .base.attempt_dir import AttemptDir
from .base.scratch import SPARE_SCRATCH
from .base.walking import remove_tree
from .protocol import STREAMS

_KEPT = {"control", "pulse", "order.json", SPARE_SCRATCH}
_RECORDS = {"started", "process.json", "result.json"}
_DELETED = {"entry.json", *STREAMS}
"""An `exec` or an `attach` that had one of these open must not read the next attempt's."""


class SpareDirectories:
    """The directories that wait for an attempt. They still hold old specs, so none waits long."""

    def __init__(self, home: Path) -> None:
        self._directory = f"{home}/spare"
        self._numbers = itertools.count()
        self._spares: list[str] = []
        remove_tree(self._directory)
        with contextlib.suppress(OSError):
            os.mkdir(self._directory)

    def keep(self, attempt_dir: AttemptDir) -> bool:
        """Keep the directory of an attempt whose supervisor has finished, and return True.

        A directory that holds more than a plain process leaves is not kept.
        """
        try:
            names = set(os.listdir(attempt_dir.path)) - _KEPT
            if names - _RECORDS - _DELETED:
                return False
            for name in names & _DELETED:
                os.unlink(attempt_dir.file(name))
            for name in names & _RECORDS:
                os.rename(attempt_dir.file(name), attempt_dir.file(f"{name}.new"))
            spare = f"{self._directory}/{next(self._numbers)}"
            os.rename(attempt_dir.path, spare)
        except OSError:
            return False
        self._spares.append(spare)
        return True

    def make(self, attempt_dir: AttemptDir) -> None:
        """Create a new attempt's directory, from a spare one if there is any."""
        if self._spares:
            with contextlib.suppress(FileNotFoundError):
                os.rename(self._spares.pop(), attempt_dir.path)
                return
        os.mkdir(attempt_dir.path)

    def clear(self) -> None:
        """Delete the directories that no attempt has needed."""
        while self._spares:
            remove_tree(self._spares.pop())
