"""Tells the files that were at an output's path before the job began from those that it wrote.

An image may ship demo results, and a project may hold those of an earlier run.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import posixpath
import stat
from collections.abc import Mapping
from typing import NamedTuple

from ..base import safe_files
from ..base.failures import Failure
from ..base.safe_files import CancelCheck, SafePath
from ..spec import PROJECT_PATH, Data
from .layout import split_pattern
from .output_search import find_output
from .uploads import content_stamp
from .view import JobView, is_within


class PlacedFile(NamedTuple):
    """A file or link that an input has put in place."""

    is_of_project: bool
    chunks: tuple[tuple[str, int], ...] | None = None
    """The SHA-256 and size of each of its chunks, if it is a file that was uploaded."""


class _OldFile(NamedTuple):
    """One file as it was before the job."""

    stamp: list[int]
    ctime: int
    checksum: int
    chunks: tuple[tuple[str, int], ...] | None


class OldFiles(NamedTuple):
    """The files that one output has before the job starts."""

    by_name: dict[str, _OldFile]
    are_left_out: bool
    """Whether those that the job does not change are left out, as in a job with a project."""

    def without_unchanged(
        self, entries: dict[str, SafePath], check: CancelCheck
    ) -> dict[str, SafePath]:
        """Return the output's entries that are to be uploaded."""
        if not self.are_left_out:
            return entries
        return {
            name: path
            for name, path in entries.items()
            if name not in self.by_name or _has_changed(path, self.by_name[name], check)
        }

    def is_all_of(self, stamps: dict[str, list[int]]) -> bool:
        """Return whether the files to upload, given by their stamps, hold nothing new."""
        if self.are_left_out:
            return not stamps
        return stamps == {name: old.stamp for name, old in self.by_name.items()}


def _has_changed(path: SafePath, old: _OldFile, check: CancelCheck) -> bool:
    status = path.status()
    if not status or content_stamp(status) != old.stamp:
        return True
    if safe_files.checksum_unless_times_suffice(path, status) != old.checksum:
        return True
    if status.st_ctime_ns == old.ctime or old.chunks is None:
        return False
    # Either its owner has changed, or its content has by way of something like `cp -p`.
    offset = 0
    with path.open() as file:
        for digest, size in old.chunks:
            found = b"".join(safe_files.chunks(file, offset, size, check))
            if hashlib.sha256(found).hexdigest() != digest:
                return True
            offset += size
    return False


def find_old_files(
    view: JobView, data: Data, placed: Mapping[str, PlacedFile], check: CancelCheck
) -> dict[str, OldFiles]:
    """Return the outputs that have old files, by path. `placed` is by absolute path.

    The job is meant to pass on an output that lies within an input, so that input's own files do
    not count as old there.
    """
    paths = [each["path"] for each in data["inputs"]]
    has_project = PROJECT_PATH in paths
    inputs = [view.absolute(path) for path in paths if path != PROJECT_PATH]
    found = {}
    for output in data["outputs"]:
        is_passed_on = any(is_within(view.absolute(output["path"]), each) for each in inputs)
        if not has_project and (output["optional"] or is_passed_on):
            continue
        start = view.absolute(split_pattern(output)[0])
        files = {}
        with contextlib.suppress(Failure, OSError):
            for name, entry in find_output(view, output, check, lenient=True).entries.items():
                path = posixpath.normpath(posixpath.join(start, name))
                status = entry.status()
                if is_passed_on and _is_from_input(path, placed):
                    continue
                if status and stat.S_ISREG(status.st_mode):
                    files[name] = _old_file(entry, status, placed.get(path))
        if files:
            found[output["path"]] = OldFiles(files, has_project)
    return found


def _old_file(path: SafePath, status: os.stat_result, placed: PlacedFile | None) -> _OldFile:
    checksum = safe_files.checksum_unless_times_suffice(path, status)
    chunks = placed.chunks if placed else None
    return _OldFile(content_stamp(status), status.st_ctime_ns, checksum, chunks)


def _is_from_input(path: str, placed: Mapping[str, PlacedFile]) -> bool:
    """Return whether an input other than the project gave the file, or a link that leads to it."""
    while path not in placed and path != posixpath.dirname(path):
        path = posixpath.dirname(path)
    return path in placed and not placed[path].is_of_project
