"""Walks and removes trees that jobs have made, however deep they are and whatever they hold.

`os.walk` and `shutil.rmtree` recurse for each level, and use paths, which Linux limits to 4,096
bytes. This module holds one directory open at a time, and follows no symlink.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class WalkEntry(NamedTuple):
    """One file, link or directory that `walk` has found."""

    parent: int
    """A descriptor of the entry's directory, which is valid until the walk moves on."""
    name: str
    status: os.stat_result

    @property
    def is_directory(self) -> bool:
        """Whether the entry is a directory, and not a symlink to one."""
        return stat.S_ISDIR(self.status.st_mode)

    def chmod(self, mode: int) -> None:
        """Change the mode without following a symlink, even one that was just swapped in."""
        handle = os.open(self.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.parent)
        try:
            os.chmod(f"/proc/self/fd/{handle}", mode)
        finally:
            os.close(handle)


class _Level(NamedTuple):
    """A directory that the walk is inside, with what is needed to go back up from it."""

    name: str
    status: os.stat_result
    parent: os.stat_result
    remaining_siblings: list[str]


def walk(
    top: Path | str, entering: Callable[[WalkEntry], object] = lambda _: None
) -> Iterator[WalkEntry]:
    """Yield everything under `top` on its file system, each directory after its contents.

    `entering` is called before each directory is opened. A directory that cannot be opened is
    treated as empty.
    """
    above, name = os.path.split(top)
    try:
        current = os.open(above, os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return
    names = [name]
    levels: list[_Level] = []
    try:
        while names or levels:
            if not names:
                level = levels.pop()
                outer = _step_up(current, level.parent)
                if outer is None:
                    return
                os.close(current)
                current = outer
                names = level.remaining_siblings
                yield WalkEntry(current, level.name, level.status)
                continue
            name = names.pop()
            try:
                entry = WalkEntry(current, name, os.lstat(name, dir_fd=current))
            except OSError:
                continue
            if levels and entry.is_directory and entry.status.st_dev != levels[0].status.st_dev:
                continue
            inner = _step_down(entry, entering) if entry.is_directory else None
            if inner:
                levels.append(_Level(name, entry.status, os.fstat(current), names))
                os.close(current)
                current, names = inner
            else:
                yield entry
    finally:
        os.close(current)


def _step_down(
    directory: WalkEntry, entering: Callable[[WalkEntry], object]
) -> tuple[int, list[str]] | None:
    """Open a directory, and return its descriptor and its names, or None if that fails."""
    with contextlib.suppress(OSError):
        entering(directory)
    with contextlib.suppress(OSError):
        inner = os.open(directory.name, _DIRECTORY, dir_fd=directory.parent)
        try:
            os.stat("..", dir_fd=inner)  # Make sure that there is a way back up.
            return inner, os.listdir(inner)
        except OSError:
            os.close(inner)
    return None


def _step_up(current: int, expected: os.stat_result) -> int | None:
    """Open the parent directory, or return None if the current one has been moved meanwhile."""
    with contextlib.suppress(OSError):
        outer = os.open("..", os.O_PATH | os.O_DIRECTORY, dir_fd=current)
        if os.path.samestat(os.fstat(outer), expected):
            return outer
        os.close(outer)
    return None


def _make_accessible(directory: WalkEntry) -> None:
    if directory.status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
        directory.chmod(stat.S_IRWXU)


def remove_tree(path: Path | str) -> None:
    """Remove as much of a tree as possible, including directories that a job made read-only."""
    with contextlib.suppress(OSError):
        os.rmdir(path)  # An empty directory needs no walk.
        return
    for entry in walk(path, _make_accessible):
        with contextlib.suppress(OSError):
            if entry.is_directory:
                os.rmdir(entry.name, dir_fd=entry.parent)
            else:
                os.unlink(entry.name, dir_fd=entry.parent)
