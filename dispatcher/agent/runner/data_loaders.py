"""Holds TERM back from the workers of a PyTorch DataLoader while their program saves.

A worker's death raises an error in the training loop, which would then never reach its save.
"""

from __future__ import annotations

import contextlib
import signal

from ..base import processes
from ..base.attempt_dir import read_file

_WORKER = "pt_data_worker"
"""The name that PyTorch gives those processes."""


class DataLoaders:
    """The processes of one step whose TERM waits for the end of the program that they feed."""

    def __init__(self) -> None:
        self._programs: dict[int, int] = {}
        """The program's pid, by the pid of each process that waits for it."""
        self._ancestor = 0

    def hold_back(self, ancestor: int) -> list[int]:
        """Return the processes below `ancestor` that get TERM now, and remember the others."""
        self._ancestor = ancestor
        pids = processes.descendants(ancestor)
        for worker in (pid for pid in pids if processes.name(pid) == _WORKER):
            feeders = [worker]
            if _is_fork_server(parent := processes.parent(worker)):  # Its workers end when it does.
                feeders.append(parent)
            program = processes.parent(feeders[-1])
            if program in pids and processes.catches_signal(program, signal.SIGTERM):
                self._programs.update(dict.fromkeys(feeders, program))
        return [pid for pid in pids if pid not in self._programs]

    def release(self) -> list[int]:
        """Return the processes whose program has ended since the last call, and which still run."""
        due = [pid for pid, program in self._programs.items() if processes.has_ended(program)]
        for pid in due:
            del self._programs[pid]
        return [pid for pid in processes.descendants(self._ancestor) if pid in due] if due else []


def _is_fork_server(pid: int) -> bool:
    """Return whether this is the process that starts the workers, by default from Python 3.14."""
    return _has_fork_servers_command(pid) and not _has_fork_servers_command(processes.parent(pid))


def _has_fork_servers_command(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return b"multiprocessing.forkserver" in read_file(f"/proc/{pid}/cmdline")
    return False
