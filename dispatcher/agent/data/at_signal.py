"""Decides whether a job that was sent a signal has left its checkpoint directory whole."""

from __future__ import annotations

import signal
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..base import processes
from .checkpoint_directory import Scan
from .open_files import OpenFileKinds

_TERMINATED = 128 + signal.SIGTERM


class AtSignal(NamedTuple):
    """A checkpoint directory just before its job was sent a signal."""

    scan: Scan
    kinds: OpenFileKinds
    was_paused: bool
    """Whether the job stood still until the signal, so that any later change is its answer."""
    dies_of_term: dict[str, bool]
    """For each unfinished file whose processes can be seen, whether TERM kills them all."""

    @classmethod
    def of(cls, scan: Scan, kinds: OpenFileKinds, paused: Sequence[int] | None) -> AtSignal:
        """Build the record while the processes in `paused` still stand still."""
        dies_of_term = _fates(paused or (), kinds.doubtful | kinds.stalled)
        return cls(scan, kinds, paused is not None, dies_of_term)

    def has_killed_a_writer(self, now: Scan, exit_code: int) -> bool:
        """Return whether the signal seems to have killed a process with an unfinished file open.

        The exit code need not show that, since a launcher such as `torchrun` outlives its workers.
        Where those cannot be seen, the sign is a job that fails and has left the file as it was.
        """
        before, after = self.scan.stamps(), now.stamps()
        return any(
            self.dies_of_term.get(name, exit_code != 0 and after.get(name) == before[name])
            for name in self.kinds.doubtful | self.kinds.stalled
        )

    def left_out_of(self, now: Scan, exit_code: int) -> set[str] | None:
        """Return the files that a save of the ended job must omit, or None if it cannot be saved.

        A change to a file that was open proves nothing. A runtime such as Java's lets its program
        write on for a moment after TERM, and then ends it wherever it is.
        """
        was_open = {
            name
            for name in self.scan.being_written
            if name not in now.items or now.items[name].inode == self.scan.items[name].inode
        }
        was_open |= self.scan.databases
        if now.stamps(exclude=was_open) == self.scan.stamps(exclude=was_open):
            return None if self.kinds.doubtful else self.kinds.stalled
        has_ended_itself = exit_code < 128 or exit_code == _TERMINATED
        if has_ended_itself and (self.was_paused or not self.kinds.doubtful):
            return set()  # The job has saved on TERM.
        return None


def _fates(pids: Sequence[int], names: Collection[str]) -> dict[str, bool]:
    fates: dict[str, bool] = {}
    if not names:
        return fates
    for pid in pids:
        dies = processes.dies_of_signal(pid, signal.SIGTERM)
        for path in processes.open_paths(pid):
            parts = path.split("/")  # A container has the directory at a path of its own.
            for name in ("/".join(parts[start:]) for start in range(1, len(parts))):
                if name in names:
                    fates[name] = fates.get(name, True) and dies
    return fates
