"""The reasons for which a supervisor stops its attempt, and the grace period of each."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Optional

from ..base import allocation, expiry, guard, processes
from ..base.attempt_dir import AttemptDir
from ..protocol import Result, make_result
from ..spec import AttemptSpec
from .disk import DiskMonitor

# These three are seconds after a two-minute preemption notice. They scale with the actual notice.
NOTICE_GRACE = 90.0
"""When the job is killed. The rest of the notice is for detecting it and sending the result."""
CHECKPOINT_GRACE = 60.0
"""When the job is killed if a checkpoint is to be saved afterwards."""
NOTICE_LIMIT = 110.0
"""When uploads are abandoned."""

FAULT_GRACE = 2.0
"""The grace period on a broken GPU, where nothing that the job could still save is wanted."""
NEVER = float("inf")

StopCheck = Callable[[], Optional[Result]]
"""A function that returns the attempt's result if it must stop, and otherwise None."""


class StopMonitor:
    """Decides whether an attempt must stop, and by when.

    The causes that it checks for are cancellation, `max_runtime`, preemption, the worker's
    expiry and filling the disk.
    """

    def __init__(self, attempt_dir: AttemptDir, spec: AttemptSpec, control: int) -> None:
        self._attempt_dir = attempt_dir
        self._spec = spec
        self._noticed_at = NEVER
        self._notice_scale = 1.0
        self.control = control
        """The control FIFO, which is readable once the attempt is cancelled."""
        self.deadline = NEVER
        """When `max_runtime` runs out, on the monotonic clock."""
        self.disk = DiskMonitor(attempt_dir, spec)
        self.is_urgent = False
        """Whether the attempt is harming its neighbours, and so gets no grace period."""
        self.reason: Result | None = None
        """The result that the attempt is being stopped with, or None if it is not being stopped."""

    def start_clock(self) -> None:
        """Start counting `max_runtime`. Called when the first step begins."""
        self.deadline = time.monotonic() + (self._spec["max_runtime"] or NEVER)

    def check(self) -> Result | None:
        """Return why staging or the steps must stop, if they must. The first reason stands."""
        self.reason = self.reason or self._cancelled() or self._closed()
        if self.reason:
            return self.reason
        if time.monotonic() >= self.deadline:
            limit = self._spec["max_runtime"]
            self.reason = make_result(
                "timed_out", f"It ran past its max_runtime of {limit:,.10g}s."
            )
        elif self._notice_time() < NEVER:
            self.reason = make_result("preempted", "The cloud is taking its worker back.")
        elif time.monotonic() + self._spec["stop_grace"] >= self._expiry_kill_time():
            self.reason = make_result("preempted", "Its worker has reached the end of its time.")
        elif out_of_disk := self.disk.check():
            self.stop_at_once(out_of_disk)
        return self.reason

    def check_after_exit(self) -> None:
        """Take up the notice if a batch scheduler's TERM may be what ended a child process."""
        if allocation.has_job_had_term():
            self.check()

    def closed_after_stop(self) -> Result | None:
        """Return the result that replaces `cancelled`, if a `close` has followed the stop."""
        return None if self._cancelled() else self._closed()

    def stop_at_once(self, reason: Result) -> None:
        """Have the attempt killed with no grace period. An earlier reason stands."""
        self.reason = self.reason or reason
        self.is_urgent = True

    def check_disk(self) -> None:
        """Cut the grace period short if the job is filling the disk during it."""
        if out_of_disk := self.disk.check():
            self.stop_at_once(out_of_disk)

    def check_uploads(self) -> Result | None:
        """Return why uploads must stop, if they must: a cancellation, or the end of a notice."""
        if time.monotonic() >= self._after_notice(NOTICE_LIMIT):
            return make_result(
                "preempted", "The cloud took its worker back before its uploads ended."
            )
        return self._cancelled()

    def check_final_save(self) -> Result | None:
        """Return why the final checkpoint must be abandoned, if it must.

        A cancellation is no reason, since a cancelled job keeps its checkpoint too.
        """
        is_forgotten = not self._attempt_dir.is_claimed()
        is_late = time.monotonic() >= self._after_notice(NOTICE_LIMIT)
        return self.check_uploads() if is_forgotten or is_late else None

    def grace(self) -> float:
        """Return the seconds between TERM and KILL."""
        broken = self.reason and self.reason["outcome"] == "gpu_fault"
        return min(self._spec["stop_grace"], FAULT_GRACE if broken else NEVER)

    def preemption_kill_time(self) -> float:
        """Return when the job must be dead because of a preemption or an expiry, or `NEVER`."""
        data = self._spec.get("data")
        grace = CHECKPOINT_GRACE if data and data["checkpoint"] else NOTICE_GRACE
        return min(self._after_notice(grace), self._expiry_kill_time())

    def _expiry_kill_time(self) -> float:
        found = expiry.read(self._attempt_dir.home)
        return time.monotonic() + found.left - found.saving_time if found else NEVER

    def _cancelled(self) -> Result | None:
        if processes.readable([self.control], 0) or not self._attempt_dir.is_claimed():
            return make_result("cancelled", "It was cancelled.")
        return None

    def _closed(self) -> Result | None:
        if self._attempt_dir.has("closed"):
            return make_result("idle", "It was cancelled, and keeps its outputs.")
        return None

    def _after_notice(self, seconds: float) -> float:
        noticed = self._notice_time()
        return noticed + seconds * self._notice_scale

    def _notice_time(self) -> float:
        """Return when a preemption notice was first seen, or `NEVER`."""
        if self._noticed_at == NEVER and guard.has_notice(self._attempt_dir.home):
            self._noticed_at = time.monotonic()
            self._notice_scale = (
                guard.notice_seconds(self._attempt_dir.home) / guard.DEFAULT_NOTICE_SECONDS
            )
        return self._noticed_at
