"""Chooses which of a job's inputs and variables its setup sees.

Setup sees nothing else of the job, and all that it sees is in the key of its result. So a result is
never stale, and a change to any other file does not make setup run again.
"""

from __future__ import annotations

import codecs
import errno
import hashlib
import json
import os
import posixpath
import re
import stat
import tarfile
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ..base import safe_files
from ..base.failures import Failure, printable
from ..base.safe_files import CancelCheck
from ..data.view import JobView, is_within
from ..spec import Setup
from . import setup_words
from .setup_words import Mention

MAX_FILES = 100_000
MAX_BYTES = 4 * 2**30
"""The most that setup may see. Every job reads it all, to tell whether it has changed."""
_MAX_TEXT_BYTES = 2**20
"""The largest script or list that is searched for the names of further files."""
_MOST_NAMED = 5
_SCRIPT_START = re.compile(r"#!.*\b(ba|da|z)?sh\b")
_LIST_NAME = re.compile(r"\.(txt|in|pip|ya?ml)$|/requirements[^/]*$")


class SetupFiles:
    """The files and variables that one setup names, itself or through its scripts and lists."""

    def __init__(
        self, setup: Setup, view: JobView, input_paths: Sequence[str], check: CancelCheck
    ) -> None:
        """Choose from the inputs, which are all that `view` holds. Raises `Failure`."""
        self._view = view
        self._check = check
        self._inputs = set(map(view.absolute, input_paths))
        self._areas = set(self._inputs)
        """Where words count as paths. A directory such as /opt holds an input only by chance."""
        if not all(map(posixpath.isabs, input_paths)) or view.workdir != "/":
            self._areas.add(view.workdir)
        self._has_list = bool(setup["files"])
        self._chosen: dict[str, os.stat_result] = {}
        self._size = 0
        self._named: set[str] = set()
        self._opened: set[str] = set()
        self._searched: set[tuple[str, bool]] = set()
        self._variables = setup_words.variables_in(setup["run"])
        self._pending: list[Mention] = []
        for pattern in setup["files"]:
            if not (paths := self._matches(view.absolute(pattern))):
                raise Failure(f"setup.files names {pattern}, which is not in its project or inputs")
            for path in paths:
                self._add(Mention(path, view.workdir))
        self._pending += setup_words.in_script(setup["run"], view.workdir, view.workdir)
        while self._pending:
            self._consider(self._pending.pop())
        self.env = {name: text for name, text in setup["env"].items() if name in self._variables}
        """The job's variables that setup uses by name."""

    def digest(self) -> str:
        """Return a hash of the workdir, the variables, and the files' paths, modes and contents."""
        digest = hashlib.sha256(json.dumps([self._view.workdir, sorted(self.env.items())]).encode())
        for path, status in sorted(self._chosen.items()):
            content = ""
            if stat.S_ISLNK(status.st_mode):
                content = self._view.safe_path(path).link()
            elif stat.S_ISREG(status.st_mode):
                with self._view.safe_path(path).open() as file:
                    content = safe_files.sha256(file, status.st_size, self._check)
            digest.update(json.dumps([path, status.st_mode, content]).encode())
        return digest.hexdigest()

    def describe(self) -> str:
        """Return what setup sees, in words for a message."""
        names = []
        for path in sorted(self._named):
            if path == self._view.workdir:
                names.append("the whole workdir")
            else:
                names.append(printable(path.removeprefix(f"{self._view.workdir}/")))
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        return ", ".join(names[:_MOST_NAMED]) + more or "none of the job's files"

    def write_archive(self, target: Path) -> bool:
        """Write the files as a tar, to be unpacked at /. Return False if there are none."""
        with tarfile.open(target, "w") as archive:
            for path in sorted(self._chosen):
                self._check()
                source = str(self._view.safe_path(path))
                archive.add(source, path.lstrip("/"), recursive=False, filter=_owned_by_root)
        return bool(self._chosen)

    def _consider(self, mention: Mention) -> None:
        """Add what a word of some text stands for, if that is anything."""
        self._check()
        for path in self._matches(mention.path):
            if path == self._view.workdir and self._has_list:
                continue  # The list says how much of the workdir setup needs.
            if any(is_within(path, area) for area in self._areas):
                self._add(mention._replace(path=path))

    def _matches(self, pattern: str) -> list[str]:
        """Return the path itself if it exists, and otherwise those that match it as a pattern."""
        if self._status(pattern):
            return [pattern]
        if not re.search(r"[*?]", pattern):
            return []
        paths = ["/"]
        for part in pattern.strip("/").split("/"):
            paths = [
                posixpath.join(folder, name)
                for folder in paths
                for name in self._names_in(folder)
                if fnmatchcase(name, part) and (part[0] == "." or name[0] != ".")
            ]
        return paths

    def _status(self, path: str) -> os.stat_result | None:
        """Return the status of what the path leads to, or None if it leads nowhere."""
        try:
            return self._view.find(path).status()
        except (Failure, ValueError):  # A word can be anything, such as a loop or a NUL.
            return None
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            return None

    def _names_in(self, folder: str) -> list[str]:
        status = self._status(folder)
        if not (status and stat.S_ISDIR(status.st_mode)):
            return []
        return [name for name, _ in self._view.find(folder).entries()]

    def _add(self, mention: Mention) -> None:
        if not (status := self._status(mention.path)):
            return
        if stat.S_ISDIR(status.st_mode) and not mention.may_be_folder:
            return
        self._named.add(mention.path)
        self._choose_tree(mention.path)
        if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_TEXT_BYTES:
            self._search(mention, status.st_size)

    def _choose_tree(self, top: str) -> None:
        """Choose a file or a folder, and what the links on the way to it and in it lead to."""
        workdir = self._view.workdir
        # Beside a project, other inputs are data. They often differ between the jobs of a sweep.
        left_out = self._inputs if top == workdir and workdir in self._inputs else set()
        paths = [top]
        while paths:
            self._check()
            path = self._choose_links_to(paths.pop())
            if path in self._opened or not (status := self._status(path)):
                continue
            self._opened.add(path)
            if not is_within(workdir, path):
                self._choose(path, status)
            below = (posixpath.join(path, name) for name in self._names_in(path))
            paths += (each for each in below if each not in left_out)

    def _choose_links_to(self, path: str) -> str:
        """Choose each link that the path goes through, and return the path without links."""
        real = "/"
        rest = path.split("/")[::-1]
        while rest:
            real = posixpath.normpath(posixpath.join(real, rest.pop()))
            status = self._view.safe_path(real).status()
            if status and stat.S_ISLNK(status.st_mode):
                self._choose(real, status)
                if not self._status(real):  # It dangles, or is a loop.
                    break
                target = self._view.safe_path(real).link()
                real = "/" if target.startswith("/") else posixpath.dirname(real)
                rest += target.split("/")[::-1]
        return real

    def _choose(self, path: str, status: os.stat_result) -> None:
        if path not in self._chosen:
            self._chosen[path] = status
            self._size += status.st_size
        if len(self._chosen) > MAX_FILES or self._size > MAX_BYTES:
            raise Failure(
                f"it would see {self.describe()}, which is over {MAX_FILES:,} files or "
                f"{MAX_BYTES / 2**30:g} GiB; have it name only what it needs"
            )

    def _search(self, mention: Mention, size: int) -> None:
        """Look for more paths and variables in a file, if it is a shell script or a list."""
        path = mention.path
        if (path, mention.is_script) in self._searched:
            return
        self._searched.add((path, mention.is_script))
        with self._view.find(path).open() as file:
            text = _decoded(b"".join(safe_files.chunks(file, 0, size, self._check)))
        if mention.is_script or path.endswith(".sh") or _SCRIPT_START.match(text):
            self._pending += setup_words.in_script(text, mention.cwd, posixpath.dirname(path))
        elif _LIST_NAME.search(path):
            self._pending += setup_words.in_list(text, mention.cwd, posixpath.dirname(path))
        else:
            return
        self._variables |= setup_words.variables_in(text)


def _decoded(data: bytes) -> str:
    """Decode text as editors save it. PowerShell writes the output of `pip freeze` as UTF-16."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    return re.sub(r"\r\n?", "\n", text)


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.mode &= 0o755
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member
