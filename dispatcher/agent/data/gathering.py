"""Finds the files that make up an output, among whatever a job has left behind."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import posixpath
import stat
from collections.abc import Iterator
from typing import NamedTuple

from ..questions import MOST_FILES
from .failures import Failure, printable
from .layout import split_pattern
from .tree import Check, Spot
from .view import View

TOO_MANY = f"the outputs have more than {MOST_FILES:,} files; pack them into an archive"
_MOST_VISITS = 20 * MOST_FILES
"""A few symlinks can make endless ways through directories that hold no file."""
_LONGEST_NAME = 4096


class _Entry(NamedTuple):
    name: str
    """Below the output."""
    real: str
    status: os.stat_result


class Gathering:
    """One search for one output."""

    def __init__(self, view: View, path: str, check: Check) -> None:
        self._view = view
        self._start, self._wildcards = split_pattern(path)
        self._check = check
        self._visits = 0

    def files(self) -> dict[str, Spot] | None:
        """By name. None if the output is missing, which an empty directory is not."""
        real = self._view.resolve(self._start)
        if not (status := self._view.spot(real).status()):
            return None
        if self._view.is_withheld(real, status):
            raise Failure("it is a secret")
        files: dict[str, Spot] = {}
        present = False
        for match in self._matches(_Entry("", real, status)):
            present = True
            self._take_whole(match, files)
        return files if present else None

    def _matches(self, start: _Entry) -> Iterator[_Entry]:
        todo = [(start, self._wildcards)]
        while todo:
            entry, wildcards = todo.pop()
            if not wildcards:
                if followed := self._follow(entry):
                    yield followed
            elif directory := self._as_directory(entry):
                first, *rest = wildcards
                for child in self._children(directory):
                    if child.name.rpartition("/")[2].startswith(".") and not first.startswith("."):
                        continue
                    if first == "**" and rest:
                        # As in a shell, it does not descend through symlinks.
                        todo += [(child, wildcards)] if stat.S_ISDIR(child.status.st_mode) else []
                    elif fnmatch.fnmatchcase(child.name.rpartition("/")[2], first):
                        todo.append((child, rest))
                if first == "**" and rest:
                    todo.append((directory, rest))

    def _as_directory(self, entry: _Entry) -> _Entry | None:
        """A wildcard on the way passes over links that lead elsewhere, as it does over files."""
        with contextlib.suppress(Failure):
            if (followed := self._follow(entry)) and stat.S_ISDIR(followed.status.st_mode):
                return followed
        return None

    def _take_whole(self, top: _Entry, files: dict[str, Spot]) -> None:
        todo: list[tuple[_Entry, tuple[str, ...]]] = [(top, ())]
        while todo:
            found, above = todo.pop()
            if not (entry := self._follow(found)):
                continue
            if printable(entry.name) != entry.name:
                raise self._fault(entry, "its name is not UTF-8; rename it")
            if stat.S_ISREG(entry.status.st_mode):
                files[entry.name] = self._view.spot(entry.real)
            elif not stat.S_ISDIR(entry.status.st_mode):
                raise self._fault(entry, "it is a FIFO, a socket or a device; remove it")
            elif entry.real in above:
                raise self._fault(entry, "it is a loop of symlinks")
            else:
                way = (*above, entry.real)
                todo += [(child, way) for child in reversed(self._children(entry))]
            if len(files) > MOST_FILES:
                raise Failure(TOO_MANY)

    def _children(self, directory: _Entry) -> list[_Entry]:
        self._check()
        if len(directory.name) > _LONGEST_NAME:
            raise Failure("its directories are nested too deeply")
        children = [
            _Entry(posixpath.join(directory.name, n), posixpath.join(directory.real, n), status)
            for n, status in self._view.spot(directory.real).entries()
        ]
        self._visits += len(children)
        if self._visits > _MOST_VISITS:
            raise Failure(TOO_MANY)
        return [child for child in children if not self._view.is_withheld(child.real, child.status)]

    def _follow(self, entry: _Entry) -> _Entry | None:
        """None for a link to a secret."""
        if not stat.S_ISLNK(entry.status.st_mode):
            return entry
        try:
            real = self._view.resolve(entry.real)
            status = self._view.spot(real).status()
        except Failure as failure:
            raise self._fault(entry, str(failure)) from None
        if not status:
            raise self._fault(entry, f"it is a symlink to {real}, which is not there")
        return None if self._view.is_withheld(real, status) else _Entry(entry.name, real, status)

    def _fault(self, entry: _Entry, why: str) -> Failure:
        path = posixpath.normpath(posixpath.join(self._start, entry.name))
        return Failure(f"{path}: {why}" if entry.name else why)
