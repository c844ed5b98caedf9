"""Pauses the processes that TERM will kill, so that their open files can be recorded first.

A process that handles TERM is never paused. After CONT, any of its threads might take the signal,
and Python runs a handler promptly only if its main thread does.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Sequence

from ..base import processes
from ..base.writers import Writer

Signals = Sequence[tuple[signal.Signals, Sequence[int]]]
"""Signals to send in order, each with the pids that it is for."""
BeforeSignal = Callable[[Sequence[int], bool], None]
"""A function to call just before a signal, with the step's pids and whether the pause has held."""

_ROUNDS = 3
"""A process may fork before STOP reaches it, and its child then needs another round."""
_SECONDS_PER_ROUND = 1.0


def send_directly(signals: Signals) -> bool:
    """Send the signals with kill(2). Return whether any was delivered and none was refused."""
    deliveries = [processes.send_signal(pids, number) for number, pids in signals]
    return any(each.reached for each in deliveries) and not any(e.refused for e in deliveries)


def pause(
    ancestor: int,
    before_signal: BeforeSignal | None,
    send: Callable[[Signals], bool] = send_directly,
) -> list[int]:
    """If there is a callback, pause the processes below `ancestor` and call it.

    Return the pids to send CONT, children first. That is all of them, since a program such as `su`
    stops itself when its child stops.
    """
    if not before_signal:
        return []
    stopped: list[int] = []
    is_paused = True
    for _ in range(_ROUNDS):
        if not (pids := _not_yet_stopped(ancestor, stopped)):
            break
        stopped += pids
        is_paused = send([(signal.SIGSTOP, pids)]) and _await_stop(stopped)
    is_paused = is_paused and not _not_yet_stopped(ancestor, stopped)
    pids = processes.descendants(ancestor)
    before_signal(pids, is_paused)
    return pids[::-1]


def without_later_processes(pids: Sequence[int], seen: Collection[int]) -> list[int]:
    """Leave out the processes that are not among those `seen` by `pause`, if it saw any.

    The callback has not seen their files, so they are treated as if they had begun after TERM.
    """
    known = set(seen or pids)
    return [pid for pid in pids if pid in known]


def _not_yet_stopped(ancestor: int, stopped: Collection[int]) -> list[int]:
    """Return the processes that still need STOP.

    A FUSE server is left running, since the callback may need the files that it serves.
    """
    known = set(stopped)
    return [
        pid
        for pid in processes.descendants(ancestor)
        if pid not in known
        and processes.dies_of_signal(pid, signal.SIGTERM)
        and "/dev/fuse" not in Writer.of(pid).files
    ]


def _await_stop(pids: Sequence[int]) -> bool:
    deadline = time.monotonic() + _SECONDS_PER_ROUND
    while any(map(_may_run, pids)):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.002)
    return True


def _may_run(pid: int) -> bool:
    """Return whether any of the process's threads has yet to stop.

    A thread that waits uninterruptibly, as after `vfork`, stops before it runs any more code.
    """
    with contextlib.suppress(OSError):
        threads = (processes.stat(int(each)) for each in os.listdir(f"/proc/{pid}/task"))
        return any(fields and fields[0] in "RS" for fields in threads)
    return False
