"""The agent's view of one attempt: it starts or adopts the supervisor, and reports its progress."""

from __future__ import annotations

import base64
import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from .base import processes
from .base.attempt_dir import AttemptDir
from .base.logfile import TAIL, LogFile
from .base.result_file import make_durable, read_result
from .protocol import LOG_CHUNK, STREAMS, GpuReading, encode, shortened
from .spare_directories import SpareDirectories
from .spec import AttemptSpec
from .supervisor import supervisor
from .supervisor_pool import SupervisorPool

_ORIGINS_PER_MESSAGE = 16
"""How many origins fit in one protocol line, even with the longest paths and URLs."""
COMMIT_WAIT = 1.0
"""The seconds for which the dispatcher may take to commit a result, before that is synced here."""
_NO_RESULT = {
    "outcome": "lost",
    "message": "The attempt left no result: its supervisor died, or the worker's disk is full.",
}


class Attempt:
    """One attempt, and how much of its progress has been sent on the current connection."""

    def __init__(self, attempt_dir: AttemptDir) -> None:
        self.attempt_dir = attempt_dir
        self.status_fifo: int | None = None
        """The read end of the FIFO that the supervisor writes to when it has progress to report.

        None once the supervisor has finished or died.
        """
        self._offsets: dict[str, int] | None = None
        """The bytes sent so far of each requested log. None unless the attempt is followed."""
        self._unreported_milestones = ["started", "uploading"]
        self._origins_unreported = True
        self._cleanup_forked = False
        self.sync_at: float | None = None
        """When, on the monotonic clock, `sync_result` is due. None if it need not be called."""
        self._result: dict[str, Any] | None = None
        """The result, from when the supervisor has gone until the result is sent."""
        self._usage_version: tuple[int, int] | None = None
        """The inode and the time of the `usage.json` that was last sent."""

    @classmethod
    def start(
        cls,
        attempt_dir: AttemptDir,
        spec: AttemptSpec,
        supervisor_pool: SupervisorPool,
        spares: SpareDirectories,
    ) -> Attempt:
        """Create the attempt's directory, and hand the attempt to a supervisor from the pool."""
        spares.make(attempt_dir)
        attempt_dir.write_in_place("order.json", spec)
        attempt_dir.reserve("result.json")
        attempt = cls(attempt_dir)
        if not spec.get("data"):
            attempt._unreported_milestones.remove("uploading")
            attempt._origins_unreported = any(step["image"] for step in spec["steps"])
        # Open the FIFO before the supervisor starts, so that an immediate stop is not missed.
        control = attempt_dir.open_fifo("control", os.O_RDWR)
        try:
            with contextlib.suppress(BlockingIOError):
                os.read(control, 2**16)  # A spare FIFO must not bring its last attempt's stop.
            attempt._start_supervisor(
                lambda status_fifo: supervisor_pool.assign(attempt_dir, status_fifo, control)
            )
        finally:
            os.close(control)
        return attempt

    @classmethod
    def presume_lost(cls, attempt_dir: AttemptDir, spec: AttemptSpec) -> Attempt:
        """Record as lost, without running it, an attempt that may have run before a restart."""
        os.mkdir(attempt_dir.path)
        attempt_dir.write_in_place("order.json", spec)
        attempt_dir.claim()
        attempt = cls.adopt(attempt_dir)
        assert attempt
        return attempt

    @classmethod
    def adopt(cls, attempt_dir: AttemptDir) -> Attempt | None:
        """Take over an attempt from an earlier agent.

        Returns None if that agent died before it could start the attempt.
        """
        attempt = cls(attempt_dir)
        attempt.status_fifo = attempt_dir.open_fifo("pulse", os.O_RDONLY)
        attempt.drain_status_fifo()
        if attempt.status_fifo is None and not attempt_dir.is_claimed():
            return None
        return attempt

    def _start_supervisor(self, start: Callable[[int], object]) -> None:
        """Open both ends of the status FIFO, and call `start` with the supervisor's end."""
        # The supervisor's end is open for reading too, or it would get SIGPIPE with no agent there.
        supervisor_end = self.attempt_dir.open_fifo("pulse", os.O_RDWR)
        try:
            self.status_fifo = self.attempt_dir.open_fifo("pulse", os.O_RDONLY)
            start(supervisor_end)
        except OSError:
            self.close()
            raise
        finally:
            os.close(supervisor_end)

    def drain_status_fifo(self) -> None:
        """Empty the status FIFO, and close it if the supervisor has gone.

        If the supervisor left no result, fork a process, at most once, to clean up and write one.
        """
        assert self.status_fifo is not None
        try:
            while os.read(self.status_fifo, 2**16):
                pass
        except BlockingIOError:
            return
        self.close()
        self._result = read_result(self.attempt_dir)
        self.sync_at = time.monotonic() + COMMIT_WAIT
        if not self._result and self.attempt_dir.is_claimed() and not self._cleanup_forked:
            self._cleanup_forked = True
            self._start_supervisor(self._fork_cleanup)

    def sync_result(self) -> None:
        """Make the result, if there is one, survive a restart of the machine."""
        self.sync_at = None
        make_durable(self.attempt_dir)

    def _fork_cleanup(self, status_fifo: int) -> None:
        processes.fork(lambda: supervisor.finish_orphaned(self.attempt_dir), keep=[status_fifo])

    def close(self) -> None:
        """Stop listening to the supervisor, which keeps running."""
        if self.status_fifo is not None:
            os.close(self.status_fifo)
            self.status_fifo = None

    def summary(self) -> dict[str, Any] | None:
        """Return the attempt's entry in the `hello` message, or None if its spec is unreadable."""
        spec = self.attempt_dir.read("order.json")
        if not spec:
            return None
        return {name: spec[name] for name in ("container", "variant", "gpus") if name in spec}

    def follow(self, offsets: dict[str, int] | None) -> None:
        """Start reporting the logs from `offsets` on, then the result. None skips the logs."""
        if offsets is None:
            self._offsets = {}
        else:
            self._offsets = {stream: offsets.get(stream, 0) for stream in STREAMS}

    @property
    def is_followed(self) -> bool:
        """Whether the dispatcher has asked for the attempt's result and has yet to get it."""
        return self._offsets is not None

    def milestone_messages(self) -> bytes:
        """Return the `origins`, `started` and `uploading` messages that are ready and unsent."""
        messages = b""
        while self._unreported_milestones:
            name = self._unreported_milestones[0]
            reached_at = (self._result or {}).get(name) or self.attempt_dir.read(name)
            if not reached_at:
                break
            messages += self._origin_messages()
            self._unreported_milestones.remove(name)
            ago = max(0, time.time() - reached_at)
            messages += encode(name, attempt=self.attempt_dir.attempt, ago=ago)
        return messages

    def _origin_messages(self) -> bytes:
        if not self._origins_unreported:
            return b""
        self._origins_unreported = False
        origins = self.attempt_dir.read("origins.json") or []
        return b"".join(
            encode(
                "origins",
                attempt=self.attempt_dir.attempt,
                first=first,
                origins=origins[first : first + _ORIGINS_PER_MESSAGE],
            )
            for first in range(0, len(origins), _ORIGINS_PER_MESSAGE)
        )

    def next_messages(self, before_ending: Callable[[list[GpuReading] | None], bytes]) -> bytes:
        """Return the next few messages to send, or b"" if there are none at the moment.

        Milestones come first, then usage, logs and the result. `before_ending` is given the GPU
        readings that were saved with the result, and returns the messages that precede `ended`.
        """
        if self._offsets is None:
            return b""
        id = self.attempt_dir.attempt
        progress = self.milestone_messages() + self._usage_message()
        logs = b"".join(self._log_message(stream, self._offsets) for stream in self._offsets)
        if logs or self.status_fifo is not None:
            return progress + logs
        self._offsets = None
        result = self._result or read_result(self.attempt_dir) or dict(_NO_RESULT)
        self._result = None
        result.pop("started", None)
        now = time.time()
        ago = max(0, now - result.pop("at", now))
        for step in result.get("steps", ()):
            step.update({key: max(0, now - step[key]) for key in ("started", "ended")})
        result["message"] = shortened(result["message"])
        preamble = before_ending(result.pop("gpus", None))
        return progress + preamble + encode("ended", attempt=id, ago=ago, **result)

    def report_lost(self, error: Exception) -> bytes:
        """Ask the supervisor to stop, and return an `ended` message with the outcome `lost`."""
        self._offsets = None
        self.attempt_dir.ask_to_stop()
        message = shortened(f"The agent could not report on the attempt: {error!r}")
        return encode("ended", attempt=self.attempt_dir.attempt, outcome="lost", message=message)

    def _usage_message(self) -> bytes:
        """Return a `usage` message if the supervisor has written a report that is not yet sent."""
        if not self.attempt_dir.has("usage.json"):
            return b""
        try:
            status = os.stat(self.attempt_dir.file("usage.json"))
        except OSError:
            return b""
        version = status.st_ino, status.st_mtime_ns
        if version == self._usage_version:
            return b""
        self._usage_version = version
        report = self.attempt_dir.read("usage.json")
        return encode("usage", attempt=self.attempt_dir.attempt, **report) if report else b""

    def _log_message(self, stream: str, offsets: dict[str, int]) -> bytes:
        # Most calls find no log at all, and two stats cost far less than a read.
        if not (self.attempt_dir.has(stream) or self.attempt_dir.has(f"{stream}{TAIL}")):
            return b""
        offset, data = LogFile(self.attempt_dir.path / stream).read(offsets[stream], LOG_CHUNK)
        if not data:
            return b""
        offsets[stream] = offset + len(data)
        text = base64.b64encode(data).decode()
        return encode(
            "log", attempt=self.attempt_dir.attempt, stream=stream, offset=offset, data=text
        )
