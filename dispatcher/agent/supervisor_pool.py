"""The pool of processes that supervise attempts, each one attempt at a time.

A fresh fork copies every page that Python touches, which costs more than all the rest of a short
attempt. A supervisor that has finished, and has no children or threads left, therefore waits for
another attempt. It exits once it is both idle and disconnected from its agent.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Collection, Mapping

from .base import guard, processes
from .base.attempt_dir import AttemptDir
from .base.result_file import make_durable
from .engine.engines import Engine
from .supervisor.supervisor import Supervisor

MAX_IDLE_SUPERVISORS = 16
"""The most supervisors that stay idle. Each holds a few MiB that no attempt accounts for."""
_MAX_SURPLUS_WAIT = 1.0
"""The seconds for which any further ones wait for an attempt."""
_MAX_PATH_BYTES = 4096
STARTUP_SECONDS = 0.01
"""How long a new attempt is expected to keep a CPU busy with starting."""


class SupervisorPool:
    """The agent's side of the pool, which talks to each supervisor through a socket."""

    def __init__(self) -> None:
        self._engines: Mapping[str, Engine] = {}
        self._idle: list[tuple[float, socket.socket]] = []
        """Since when each supervisor has been idle, and its socket. The oldest comes first."""
        self._busy: dict[int, socket.socket] = {}
        self._starting: dict[int, float] = {}
        """When the latest busy supervisors will have had `STARTUP_SECONDS`, the earliest first."""
        self._max_starting = len(os.sched_getaffinity(0)) + 1

    @property
    def busy(self) -> Collection[int]:
        """The sockets of the busy supervisors. Pass each to `reclaim` once it is readable."""
        return self._busy.keys()

    def use_engines(self, engines: Mapping[str, Engine]) -> None:
        """Set the engines for later attempts, and retire the supervisors that know the old ones."""
        self._engines = engines
        for channel in (*(each for _, each in self._idle), *self._busy.values()):
            channel.close()
        self._idle = []
        self._busy = {}
        self._starting = {}

    def delay(self) -> float:
        """Return the most seconds for which the next attempt should wait for its turn.

        Once every CPU is starting an attempt, another would start no sooner. By waiting, it may get
        the supervisor of a short attempt, which is still in the CPU's cache.
        """
        if len(self._starting) < self._max_starting:
            return 0
        return max(0, next(iter(self._starting.values())) - time.monotonic())

    def assign(self, attempt_dir: AttemptDir, status_fifo: int, control: int) -> None:
        """Hand an attempt and its FIFOs to an idle supervisor, or else to a new one.

        The FIFOs stay open while they are in transit, so no later agent takes the attempt for dead.
        """
        while self._idle:
            _, channel = self._idle.pop()
            with contextlib.suppress(ConnectionError):  # That supervisor was killed while idle.
                return self._hand_over(channel, attempt_dir, [status_fifo, control])
        return self._hand_over(self._fork_supervisor(), attempt_dir, [status_fifo, control])

    def reclaim(self, descriptor: int) -> None:
        """Mark a supervisor as idle, or drop it if it has exited."""
        channel = self._busy.pop(descriptor)
        self._starting.pop(descriptor, None)
        with contextlib.suppress(ConnectionError):
            if channel.recv(1):
                self._idle.append((time.monotonic(), channel))
                return
        channel.close()

    def trim(self) -> None:
        """Retire the supervisors that have been idle longest, beyond `MAX_IDLE_SUPERVISORS`."""
        cutoff = time.monotonic() - _MAX_SURPLUS_WAIT
        while len(self._idle) > MAX_IDLE_SUPERVISORS and self._idle[0][0] < cutoff:
            _, channel = self._idle.pop(0)
            channel.close()

    def _hand_over(self, channel: socket.socket, attempt_dir: AttemptDir, fifos: list[int]) -> None:
        try:
            socket.send_fds(channel, [os.fsencode(attempt_dir.file(""))], fifos)
        except OSError:
            channel.close()
            raise
        self._busy[channel.fileno()] = channel
        self._starting[channel.fileno()] = time.monotonic() + STARTUP_SECONDS
        if len(self._starting) > self._max_starting:
            del self._starting[next(iter(self._starting))]

    def _fork_supervisor(self) -> socket.socket:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            processes.fork(lambda: _serve(theirs, self._engines), keep=[theirs.fileno()])
        return ours


def _serve(channel: socket.socket, engines: Mapping[str, Engine]) -> None:
    """Run in a supervisor's process: supervise each attempt that arrives on `channel`."""
    child_ended = processes.watch_children()
    attempt_dir = None
    try:
        while True:
            path, fifos, _, _ = socket.recv_fds(channel, _MAX_PATH_BYTES, 2)
            if not path:
                return
            attempt_dir = AttemptDir(os.fsdecode(path).rstrip("/"))
            status_fifo, control = fifos
            spec = attempt_dir.read("order.json")
            engine = engines.get(spec["engine"] or "")
            with guard.keeping_machine_on(attempt_dir.home) as power_lock:
                Supervisor(
                    attempt_dir, spec, engine, status_fifo, control, child_ended, power_lock
                ).run()
            # The next attempt would mistake leftover processes or threads for its own.
            if processes.has_children() or threading.active_count() > 1:
                return
            processes.set_subreaper(False)
            # Report as idle before the attempt is seen to end, so that the next one can reuse us.
            channel.send(b".")
            os.close(control)
            os.close(status_fifo)
    finally:
        if attempt_dir:  # The agent may have gone, and cannot then sync the last result.
            make_durable(attempt_dir)
