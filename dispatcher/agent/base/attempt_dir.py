"""An attempt's directory on the worker, through which its supervisor and any agent communicate.

order.json      the attempt spec
control         a FIFO: an unread byte here asks the supervisor to stop, and to upload no outputs
pulse           the status FIFO: the supervisor holds it open, and writes to it on any progress
claimed         created before anything runs; removing it makes the supervisor kill the job
origins.json    exactly which images and inputs the attempt was given
started         when the first step began; a very short attempt has that in its result instead
uploading       when the upload of the outputs began
process.json    the supervisor's running child, in case the supervisor dies
tenant.json     how to recognise the attempt's processes on a GPU
entry.json      how a command can join the running step; it holds no secret
setup.json      the container of the job's setup, so that its use of disk can be measured
guest-PID.json  an agent that runs such a command
console         a socket to the job's terminal or stdin; see `console_socket.py`
attended        touched by each agent that serves `attach`, `exec` or `forward`
idle.json       the warning that `idle_timeout` is about to stop the job, while that holds
gpu_idle.json   the flag that the job's GPUs are idle, while that holds
usage.json      what the attempt has used so far, once it has run for some seconds
closed          asks the supervisor to end the job now, as `idle_timeout` would
image.json      an image to remove a container's files with, if the supervisor dies
strays.json     secret files that may lie outside this directory, to remove if the supervisor dies
stdout, stderr  the logs, each a `LogFile`
result.json     written last; see `result_file.py`
synced-ID       says that the result has been synced since it was written
scratch/        the job's own files
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import Any

_RESERVED_BYTES = 4096
_CHILD_RECORD_BYTES = 256


class JsonDir:
    """A directory of small JSON files, each of which is replaced atomically."""

    def __init__(self, path: Path | str) -> None:
        self._prefix = f"{path}/"

    @functools.cached_property
    def path(self) -> Path:
        """The directory itself."""
        return Path(self._prefix)

    def file(self, name: str) -> str:
        """Return a file's path as a string. Building `Path`s is a big cost in a short attempt."""
        return self._prefix + name

    def has(self, name: str) -> bool:
        """Return whether the directory has an entry of that name. Any error counts as no."""
        return os.access(self._prefix + name, os.F_OK)

    def read(self, name: str) -> Any:
        """Return a file's value, or None if it is missing or was truncated by a power failure."""
        try:
            return json.loads(read_file(self.file(name)).decode())
        except (FileNotFoundError, ValueError):
            return None

    def write(self, name: str, value: Any, durable: bool = False) -> None:
        """Replace a file atomically. A `durable` write also survives a power failure."""
        temporary = self.file(f"{name}.new")
        _overwrite(temporary, json.dumps(value).encode(), durable)
        os.replace(temporary, self.file(name))
        if durable:
            sync(self.path)

    def try_write(self, name: str, value: Any) -> None:
        """Write a file if possible, ignoring errors: on a full disk the job can do without it."""
        with contextlib.suppress(OSError):
            self.write(name, value)

    def write_in_place(self, name: str, value: Any) -> None:
        """Write a file that nothing can be reading."""
        _overwrite(self.file(name), json.dumps(value).encode())

    def reserve(self, name: str) -> None:
        """Set space aside, so that the next `write` of `name` succeeds even if the disk fills."""
        with contextlib.suppress(OSError):
            _overwrite(self.file(f"{name}.new"), b" " * _RESERVED_BYTES)


class AttemptDir(JsonDir):
    """One attempt's directory, which lies at `home`/attempts/ID."""

    def __init__(self, path: Path | str) -> None:
        super().__init__(path)
        attempts, _, self.attempt = str(path).rpartition("/")
        self.home = _parent(attempts)

    def claim(self) -> None:
        """Record that the attempt has begun, so that no later agent runs it again.

        A power failure may erase the claim, which `boot_mark.py` makes up for.
        """
        os.link(self.file("order.json"), self.file("claimed"))  # A new file would cost more.

    def note_child(self, pid: int, moment: str, started: float | None = None) -> None:
        """Record the supervisor's running child and a `processes.moment` in its life.

        `started` is when the first step began, if that has no file of its own yet.

        The record is read only once the supervisor has died, and one write of a fixed length
        replaces it whole. An earlier attempt's record does no harm, as its process has gone.
        """
        with contextlib.suppress(OSError):
            record = json.dumps([pid, moment, {self.attempt: started}]).ljust(_CHILD_RECORD_BYTES)
            _overwrite(self.file("process.json"), record.encode())

    def noted_start(self) -> float | None:
        """Return the `started` that this attempt last gave to `note_child`, if any."""
        starts = (self.read("process.json") or [])[2:]
        return starts[0].get(self.attempt) if starts else None

    def is_claimed(self) -> bool:
        """Return whether the attempt has begun, and is not forgotten. An I/O error is raised."""
        try:
            os.stat(self.file("claimed"))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def sync_claim(self) -> None:
        """Make sure that an agent finds the attempt after a power failure."""
        sync(self.file("order.json"), self.path, self.path.parent)

    def open_fifo(self, name: str, mode: int) -> int:
        """Open a FIFO without blocking, creating it if needed, and return its descriptor."""
        path = self.file(name)
        try:
            return os.open(path, mode | os.O_NONBLOCK)
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                os.mkfifo(path, 0o600)
            return os.open(path, mode | os.O_NONBLOCK)

    def ask_to_stop(self) -> None:
        """Tell the supervisor to stop the attempt. Does nothing if the attempt has ended."""
        with contextlib.suppress(OSError):  # The FIFO has no reader after the attempt.
            control = self.open_fifo("control", os.O_WRONLY)
            try:
                os.write(control, b".")
            finally:
                os.close(control)

    def ask_to_close(self) -> None:
        """Tell the supervisor to stop the attempt and keep its outputs, despite an earlier stop."""
        stops = b""
        with contextlib.suppress(OSError):  # The FIFO is empty unless a stop came first.
            control = self.open_fifo("control", os.O_RDONLY)
            try:
                stops = os.read(control, 2**16)
            finally:
                os.close(control)
        self.try_write("closed", None)
        if stops and not self.has("closed"):  # The disk is full, so the earlier stop stands.
            self.ask_to_stop()


@functools.lru_cache(1)
def _parent(path: str) -> Path:
    """Return a path's parent. All attempts have the same one, and a new `Path` is slow to build."""
    return Path(path).parent


def _overwrite(path: str, data: bytes, durable: bool = False) -> None:
    # Truncating the file first would give up the space that `reserve` took.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        written = 0
        while written < len(data):
            written += os.write(descriptor, data[written:])
        if os.lseek(descriptor, 0, os.SEEK_END) > written:
            os.ftruncate(descriptor, written)
        if durable:
            with contextlib.suppress(OSError):  # Not every file system can.
                os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_file(path: str) -> bytes:
    """Return a file's bytes, in half the system calls that `open` makes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = b""
        while more := os.read(descriptor, 2**16):
            data += more
        return data
    finally:
        os.close(descriptor)


def sync(*paths: Path | str) -> None:
    """Flush the paths that exist to disk, where the file system supports that."""
    for path in paths:
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
