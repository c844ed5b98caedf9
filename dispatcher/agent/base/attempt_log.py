"""Writes an attempt's output to its log files. A full disk never holds the job up.

A disk is often full for just a moment, as when another job's image pull does not fit. Output that
cannot be written is therefore buffered in memory and written later. Once that buffer has
overflowed, such output is dropped.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from ..protocol import LOG_LOSS, STREAMS
from .attempt_dir import AttemptDir
from .failures import printable
from .logfile import LogFile
from .masking import Masker

FULL_DISK_TIMEOUT = 10.0
"""How many seconds to wait for disk space for buffered output, once the job has ended."""
_MAX_BUFFERED_BYTES = 2**20
_MAX_STARTUP_ERROR_BYTES = 8192
_MAX_REMARKS = 10


class AttemptLog:
    """An attempt's stdout and stderr logs, with secrets masked and each capped at `cap` bytes."""

    def __init__(self, attempt_dir: AttemptDir, cap: int, on_output: Callable[[], object]) -> None:
        self._attempt_dir = attempt_dir
        self._logs: dict[str, LogFile] = {}
        self._offsets = dict.fromkeys(STREAMS, 0)
        self._buffers = {stream: bytearray() for stream in STREAMS}
        self._cap = cap
        self._on_output = on_output
        self._masker = Masker()
        self._remarks: set[str] = set()
        self._lock = threading.Lock()
        """Guards the logs: background tasks add remarks and secrets while a step writes."""
        self._startup_error: bytes | None = b""
        self.loss_reason: str | None = None
        """Why some output is missing from the logs, or None if none is."""

    def begin_step(self) -> None:
        """Start collecting a new step's `startup_error`."""
        self._startup_error = b""

    def end_step(self) -> None:
        """Write the output that was held back because it might have been the start of a secret."""
        with self._lock:
            for stream in STREAMS:
                self._append(stream, self._masker.flush(stream))

    def size(self, stream: str) -> int:
        """Return how many bytes the stream has had, including any that were dropped."""
        return self._offsets[stream]

    def mask_secret(self, secret: bytes) -> None:
        """Mask this secret in all later output."""
        with self._lock:
            self._masker.add(secret)

    def masked(self, message: str | None) -> str | None:
        """Return the message as printable text, with secrets masked."""
        if not message:
            return message
        return self._masker.mask(printable(message).encode()).decode(errors="replace")

    def add_remark(self, remark: str) -> None:
        """Add a `dispatcher:` line to stderr, unless it is a repeat or there are too many."""
        with self._lock:
            if remark not in self._remarks and len(self._remarks) < _MAX_REMARKS:
                self._remarks.add(remark)
                self._append("stderr", f"dispatcher: {self.masked(remark)}\n".encode())

    def startup_error(self) -> bytes:
        """Return the step's whole output if that is just a few lines on stderr, or else b"".

        That is what an engine prints when it cannot start the program.
        """
        return self._startup_error or b""

    def write(self, stream: str, data: bytes) -> None:
        """Mask and append a chunk of the running step's output."""
        if self._startup_error is not None:
            output = self._startup_error + data
            if stream == "stderr" and len(output) <= _MAX_STARTUP_ERROR_BYTES:
                self._startup_error = output
            else:
                self._startup_error = None
        with self._lock:
            self._append(stream, self._masker.feed(stream, data))

    def _append(self, stream: str, data: bytes) -> None:
        if not data:
            return
        if stream not in self._logs:
            self._logs[stream] = LogFile(self._attempt_dir.path / stream)
        buffer = self._buffers[stream]
        buffer.extend(data)
        self._offsets[stream] += len(data)
        problem = self._flush()
        if problem and (self.loss_reason or len(buffer) > _MAX_BUFFERED_BYTES):
            buffer.clear()
            self.loss_reason = problem
        self._on_output()

    def _flush(self) -> str | None:
        """Write the buffers to disk. Returns why some output is still buffered, if any is."""
        problem = None
        for stream, buffer in self._buffers.items():
            try:
                if buffer:
                    start = self._offsets[stream] - len(buffer)
                    self._logs[stream].write(start, bytes(buffer), self._cap)
                    buffer.clear()
            except OSError as error:
                problem = f"{LOG_LOSS}: {error.strerror}."
        return problem

    def finish(self) -> None:
        """Write the buffered output, waiting a while for disk space."""
        deadline = time.monotonic() + FULL_DISK_TIMEOUT
        with self._lock:
            problem = self._flush()
            while problem and time.monotonic() < deadline:
                time.sleep(0.05)
                problem = self._flush()
        self.loss_reason = problem or self.loss_reason

    def sync(self) -> None:
        """Make the logs survive a power failure."""
        for log in self._logs.values():
            log.sync()
