"""The directories `scratch` and `scratch/home` of a plain process that has no data.

If the process leaves them as it found them, they are set aside for the attempt that gets its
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
    """Set the directories aside, and return True, if they are no different from new ones."""
    scratch = attempt_dir.file("scratch")
    home = attempt_dir.file(HOME)
    try:
        statuses = map(os.lstat, (attempt_dir.file(""), scratch, home))
        if len({(each.st_mode, each.st_uid, each.st_gid) for each in statuses}) > 1:
            return False
        if os.listdir(home) or os.listdir(scratch) != ["home"]:
            return False
        os.rename(scratch, attempt_dir.file(SPARE_SCRATCH))
    except OSError:
        return False
    return True
