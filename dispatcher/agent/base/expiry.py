"""The time at which the worker expires, which is on disk so that supervisors need no dispatcher."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import NamedTuple

from .attempt_dir import read_file


class Expiry(NamedTuple):
    """The seconds until the worker expires, and how many of the last are for saving work."""

    left: float
    saving_time: float


def record(home: Path, expiry: Expiry) -> None:
    """Store the expiry by this machine's clock, which need not agree with the dispatcher's."""
    draft = home / "expiry.new"
    draft.write_text(f"{time.time() + expiry.left} {expiry.saving_time}")
    os.replace(draft, home / "expiry")


def read(home: Path) -> Expiry | None:
    """Return the worker's expiry as of now, or None if it has none."""
    try:
        at, saving_time = map(float, read_file(f"{home}/expiry").split())
    except (OSError, ValueError):
        return None
    return Expiry(at - time.time(), saving_time)
