"""Sends TERM to a container's processes, so that each gets the grace period in which to save.

A container ends with its first process. That is often a shell, which TERM would kill at once, and
with it the program that is saving. A first process that does not handle TERM is therefore paused,
and gets its TERM when the others have ended.
"""

from __future__ import annotations

import signal
from collections.abc import Callable

from ..base import processes
from .data_loaders import DataLoaders
from .pausing import BeforeSignal, Signals, pause, send_directly, without_later_processes


class Termination:
    """The graceful stop of one container: `begin` starts it, and `poll` completes it."""

    def __init__(self, send: Callable[[Signals], bool] = send_directly) -> None:
        self._send = send
        self._data_loaders = DataLoaders()
        self._paused: tuple[int, int] | None = None
        """The pids of the container's init and of its first process, while that is paused."""
        self._ignoring_term: set[int] = set()
        """The processes that ignore TERM, and their children. None of them is waited for."""

    def begin(self, init: int, before_signal: BeforeSignal | None) -> bool:
        """Send TERM to the processes below `init`. Return False if none was reached."""
        stopped = pause(init, before_signal, self._send)
        if not (pids := without_later_processes(self._data_loaders.hold_back(init), stopped)):
            return False
        # The init's other children are adopted orphans, which started later.
        first = min(pids, key=processes.start_time)
        self._ignoring_term = {pid for pid in pids if processes.ignores_signal(pid, signal.SIGTERM)}
        others = [pid for pid in pids if pid != first and pid not in self._ignoring_term]
        if (
            not others
            or first in self._ignoring_term
            or processes.catches_signal(first, signal.SIGTERM)
        ):
            return self._send([(signal.SIGTERM, pids), (signal.SIGCONT, stopped)])
        self._paused = init, first
        resumed = [pid for pid in stopped if pid != first]
        return self._send(
            [(signal.SIGSTOP, [first]), (signal.SIGTERM, others), (signal.SIGCONT, resumed)]
        )

    def poll(self) -> None:
        """Send TERM to each process that has waited long enough for it. Call this often."""
        if released := self._data_loaders.release():
            self._send([(signal.SIGTERM, released)])
        if not self._paused:
            return
        init, first = self._paused
        pids = processes.descendants(init)
        for pid in pids:  # Each parent comes before its children.
            fields = processes.stat(pid)
            if not fields:
                continue
            state, parent = fields[:2]
            if int(parent) in self._ignoring_term:
                self._ignoring_term.add(pid)
            if state not in "ZX" and pid != first and pid not in self._ignoring_term:
                return
        self._paused = None
        if first in pids:
            self._send([(signal.SIGTERM, [first]), (signal.SIGCONT, [first])])
