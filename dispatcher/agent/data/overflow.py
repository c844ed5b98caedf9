"""Lets other attempts allow for a pull that fills the worker's disk.

An image's size is unknown until it has been pulled. A pull that does not fit therefore keeps the
disk full until it gives up and evicts, and meanwhile every other write on that disk fails.

home/overflowed   the last attempt whose pull ran out of space; its mtime says when
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ..base.attempt_dir import AttemptDir, read_file

_RECORD = "overflowed"
_RECORD_SIZE = 512


def prepare(home: Path) -> None:
    """Create the record while there is space for it."""
    with contextlib.suppress(OSError), open(home / _RECORD, "ab") as record:
        record.write(b" " * (_RECORD_SIZE - record.tell()))


def note(attempt_dir: AttemptDir) -> None:
    """Record that this attempt's pull has just run out of space."""
    with contextlib.suppress(OSError), open(attempt_dir.home / _RECORD, "r+b") as record:
        record.write(attempt_dir.attempt.encode().ljust(_RECORD_SIZE))


def by_another_since(attempt_dir: AttemptDir, since: float) -> bool:
    """Return whether another attempt's pull has run out of space since that wall-clock time."""
    path = f"{attempt_dir.home}/{_RECORD}"
    try:
        culprit = read_file(path).decode().strip()
        return culprit not in ("", attempt_dir.attempt) and os.stat(path).st_mtime > since
    except OSError:
        return False
