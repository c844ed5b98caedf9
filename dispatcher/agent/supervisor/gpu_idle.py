"""Flags a job whose GPUs do nothing, and with a `gpu_idle_timeout` stops it after a warning.

Time counts only while a step's program runs, and with or without the dispatcher.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from ..base.attempt_dir import AttemptDir
from ..base.attempt_log import AttemptLog
from ..gpu import activity
from ..gpu.boards import Device
from ..protocol import GpuIdleFlag, Result, make_result
from ..spec import AttemptSpec
from .idle import in_words, warning_period

FLAG_AFTER = 900.0
"""The seconds of idle GPUs after which a job is flagged, unless it is warned sooner."""


class GpuIdleTimer:
    """Counts how long all of an attempt's GPUs have been idle together."""

    def __init__(
        self,
        attempt_dir: AttemptDir,
        spec: AttemptSpec,
        log: AttemptLog,
        notify_agent: Callable[[], None],
    ) -> None:
        self._attempt_dir = attempt_dir
        self._spec = spec
        self._log = log
        self._notify_agent = notify_agent
        self._noun = "GPU" if len(spec["gpus"]) == 1 else "GPUs"
        self._timeout = spec.get("gpu_idle_timeout")
        self._counted_until = 0.0
        self._seemingly_idle = 0.0
        """The seconds in which no work was seen. They decide the flag."""
        self._surely_idle = 0.0
        """The seconds in which no work can have been missed. They decide the stop."""
        self._flag: GpuIdleFlag | None = None

    def begin_step(self) -> None:
        """Count on from now, so that the time before a step's program starts is left out."""
        self._counted_until = time.monotonic()

    def check(self, devices: Sequence[Device]) -> Result | None:
        """Raise or clear the flag, and return the attempt's result once it must stop."""
        if not self._count(devices):
            return None
        if self._timeout:
            period = warning_period(self._timeout)
            warn_at = self._timeout - period
            if self._surely_idle >= warn_at:
                if not (self._flag and self._flag["is_warning"]):
                    self._surely_idle = warn_at  # The job gets the whole period after the warning.
                    self._warn(warn_at, period)
                return self._result() if self._surely_idle >= self._timeout else None
        if self._seemingly_idle >= FLAG_AFTER:
            message = f"Its {self._noun} did nothing in the last {in_words(FLAG_AFTER)}."
            self._set_flag({"message": message, "is_warning": False})
        else:
            self._set_flag(None)
        return None

    def close(self) -> None:
        """Clear the flag, since the steps are over."""
        self._set_flag(None)

    def _count(self, devices: Sequence[Device]) -> bool:
        """Bring the idle times up to this scan. Return False if it has been counted already."""
        readings = [device.idle.get(self._attempt_dir.attempt) for device in devices]
        known = [reading for reading in readings if reading]
        if len(known) < len(readings):
            self._seemingly_idle = self._surely_idle = 0
            return True
        scanned_at = min(device.scanned_at for device in devices)
        # A supervisor that was held up reads old scans first, and work may have resumed since.
        is_stale = time.monotonic() - scanned_at > activity.LONGEST_GAP
        passed = scanned_at - self._counted_until
        if passed <= 0 or is_stale:
            return False
        self._counted_until = scanned_at
        self._seemingly_idle = min(self._seemingly_idle + passed, *(each[0] for each in known))
        self._surely_idle = min(self._surely_idle + passed, *(each[1] for each in known))
        return True

    def _limit(self) -> str:
        pool = self._spec.get("gpu_idle_pool")
        whose = f"pool {pool}'s" if pool else "its"
        return f"{whose} gpu_idle_timeout of {in_words(self._timeout or 0)}"

    def _warn(self, idle_for: float, period: float) -> None:
        warning = (
            f"Its {self._noun} did nothing for {in_words(idle_for)}, and {self._limit()} will "
            f"stop it within {in_words(period)}; 1% use of a GPU keeps it."
        )
        self._log.write("stderr", f"dispatcher: {warning}\n".encode())
        self._set_flag({"message": warning, "is_warning": True})

    def _result(self) -> Result:
        data = self._spec.get("data")
        if data and data["checkpoint"]:
            advice = "`dispatcher rerun --resume` carries on from its last checkpoint"
        else:
            advice = "`dispatcher rerun` starts it anew"
        why = f"its {self._noun} did nothing for {self._limit()}"
        return make_result("gpu_idle", f"It was stopped, since {why}; {advice}.")

    def _set_flag(self, flag: GpuIdleFlag | None) -> None:
        if flag != self._flag:
            self._flag = flag
            self._attempt_dir.try_write("gpu_idle.json", flag)
            self._notify_agent()
