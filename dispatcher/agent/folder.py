"""An attempt's directory on the worker, through which its supervisor and any agent meet.

order.json      what to run
control         a FIFO: a byte written here asks the supervisor to stop the attempt
pulse           a FIFO that the supervisor holds open, and writes to when there is news
claimed         exists from before anything runs
started         when the first step began
process.json    the running plain process, in case the supervisor dies
stdout, stderr  the logs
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

from .logfile import LogFile


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.attempt = path.name

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def read(self, name: str) -> Any:
        """None if it is missing, or was cut short by a power failure."""
        try:
            return json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def tail(self, name: str) -> bytes:
        log = LogFile(self.path / name)
        return log.read(max(0, log.size() - 4096), 4096)[1]

    def write(self, name: str, value: Any) -> None:
        draft = self.path / f"{name}.new"
        draft.write_text(json.dumps(value))
        draft.replace(self.path / name)

    def mark(self, name: str, present: bool = True) -> None:
        if present:
            (self.path / name).touch()
        else:
            (self.path / name).unlink(missing_ok=True)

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
