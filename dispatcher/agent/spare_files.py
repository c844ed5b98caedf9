"""Passes the small files of a forgotten attempt on to the next one.

Creating and deleting those files is a third of all that a worker spends on a short attempt, and
moving them costs far less. A spare record arrives as NAME.new, which nothing reads, and which the
first write of NAME overwrites.

home/spare/N.NAME   the files of one attempt
"""

from __future__ import annotations

import contextlib
import itertools
import os
from pathlib import Path

from .base.attempt_dir import AttemptDir
from .base.walking import remove_tree

_RECORDS = "order.json", "started", "process.json", "result.json"
"""Not `entry.json`: an `exec` that had it open could read the next attempt's, and enter that."""
_NAMES = {"control": "control", "pulse": "pulse"} | {name: f"{name}.new" for name in _RECORDS}
"""Each file's name when it is taken, and when it is given."""


class SpareFiles:
    """The sets of files that wait for an attempt. They still hold old specs, so none waits long."""

    def __init__(self, home: Path) -> None:
        self._directory = f"{home}/spare"
        self._numbers = itertools.count()
        self._sets: list[int] = []
        remove_tree(self._directory)
        with contextlib.suppress(OSError):
            os.mkdir(self._directory)

    def take_from(self, attempt_dir: AttemptDir) -> None:
        """Keep the files of an attempt whose supervisor has finished, and so has closed them."""
        number = next(self._numbers)
        for name in _NAMES:
            _move(attempt_dir.file(name), f"{self._directory}/{number}.{name}")
        self._sets.append(number)

    def give_to(self, attempt_dir: AttemptDir) -> None:
        """Move a set of files, if there is one, into a new attempt's directory."""
        if self._sets:
            number = self._sets.pop()
            for name, new_name in _NAMES.items():
                _move(f"{self._directory}/{number}.{name}", attempt_dir.file(new_name))

    def clear(self) -> None:
        """Delete the files that no attempt has needed."""
        while self._sets:
            number = self._sets.pop()
            for name in _NAMES:
                with contextlib.suppress(OSError):
                    os.unlink(f"{self._directory}/{number}.{name}")


def _move(source: str, target: str) -> None:
    with contextlib.suppress(OSError):  # An attempt makes whichever files it has not been given.
        os.rename(source, target)
