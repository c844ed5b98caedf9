"""Decides whether a job that was sent a signal has left its checkpoint directory whole."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..base import processes
from ..base.writers import Writer
from .checkpoint_directory import Scan
from .open_files import OpenFileKinds

_TERMINATED = 128 + signal.SIGTERM
_MAX_LOG_GROWTH = 64 * 1024
"""The most bytes by which a file may grow after TERM and still pass for a log."""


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
    def of(
        cls,
        scan: Scan,
        kinds: OpenFileKinds,
        pids: Sequence[int],
        paused: bool,
        writers: Sequence[Writer],
    ) -> AtSignal:
        """Build the record while the job's processes are still there."""
        kills_a_process = not pids or any(
            processes.dies_of_signal(pid, signal.SIGTERM) for pid in pids
        )
        holders: dict[str, list[Writer]] = defaultdict(list)
        logs = set()
        for writer in writers:
            for name, is_log in writer.holds(kinds.doubtful | kinds.stalled).items():
                holders[name].append(writer)
                if is_log:
                    logs.add(name)
        is_cut_off = {
            name: name not in logs and _kills_the_writer(each) for name, each in holders.items()
        }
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
            # The job was in the middle of a save, and its handler may not have waited for the end.
            if changed := self._changed_in_place(now):
                return Verdict(False, changed)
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

    def _changed_in_place(self, now: Scan) -> set[str]:
        """Return the unfinished files, other than logs, that have changed in place."""
        before, after = self.scan.items, now.items
        return {
            name
            for name in self.kinds.doubtful | self.kinds.stalled
            if name in after
            and after[name].inode == before[name].inode
            and after[name].stamp != before[name].stamp
            and not 0 < after[name].size - before[name].size <= _MAX_LOG_GROWTH
        }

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


def _kills_the_writer(holders: Sequence[Writer]) -> bool:
    """Return whether TERM kills all that have a file open, or one that may have written to it."""
    killed = [each for each in holders if each.dies_of_term]
    return len(killed) == len(holders) or any(each.has_written for each in killed)
