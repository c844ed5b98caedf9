"""Finds the files that make up an output, among everything that a job has left behind."""

from __future__ import annotations

import fnmatch
import os
import posixpath
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..base.failures import Failure, describe_error, printable
from ..base.safe_files import CancelCheck, SafePath
from ..rpc import MAX_FILES
from ..spec import Output
from .globs import Glob, States
from .layout import split_pattern, uses_nextflow_syntax
from .view import JobView, is_within

TOO_MANY_FILES = f"the outputs have more than {MAX_FILES:,} files; pack them into an archive"
_MAX_VISITS = 20 * MAX_FILES
"""Entries that one search may look at. A few symlinks can make endless paths that hold no file."""
_MAX_NAME_LENGTH = 4096


class _Entry(NamedTuple):
    """A file, directory or symlink that the search has reached."""

    name: str
    """The path relative to the start of the search."""
    real: str
    """The absolute path as the job sees it, with symlinks on the way resolved."""
    status: os.stat_result


@dataclass
class FoundOutput:
    """The result of searching for one output. `is_present` says whether anything matched."""

    is_present: bool = False
    entries: dict[str, SafePath] = field(default_factory=dict)
    """The output's files and empty directories, by name."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason, by path, for skipping each thing that is no result, such as a FIFO."""
    errors: dict[str, str] = field(default_factory=dict)
    """The reason, by path, why each real result cannot be uploaded."""


def find_output(view: JobView, output: Output, check: CancelCheck, lenient: bool) -> FoundOutput:
    """Search the job's files for one output.

    An unreadable directory raises `PermissionError`, or if `lenient`, is listed in `errors`.
    """
    kind = _NextflowSearch if uses_nextflow_syntax(output) else _ShellSearch
    return kind(view, output, check, lenient).search()


class _ShellSearch:
    """One search for one output, with a shell's wildcard rules."""

    def __init__(self, view: JobView, output: Output, check: CancelCheck, lenient: bool) -> None:
        self._view = view
        self._lenient = lenient
        self._found = FoundOutput()
        self._start, self._wildcards = split_pattern(output)
        self._check = check
        self._visits = 0

    def search(self) -> FoundOutput:
        """Collect every match, with all that it contains. Raises `Failure` for a secret."""
        real = self._view.resolve(self._start)
        if not (status := self._view.safe_path(real).status()):
            return self._found
        if self._view.is_private(real, status):
            raise Failure("it is a secret")
        for match in self._matches(_Entry("", real, status)):
            self._found.is_present = True
            self._add_tree(match)
        return self._found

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
                        # As in a shell, ** does not descend through symlinks.
                        if stat.S_ISDIR(child.status.st_mode):
                            todo.append((child, wildcards))
                    elif fnmatch.fnmatchcase(child.name.rpartition("/")[2], first):
                        todo.append((child, rest))
                if first == "**" and rest:
                    todo.append((directory, rest))

    def _as_directory(self, entry: _Entry) -> _Entry | None:
        """Return the directory that `entry` is or links to, or None.

        A wildcard in the middle of a pattern skips links that leave the job's files, as it skips
        plain files.
        """
        followed = self._follow(entry, quietly=True)
        if not followed and "/." not in f"/{entry.name}":
            self._found.skipped[self._path(entry)] = "it is a symlink to none of the job's files"
        return followed if followed and stat.S_ISDIR(followed.status.st_mode) else None

    def _add_tree(self, top: _Entry) -> None:
        files = self._found.entries
        todo: list[tuple[_Entry, tuple[str, ...]]] = [(top, ())]
        while todo:
            found, above = todo.pop()
            if not (entry := self._follow(found)):
                continue
            if printable(entry.name) != entry.name:
                self._found.errors[self._path(entry)] = "its name is not UTF-8; rename it"
            elif stat.S_ISREG(entry.status.st_mode):
                files[entry.name] = self._view.safe_path(entry.real)
            elif not stat.S_ISDIR(entry.status.st_mode):
                self._skip_non_file(entry, "it is a FIFO, a socket or a device")
            elif self._is_loop(entry, above):
                self._skip_non_file(entry, "it is a loop of symlinks")
            else:
                ancestors = (*above, entry.real)
                children = self._children(entry)
                todo += [(child, ancestors) for child in reversed(children)]
                if all(map(self._is_unpublishable, children)) and not self._has_error(entry):
                    files[entry.name] = self._view.safe_path(entry.real)
            if len(files) > MAX_FILES:
                raise Failure(TOO_MANY_FILES)

    def _is_loop(self, directory: _Entry, above: tuple[str, ...]) -> bool:
        return directory.real in above

    def _is_unpublishable(self, entry: _Entry) -> bool:
        followed = self._follow(entry, quietly=True)
        mode = followed.status.st_mode if followed else 0
        return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))

    def _has_error(self, entry: _Entry) -> bool:
        return self._path(entry) in self._found.errors

    def _skip_non_file(self, entry: _Entry, why: str) -> None:
        if not entry.name:
            raise Failure(why)
        self._found.skipped[self._path(entry)] = why

    def _note_escaping_link(self, link: _Entry, why: str) -> None:
        self._found.skipped[self._path(link)] = why

    def _children(self, directory: _Entry) -> list[_Entry]:
        self._check()
        if len(directory.name) > _MAX_NAME_LENGTH:
            self._found.errors[self._path(directory)] = "its directories are nested too deeply"
            return []
        try:
            entries = self._view.safe_path(directory.real).entries()
        except PermissionError as error:
            if not self._lenient:
                raise
            self._found.errors[self._path(directory)] = describe_error(error)
            entries = []
        children = [
            _Entry(posixpath.join(directory.name, n), posixpath.join(directory.real, n), status)
            for n, status in entries
        ]
        self._visits += len(children)
        if self._visits > _MAX_VISITS:
            raise Failure(TOO_MANY_FILES)
        return [child for child in children if not self._view.is_private(child.real, child.status)]

    def _follow(self, entry: _Entry, quietly: bool = False) -> _Entry | None:
        """Return a symlink's target, or the entry itself if it is no link.

        Return None for a link to a secret, and for one that is broken or leaves the job's files.
        """
        if not stat.S_ISLNK(entry.status.st_mode):
            return entry
        try:
            real = self._view.resolve(entry.real)
            status = self._view.safe_path(real).status()
        except Failure as failure:
            if not quietly:
                self._note_escaping_link(entry, str(failure))
            return None
        if not status:
            if not quietly:
                self._skip_non_file(entry, f"it is a symlink to {real}, which is not there")
            return None
        return None if self._view.is_private(real, status) else _Entry(entry.name, real, status)

    def _path(self, entry: _Entry) -> str:
        return posixpath.normpath(posixpath.join(self._start, entry.name))


