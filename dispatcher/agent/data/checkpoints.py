"""Restores and saves a job's checkpoint directory, as one tar file.

The job is not told when a save happens. So a snapshot counts only if no file was open for writing
before or after it, and nothing changed between.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import posixpath
import signal
import stat
import tarfile
import threading
import time
from collections.abc import Callable
from typing import IO, NamedTuple

from .. import asking
from ..errand import Errand
from ..protocol import Checkpoint
from ..questions import MOST_FILES, Listing
from . import archives, tree, uploads
from .cache import Cache
from .downloads import Download
from .failures import Failure, TransferFailed, reason, told_as
from .tree import Spot
from .view import View
from .web import Web

QUIET = 2.0
"""How long a file must have been left alone, where the kernel will not say who is writing."""
_AGAIN = 1.0
_BUSY_TOO_LONG = 60.0


class _Busy(Exception):
    """The job is writing."""


class _Item(NamedTuple):
    name: str
    mode: int
    stamp: list[int]


def _is_being_written(file: int) -> bool:
    try:
        # A writer that comes during the lease has us signalled, by default with a fatal SIGIO.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError:
        return abs(time.time() - os.fstat(file).st_mtime) < QUIET
    return False


class Checkpoints:
    def __init__(
        self,
        spec: Checkpoint,
        view: View,
        scratch: str,
        say: Callable[[str], object],
        open_up: Callable[[Spot], bool],
    ) -> None:
        self._spec = spec
        self._view = view
        self._scratch = Spot(scratch, mode=0o700)
        self._say = say
        self._open_up = open_up
        self._numbers = itertools.count()
        self._saved: list[_Item] = []
        self._when_signalled: list[_Item] | None = None
        self._over = threading.Event()

    def restore(self, errand: Errand, web: Web, cache: Cache) -> None:
        failing = f"The checkpoint {self._spec['path']} could not be restored"
        with told_as(TransferFailed, failing):
            listing: Listing | None = asking.insist(errand, "input", path=None)
        if not listing:
            return
        download, archive = Download(errand, web, None, listing), self._new_archive()
        failing += f" from {listing['url']}"
        with told_as(TransferFailed, failing), cache.room_for(errand, 2 * download.size):
            download.to(archive)
            with open(str(archive), "rb") as stream:
                archives.unpack(stream, self._view.find(self._spec["path"]), errand.check)
            archive.discard()

    def note_start(self) -> None:
        """What is there before the job begins is not worth a save."""
        with contextlib.suppress(_Busy, Failure, OSError):
            self._saved = self._survey(running=False)

    def keep_saving(self, errand: Errand) -> None:
        every = self._spec["every"]
        pause, busy_since = every, None
        with errand.interrupted_by(self._over.set):
            while not self._over.wait(pause):
                began = time.monotonic()
                if self.save(errand, running=True):
                    pause, busy_since = every, None
                    continue
                # Copies that come to nothing take at most a third of the time.
                pause = min(every, max(_AGAIN, 2 * (time.monotonic() - began)))
                busy_since = busy_since or began
                if began - busy_since > _BUSY_TOO_LONG:
                    self._complain("it is always being written; close its files between saves")

    def begin_no_more(self) -> None:
        self._over.set()

    def note_signal(self) -> None:
        """Called just before the job is signalled: afterwards nothing shows what it was doing."""
        self._when_signalled = None
        with contextlib.suppress(_Busy, Failure, OSError):
            self._when_signalled = self._survey(running=True)

    def is_whole_after(self, exit_code: int) -> bool:
        if exit_code < 128:
            return True
        with contextlib.suppress(_Busy, Failure, OSError):
            if self._when_signalled == self._survey(running=False):
                return True
        self._complain("the job died of a signal while writing it, so the last one stands")
        return False

    def save(self, errand: Errand, running: bool = False) -> bool:
        """False if the job was writing, so that it is worth another try soon."""
        archive = self._new_archive()
        try:
            try:
                items = self._snapshot(errand, archive, running)
            except PermissionError:
                if not self._open_up(self._view.find(self._spec["path"])):
                    raise
                items = self._snapshot(errand, archive, running)
            if items:
                self._upload(errand, archive)
                self._saved = items
        except _Busy:
            return False
        except TransferFailed as failure:
            self._say(str(failure))
        except (Failure, OSError) as error:
            self._complain(reason(error))
        finally:
            archive.discard()
        return True

    def _complain(self, why: str) -> None:
        self._say(f"The checkpoint {self._spec['path']} was not saved: {why}.")

    def _new_archive(self) -> Spot:
        return self._scratch.below(f"checkpoint-{next(self._numbers)}.tar")

    def _upload(self, errand: Errand, archive: Spot) -> None:
        parcel = uploads.weigh(errand, f"The checkpoint {self._spec['path']}", archive, None, "")
        with errand.branch() as branch, contextlib.closing(Web(branch)) as web:
            [upload] = uploads.Uploads(branch, web).send([parcel])
        errand.retrying(uploads.PATIENCE, lambda: asking.ask(errand, "checkpoint", upload=upload))

    def _snapshot(self, errand: Errand, archive: Spot, running: bool) -> list[_Item] | None:
        """None if there is nothing new to save."""
        items = self._survey(running)
        if items == self._saved or all(stat.S_ISDIR(item.mode) for item in items):
            return None
        top = self._view.find(self._spec["path"])
        try:
            with archive.create() as file, open(file, "wb", closefd=False) as stream:
                for item in items:
                    _pack(stream, top.below(item.name), item, errand)
                stream.write(bytes(2 * tarfile.BLOCKSIZE))
        except (Failure, OSError):
            if self._survey(running) == items:
                raise
            raise _Busy from None
        if self._survey(running) != items:
            raise _Busy
        return items

    def _survey(self, running: bool) -> list[_Item]:
        top = self._view.resolve(self._spec["path"])
        items: list[_Item] = []
        todo = [""] if self._view.spot(top).status() else []
        try:
            while todo:
                directory = todo.pop()
                for last, status in self._view.spot(top).below(directory).entries():
                    name, mode = posixpath.join(directory, last), status.st_mode
                    if self._view.is_withheld(real := posixpath.join(top, name), status):
                        continue
                    if stat.S_ISDIR(mode):
                        todo.append(name)
                    elif stat.S_ISREG(mode) and running:
                        with self._view.spot(real).open() as file:
                            if _is_being_written(file):
                                raise _Busy
                    if stat.S_ISDIR(mode) or stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                        items.append(_Item(name, mode, tree.stamp(status)))
                if len(items) > MOST_FILES:
                    raise Failure(f"it has more than {MOST_FILES:,} files")
        except (FileNotFoundError, BlockingIOError):
            raise _Busy from None
        return items


def _pack(stream: IO[bytes], spot: Spot, item: _Item, errand: Errand) -> None:
    """By hand, since `tarfile` could not be stopped in the middle of a large file."""
    _, size, modified, _ = item.stamp
    member = tarfile.TarInfo(item.name)
    member.mode, member.mtime = stat.S_IMODE(item.mode), modified / 1e9
    if stat.S_ISDIR(item.mode):
        member.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(item.mode):
        member.type, member.linkname = tarfile.SYMTYPE, spot.link()
    else:
        member.size = size
    stream.write(member.tobuf(tarfile.PAX_FORMAT, "utf-8"))
    if member.isreg():
        with spot.open() as file:
            stream.writelines(tree.chunks(file, 0, size, errand.check))
        stream.write(bytes(-size % tarfile.BLOCKSIZE))
