"""The supervisor's end of a job's terminal or stdin, which outlasts every client and agent.

Stdin is closed only once its sender has said that it is whole. So a lost connection leaves the job
waiting, and never looks like the end of its input.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import time
from collections.abc import Callable

from ..base import console_socket, terminals
from ..base.attempt_dir import AttemptDir
from ..base.attempt_log import AttemptLog
from ..base.console_socket import HEADER, STATUS
from ..protocol import SHELL_CHUNK
from ..spec import Terminal

ECHO_DELAY = 0.05
"""The seconds of silence after which a terminal shows what might have been a secret's start."""
_MAX_FINAL_READS = 256
"""More output than this after the job's exit comes from processes that it left behind."""


class Console:
    """One step's terminal, or the pipe to its stdin, and the agents that are attached to it."""

    def __init__(self, attempt_dir: AttemptDir, terminal: Terminal | None, log: AttemptLog) -> None:
        self._log = log
        self._is_terminal = terminal is not None
        if terminal:
            self._ours, self.job_end = os.openpty()
            terminals.resize(self._ours, terminal["rows"], terminal["columns"])
        else:
            self.job_end, self._ours = os.pipe()
        os.set_blocking(self._ours, False)
        self._descriptors = {self._ours, self.job_end}
        self._listener = console_socket.listen(attempt_dir)
        self._clients: dict[socket.socket, bytes] = {}
        """The attached agents, each with the last status that it was sent."""
        self._pending = bytearray()
        self._received = 0
        self._is_whole = False
        self._last_output: float | None = None

    @property
    def is_abandoned(self) -> bool:
        """Whether the job may be waiting for more of its stdin, and nobody is there to send it."""
        return not (self._is_terminal or self._is_whole or self._clients)

    @property
    def holds_output(self) -> bool:
        """Whether `serve` must be called again soon, even if no descriptor is ready."""
        return self._last_output is not None

    def job_started(self) -> None:
        """Close our copy of the job's stdin, so that a write shows when the job has closed it."""
        if not self._is_terminal:
            self._close(self.job_end)

    def poll_events(self) -> dict[int, int]:
        """Return the events to wait for before the next `serve`, by descriptor."""
        events = {self._listener.fileno(): select.POLLIN}
        if not self._pending:
            events.update((client.fileno(), select.POLLIN) for client in self._clients)
        ours = select.POLLIN if self._is_terminal else 0
        if self._pending:
            ours |= select.POLLOUT
        if ours:
            events[self._ours] = ours
        return events

    def serve(self, sink: Callable[[str, bytes], None]) -> None:
        """Move what input and output can be moved without waiting."""
        with contextlib.suppress(BlockingIOError):
            client, _ = self._listener.accept()
            client.setblocking(False)
            self._clients[client] = b""
        for client in list(self._clients):
            if not self._pending:
                self._receive(client)
        self._write_input()
        if self._is_terminal:
            self._read_output(sink)
        status = STATUS.pack(self._received, self._is_whole, self._log.size("stdout"))
        for client, last in self._clients.items():
            if status != last:
                with contextlib.suppress(OSError):  # The next call tries again.
                    client.send(status)
                    self._clients[client] = status

    def drain(self, sink: Callable[[str, bytes], None]) -> None:
        """Pass on what the terminal still holds, after the job has exited."""
        for _ in range(_MAX_FINAL_READS):
            if not (self._is_terminal and self._read_output(sink)):
                return

    def close(self) -> None:
        """Disconnect the agents, and close the terminal or the pipe."""
        for each in (self._listener, *self._clients):
            each.close()
        for descriptor in list(self._descriptors):
            self._close(descriptor)

    def _close(self, descriptor: int) -> None:
        if descriptor in self._descriptors:
            self._descriptors.remove(descriptor)
            os.close(descriptor)

    def _receive(self, client: socket.socket) -> None:
        try:
            packet = client.recv(HEADER.size + SHELL_CHUNK)
        except BlockingIOError:
            return
        except OSError:
            packet = b""
        if not (packet and self._handle(packet)):
            del self._clients[client]
            client.close()

    def _handle(self, packet: bytes) -> bool:
        """Act on one packet. Returns False if it would leave a gap in stdin, or cut it short."""
        kind, number = HEADER.unpack_from(packet)
        data = packet[HEADER.size :]
        if self._is_terminal:
            if kind == console_socket.RESIZE:
                terminals.resize(self._ours, *divmod(number, 2**16))
            self._pending += data
        elif self._is_whole:
            pass
        elif kind == console_socket.INPUT and number <= self._received:
            fresh = data[self._received - number :]  # An earlier connection may have sent some.
            self._pending += fresh
            self._received += len(fresh)
        elif kind == console_socket.END and number == self._received:
            self._is_whole = True
        else:
            return False
        return True

    def _write_input(self) -> None:
        try:
            if self._pending:
                del self._pending[: os.write(self._ours, self._pending)]
        except BlockingIOError:
            pass
        except OSError:  # The job wants no more.
            self._pending.clear()
            self._is_whole = not self._is_terminal
        if self._is_whole and not self._pending:
            self._close(self._ours)

    def _read_output(self, sink: Callable[[str, bytes], None]) -> bool:
        """Pass on one chunk of the terminal's output. Returns False if there was none."""
        with contextlib.suppress(OSError):
            if data := os.read(self._ours, SHELL_CHUNK):
                sink("stdout", data)
                self._last_output = time.monotonic()
                return True
        if self._last_output and time.monotonic() >= self._last_output + ECHO_DELAY:
            self._last_output = None
            self._log.end_step()  # Otherwise a typed letter that begins a secret would not show.
        return False
