"""The directories `scratch` and `scratch/home` of a plain process that has no data.

If the process leaves them empty, they are set aside for the attempt that gets its
attempt's directory next; see `spare_directories.py`.
"""

from __future__ import annotations

import contextlib
import os

from .attempt_dir import AttemptDir

HOME = "scratch/home"
SPARE_SCRATCH = "scratch.new"


def make_home(attempt_dir: AttemptDir) -> None:
    """Make sure that the attempt has a home directory."""
    for name in "scratch", HOME:
        with contextlib.suppress(FileExistsError):
            os.mkdir(attempt_dir.file(name))


def take_spare(attempt_dir: AttemptDir) -> bool:
    """Put the directories that were set aside into use, and return whether there were any."""
    try:
        os.rename(attempt_dir.file(SPARE_SCRATCH), attempt_dir.file("scratch"))
    except OSError:
        return False
    return True


def set_aside(attempt_dir: AttemptDir) -> bool:
    """Set the directories aside, and return True, if the job has left nothing in them."""
    scratch = attempt_dir.file("scratch")
    try:
        if os.listdir(attempt_dir.file(HOME)) or os.listdir(scratch) != ["home"]:
            return False
        os.rename(scratch, attempt_dir.file(SPARE_SCRATCH))
    except OSError:
        return False
    return True
