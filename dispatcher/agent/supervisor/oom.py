"""Finds out whether the kernel has killed any process of a step for lack of memory.

The step's exit code does not tell: a pipe whose first stage is killed still exits with 0. The
machine's count of kills says when to look, and evidence about the step's own processes decides.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time

from ..base import processes
from ..base.attempt_dir import read_file
from .kernel_log import KernelLog, LoggedKill
from .sampling import APPTAINER_CGROUP, memory_cgroup, read_counters, resident_size
from .usage import UsageMeter

_CHECK_INTERVAL = 0.2
_MAX_KILL_DELAY = 3.0
"""The most seconds from when the kernel counts a kill until its victim has gone."""
_MAX_BASELINE_AGE = 0.1
"""A count of kills from at most this many seconds before a step will do as its baseline."""
_NEAR_THE_LIMIT = 0.8
_ONLY_IN_CGROUP_V2 = "/sys/fs/cgroup/cgroup.controllers"


class OomDetector:
    """Detects an OOM kill among the processes of one step."""

    def __init__(self, meter: UsageMeter, container: str | None, limit: int | None) -> None:
        """Watch `container`, or else this process's descendants, which may have a `limit`."""
        self.killed = False
        self.noticed_at = float("inf")
        self._meter = meter
        self._container = container
        self._limit = limit
        self._log = KernelLog()
        self._machine_kills = self._kills_before = processes.oom_kills(_MAX_BASELINE_AGE)
        self._shared_kills = 0 if container else _shared_kills_as_of(self._machine_kills)
        self._next_check = time.monotonic() + _CHECK_INTERVAL
        self._suspicious_until = 0.0
        self._has_unexplained_kill = False
        """Whether the machine has counted a kill since the container's own count was last read."""
        self._largest = meter.largest
        self._apptainer_cgroup: str | None = None

    def check(self, ended: bool = False) -> bool:
        """Return whether a process of the step has been OOM-killed. `ended` skips the interval.

        Call this before each of the meter's samples, which forget a process that has gone.
        """
        now = time.monotonic()
        if self.killed or not (ended or now >= min(self._next_check, self._meter.next_sample)):
            return self.killed
        if ended and not self._could_be_attributed():
            return False
        self._next_check = now + _CHECK_INTERVAL
        if self._limit and not self._apptainer_cgroup:
            self._apptainer_cgroup = _find_apptainer_cgroup()
        kills = processes.oom_kills()
        if kills != self._machine_kills:
            self._machine_kills = kills
            self._largest = self._meter.largest
            self._suspicious_until = now + _MAX_KILL_DELAY
            self._has_unexplained_kill = bool(self._container or self._limit)
        if now < self._suspicious_until or self._has_unexplained_kill:
            self.killed = (
                self._cgroup_shows_kill()
                or self._kernel_log_shows_kill()
                or self._size_suggests_kill()
            )
            if self.killed:
                self.noticed_at = now
        return self.killed

    def may_have_killed(self) -> bool:
        """Return whether the machine had a kill, in the step's last moments, that may be its own.

        That holds unless the step's cgroup or the kernel's log shows whose the kill was. The log
        does not clear a step with no container, as it may name a process that was never sampled.
        """
        if not (self._container and self._has_unexplained_kill):
            return self._has_unexplained_kill
        return self._machine_kills - self._kills_before > len(self._log.kills())

    def is_in_doubt(self) -> bool:
        """Return whether a step that exited with 0 may have lost a process that nothing reported.

        Under cgroup v2 an engine misses a kill if the cgroup is removed before it has been read.
        Apptainer reports none.
        """
        engine_reports_kills = self._container and not os.path.exists(_ONLY_IN_CGROUP_V2)
        return not engine_reports_kills and self.may_have_killed()

    def was_at_own_limit(self) -> bool:
        """Return whether a step that has a limit, and had an OOM kill, reached that limit.

        That is assumed unless the kernel's log shows that memory ran out around the step instead.
        """
        kills = self._own_logged_kills()
        return not kills or any(self._is_own_cgroup(kill.full_cgroup) for kill in kills)

    def _could_be_attributed(self) -> bool:
        """Return whether a kill could be traced to the step, by a cgroup, a pid or a size."""
        return bool(self._container or self._limit or self._meter.pids or self._meter.memory)

    def _cgroup_shows_kill(self) -> bool:
        """Check the counter of the step's own cgroup, which the engine removes as the step ends."""
        cgroup = self._meter.memory_cgroup() if self._container else self._apptainer_cgroup
        if counters := _oom_counters(cgroup):
            self._has_unexplained_kill = False
        return counters.get("oom_kill", 0) > 0

    def _kernel_log_shows_kill(self) -> bool:
        return bool(self._own_logged_kills())

    def _own_logged_kills(self) -> list[LoggedKill]:
        own_pids = () if self._container else self._meter.pids
        return [
            kill
            for kill in self._log.kills()
            if kill.pid in own_pids or self._is_own_cgroup(kill.cgroup)
        ]

    def _is_own_cgroup(self, logged: str) -> bool:
        """Compare a path from the kernel's log, which omits the cgroup mount point."""
        if self._container:
            return self._container in logged
        return bool(logged and self._apptainer_cgroup and self._apptainer_cgroup.endswith(logged))

    def _size_suggests_kill(self) -> bool:
        """Judge by the size of a process that has vanished, for a step with no engine to ask.

        The kernel kills the largest process that it may.
        """
        if self._container:
            return False
        pid, size = self._largest
        vanished_size = max(self._meter.peak_at_exit, 0 if resident_size(pid) else size)
        if self._limit:
            return vanished_size >= _NEAR_THE_LIMIT * self._limit
        shared = _shared_cgroup()
        if not vanished_size or (_oom_counters(shared) and _kills_in(shared) == self._shared_kills):
            return False
        return vanished_size > max(map(resident_size, _members(shared)), default=0)


@functools.cache
def _shared_cgroup() -> str | None:
    """Return the supervisor's memory cgroup, which jobs without their own also run in."""
    return memory_cgroup(os.getpid())


@functools.lru_cache(1)
def _shared_kills_as_of(machine_kills: int) -> int:
    """Return the shared cgroup's count of kills, which rises only when the machine's does."""
    return _kills_in(_shared_cgroup())


def _find_apptainer_cgroup() -> str | None:
    """Return the cgroup that Apptainer made for this process's descendants, while there is one.

    The cgroup is recognised by name, since not every other cgroup is the job's: under cgroup v1, a
    process that has ended shows as a member of the root, whose count of kills stays at 0.
    """
    for cgroup in filter(None, map(memory_cgroup, processes.descendants(os.getpid()))):
        if cgroup != _shared_cgroup() and APPTAINER_CGROUP.search(cgroup):
            return cgroup
    return None


def _oom_counters(cgroup: str | None) -> dict[str, int]:
    """Return a cgroup's OOM counters, or {} for the root of cgroup v2 or a removed cgroup."""
    if not cgroup:
        return {}
    return read_counters(f"{cgroup}/memory.events") or read_counters(f"{cgroup}/memory.oom_control")


def _kills_in(cgroup: str | None) -> int:
    return _oom_counters(cgroup).get("oom_kill", 0)


def _members(cgroup: str | None) -> list[int]:
    with contextlib.suppress(OSError):
        return list(map(int, read_file(f"{cgroup}/cgroup.procs").split()))
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]
