"""Splits a gang's checkpoint directory into one part for each rank, and joins the parts again.

A part is a tar file of what one rank has written, in this run or an earlier one. Its first member
is a note of two lists:

    carried     the members that the rank has not touched since they were restored
    dropped     the restored files that the rank has deleted, or has replaced for all

A member that one rank carries and another has dropped is not restored.
"""

from __future__ import annotations

import json
import posixpath
import stat
import tarfile
from collections.abc import Mapping
from typing import NamedTuple

from ..base.failures import Failure
from ..base.safe_files import CancelCheck, SafePath
from . import archives
from .checkpoint_directory import FileInfo, Scan

_NOTE = ".dispatcher-part.json"


class Part(NamedTuple):
    """What one rank contributes to a save."""

    items: list[FileInfo]
    carried: list[str]
    dropped: list[str]

    @property
    def is_empty(self) -> bool:
        """Whether a save loses nothing without this part. Directories alone do not count."""
        return not self.dropped and all(stat.S_ISDIR(item.mode) for item in self.items)

    def note(self) -> bytes:
        """Return the tar member with which the part's archive begins."""
        text = json.dumps({"carried": self.carried, "dropped": self.dropped}).encode()
        member = tarfile.TarInfo(_NOTE)
        member.size = len(text)
        return member.tobuf() + text + bytes(-len(text) % tarfile.BLOCKSIZE)


class _Archive(NamedTuple):
    """The table of contents of a part that has been downloaded."""

    is_directory: dict[str, bool]
    """Whether each member is a directory, by name, with a directory before its contents."""
    carried: set[str]
    dropped: set[str]
    start: int
    """The offset of the first member after the note."""


class Authorship:
    """Knows which files of one rank's checkpoint directory are that rank's to save."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._writers: dict[str, list[int]] = {}
        """For each name that was restored, the ranks whose parts had it."""
        self.at_start = Scan({}, set())
        """The directory as the job found it."""

    def restore(self, parts: Mapping[int, SafePath], top: SafePath, check: CancelCheck) -> None:
        """Unpack all ranks' parts. Of several versions, take this rank's or else the lowest's."""
        tables = {rank: _read_table(path) for rank, path in parts.items()}
        dropped = {name for table in tables.values() for name in table.dropped}
        ranks = sorted(parts, key=lambda rank: (rank != self._rank, rank))
        taken = {"": True}
        skipped = {rank: tables[rank].carried & dropped for rank in ranks}
        for rank in ranks:
            for name, is_directory in tables[rank].is_directory.items():
                if name in skipped[rank]:
                    continue
                self._writers.setdefault(name, []).append(rank)
                is_free = name not in taken or (is_directory and taken[name])
                if is_free and taken.get(posixpath.dirname(name)):
                    taken[name] = is_directory
                else:
                    skipped[rank].add(name)
        for rank in reversed(ranks):
            with open(str(parts[rank]), "rb") as stream:
                stream.seek(tables[rank].start)
                archives.unpack(stream, top, check, skipped[rank])
            parts[rank].discard()

    def part_of(self, now: Scan) -> Part:
        """Return this rank's part of the directory as it is `now`."""
        own: set[str] = set()
        written: set[str] = set()
        dropped = [name for name in self.at_start.items if name not in now.items]
        for name, item in now.items.items():
            # What the job's inputs or image have put there is the same on every rank.
            writers = self._writers.get(name, [0])
            old = self.at_start.items.get(name)
            if old and (old.stamp == item.stamp or stat.S_ISDIR(old.mode & item.mode)):
                if self._rank in writers:
                    _add_with_parents(own, name)
                continue
            _add_with_parents(written, name)
            if old and len(writers) == 1:
                dropped.append(name)
        items = [item for name, item in now.items.items() if name in own or name in written]
        return Part(items, sorted(own - written), sorted(dropped))


def _add_with_parents(names: set[str], name: str) -> None:
    while name and name not in names:
        names.add(name)
        name = posixpath.dirname(name)


def _read_table(path: SafePath) -> _Archive:
    try:
        with tarfile.open(str(path), "r:") as archive:
            first, *members = archive.getmembers()
            content = archive.extractfile(first)
            note = json.load(content) if content else {}
        start = first.offset_data + first.size + -first.size % tarfile.BLOCKSIZE
        kinds = {member.name: member.isdir() for member in members}
        return _Archive(kinds, set(note["carried"]), set(note["dropped"]), start)
    except (tarfile.TarError, ValueError, KeyError, TypeError) as error:
        raise Failure(f"its archive is damaged ({error})") from None
