"""An attempt's directory on the worker, through which its supervisor and any agent meet.

order.json      what to run
control         a FIFO: a byte written here asks the supervisor to stop the attempt
pulse           a FIFO that the supervisor holds open, and writes to when there is news
claimed         exists from before anything runs
started         when the first step began
process.json    the supervisor's running child, in case the supervisor dies
stdout, stderr  the logs, each a `LogFile`
result.json     written last
scratch/        the job's own files
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
from pathlib import Path
from typing import Any

_RESERVE = 4096


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.attempt = path.name
        self.home = path.parent.parent

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def read(self, name: str) -> Any:
        """None if it is missing, or was cut short by a power failure."""
        try:
            return json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def write(self, name: str, value: Any, durable: bool = False) -> None:
        draft = self.path / f"{name}.new"
        # Emptying it first would give up the space that `reserve` took.
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            file.write(json.dumps(value))
            file.truncate()
        if durable:
            sync(draft)
        draft.replace(self.path / name)
        if durable:
            sync(self.path)

    def reserve(self, name: str) -> None:
        """Lets the next `write` succeed on a disk that has filled meanwhile."""
        with contextlib.suppress(OSError):
            (self.path / f"{name}.new").write_bytes(b" " * _RESERVE)

    def open_fifo(self, name: str, mode: int) -> int:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self.path / name, 0o600)
        return os.open(self.path / name, mode | os.O_NONBLOCK)

    def ask_to_stop(self) -> None:
        with contextlib.suppress(OSError):  # Nobody listens once it has ended.
            control = self.open_fifo("control", os.O_WRONLY)
            try:
                os.write(control, b".")
            finally:
                os.close(control)


def sync(*paths: Path) -> None:
    """Makes those that exist outlast a power failure, where the file system can."""
    for path in paths:
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def remove_tree(path: Path) -> None:
    """As much as can be, including directories that a job made read-only."""
    shutil.rmtree(path, ignore_errors=True)
    if not path.exists():
        return
    with contextlib.suppress(OSError):
        path.chmod(stat.S_IRWXU)
    for parent, directories, _ in os.walk(path):
        for directory in (Path(parent, name) for name in directories):
            with contextlib.suppress(OSError):
                if not directory.is_symlink():
                    directory.chmod(stat.S_IRWXU)
    shutil.rmtree(path, ignore_errors=True)
