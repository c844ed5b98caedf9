"""Unpacks an untrusted tar stream. Symlinks are created but never followed."""

from __future__ import annotations

import contextlib
import os
import stat
import tarfile
from collections.abc import Container
from typing import IO

from ..base import safe_files
from ..base.failures import Failure
from ..base.safe_files import CancelCheck, SafePath
from ..base.walking import walk


def make_directories_writable(top: SafePath) -> None:
    """Give every directory under `top` the mode `top.mode`, as `unpack` would have done."""
    for _ in walk(str(top), entering=lambda directory: directory.chmod(top.mode)):
        pass


def unpack(
    stream: IO[bytes], top: SafePath, check: CancelCheck, skipped: Container[str] = ()
) -> None:
    """Extract the directories, files and links of a tar stream under `top`.

    Owners, special files and the members named in `skipped` are ignored. Raises `Failure` if the
    archive is damaged or names a path outside `top`.
    """
    directories: list[tuple[SafePath, float]] = []
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=safe_files.BUFFER) as archive:
            for member in archive:
                check()
                if member.name in skipped:
                    continue
                safe_path = top.below(member.name)
                if member.isdir():
                    _clear_for_directory(safe_path)
                    safe_path.make_directory()
                    directories.append((safe_path, member.mtime))
                elif safe_path == top:
                    raise Failure("it is not a directory")
                elif member.issym():
                    safe_path.create_symlink(member.linkname)
                elif member.islnk():
                    safe_path.create_hard_link(top.below(member.linkname))
                elif member.isreg() and (content := archive.extractfile(member)):
                    _write(safe_path, member, content, check)
    except tarfile.TarError as error:
        raise Failure(f"its archive is damaged ({error})") from None
    # Filling a directory changes its mtime, and a program may resume from the newest directory.
    for safe_path, mtime in directories:
        with contextlib.suppress(OSError):
            safe_path.set_time(mtime)


def _clear_for_directory(safe_path: SafePath) -> None:
    if (status := safe_path.status()) and not stat.S_ISDIR(status.st_mode):
        safe_path.discard()


def _write(
    safe_path: SafePath, member: tarfile.TarInfo, content: IO[bytes], check: CancelCheck
) -> None:
    with safe_path.create(member.mode & 0o777) as file:
        offset = 0
        while data := content.read(safe_files.BUFFER):
            check()
            offset = safe_files.write_at(file, offset, data)
        os.utime(file, (member.mtime, member.mtime))