class _NextflowSearch(_ShellSearch):
    """A search that finds all that Nextflow could match, since Nextflow then matches again.

    Whatever the output's options, wildcards match hidden names and follow links to directories.
    FIFOs, loops and broken links are skipped silently, as Nextflow does.
    """

    def __init__(self, view: JobView, output: Output, check: CancelCheck, lenient: bool) -> None:
        super().__init__(view, output, check, lenient)
        self._real_start = view.resolve(self._start)

    def _matches(self, start: _Entry) -> Iterator[_Entry]:
        if not self._wildcards:
            yield start
            return
        if not stat.S_ISDIR(start.status.st_mode):
            return
        glob = Glob("/".join(self._wildcards))
        todo: list[tuple[_Entry, States, tuple[str, ...]]] = [(start, glob.start, (start.real,))]
        while todo:
            directory, before, ancestors = todo.pop()
            for child in self._children(directory):
                states = glob.read(before, posixpath.basename(child.name))
                if glob.matches(states):
                    if followed := self._follow(child):
                        yield followed
                elif within := glob.read(states, "/"):
                    inner = self._as_directory(child)
                    if inner and not self._is_loop(inner, ancestors):
                        todo.append((inner, within, (*ancestors, inner.real)))

    def _is_loop(self, directory: _Entry, above: tuple[str, ...]) -> bool:
        """Also count a link above the start as a loop, because Nextflow's walk begins up there."""
        leads_up = bool(above) and is_within(self._real_start, directory.real)
        return leads_up or directory.real in above

    def _skip_non_file(self, entry: _Entry, why: str) -> None:
        pass

    def _note_escaping_link(self, link: _Entry, why: str) -> None:
        """Record an error, because Nextflow would pass the file on without noticing it is missing.

        Hidden paths are exempt unless the pattern asks for them: tools leave such links there, and
        Nextflow does not usually look.
        """
        asked_for = any(wildcard.startswith(".") for wildcard in self._wildcards)
        if asked_for or "/." not in f"/{link.name}":
            self._found.errors[self._path(link)] = why
