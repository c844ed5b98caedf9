"""Decides whether a job that was sent a signal has left its checkpoint directory whole."""

from __future__ import annotations

import signal
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..base import processes
from .checkpoint_directory import Scan
from .open_files import OpenFileKinds

_TERMINATED = 128 + signal.SIGTERM


class Verdict(NamedTuple):
    """Whether the directory of a job that has ended may be saved."""

    is_whole: bool
    unfinished: set[str]
    """The files that the save must leave out, or else those that prevent it."""


class AtSignal(NamedTuple):
    """A checkpoint directory just before its job was sent a signal."""

    scan: Scan
    kinds: OpenFileKinds
    was_paused: bool
    """Whether any later change must be the work of a process that outlives TERM."""
    kills_a_process: bool
    """Whether any of the job's processes dies of TERM, or they cannot be listed."""
    is_cut_off: dict[str, bool]
    """For each unfinished file whose writers can be seen, whether TERM leaves it half written."""

    @classmethod
    def of(cls, scan: Scan, kinds: OpenFileKinds, pids: Sequence[int], paused: bool) -> AtSignal:
        """Build the record while the job's processes are still there."""
        kills_a_process = not pids or any(
            processes.dies_of_signal(pid, signal.SIGTERM) for pid in pids
        )
        is_cut_off = _find_cut_off(pids, kinds.doubtful | kinds.stalled)
        return cls(scan, kinds, paused, kills_a_process, is_cut_off)

    def judge(self, now: Scan, exit_code: int) -> Verdict:
        """Decide on the directory as the job has left it."""
        doubtful, stalled = self.kinds.doubtful, self.kinds.stalled
        has_finished_a_file = self._has_finished_a_file(now)
        if exit_code >= 128:
            if not has_finished_a_file:
                return Verdict(not doubtful, doubtful or stalled)
            if exit_code != _TERMINATED or (doubtful and not self.was_paused):
                return Verdict(False, doubtful)
        # The job has ended itself, but that may be a launcher whose worker TERM has killed.
        # Where the writers cannot be seen, any process that TERM has killed may have been one.
        is_suspect = self.kills_a_process and not has_finished_a_file
        before, after = self.scan.stamps(), now.stamps()
        cut_off = {
            name
            for name in doubtful | stalled
            if after.get(name) == before[name] and self.is_cut_off.get(name, is_suspect)
        }
        return Verdict(not cut_off & doubtful, cut_off & doubtful or cut_off)

    def _has_finished_a_file(self, now: Scan) -> bool:
        """Return whether a file has been written, replaced or deleted, other than an open one.

        A change to an open file proves nothing. A runtime such as Java's lets its program write on
        for a moment after TERM, and then ends it wherever it is.
        """
        was_open = {
            name
            for name in self.scan.being_written
            if name not in now.items or now.items[name].inode == self.scan.items[name].inode
        }
        was_open |= self.scan.databases
        return now.stamps(exclude=was_open) != self.scan.stamps(exclude=was_open)


def _find_cut_off(pids: Sequence[int], names: Collection[str]) -> dict[str, bool]:
    """Return, for each file with writers, whether TERM kills them all and it is not their log."""
    is_cut_off: dict[str, bool] = {}
    if not names:
        return is_cut_off
    for pid in pids:
        dies = processes.dies_of_signal(pid, signal.SIGTERM)
        for path, only_appends in processes.written_files(pid).items():
            parts = path.split("/")  # A container has the directory at a path of its own.
            for name in ("/".join(parts[start:]) for start in range(1, len(parts))):
                if name in names:
                    is_log = only_appends or processes.name(pid) == "tee"
                    is_cut_off[name] = is_cut_off.get(name, True) and dies and not is_log
    return is_cut_off
