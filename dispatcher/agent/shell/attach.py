"""Serves a connection that begins with `attach`: the job's own output, and its terminal or stdin.

The output is read from the attempt's logs, so a client can resume at any offset, here or from the
dispatcher's copy. The job goes on when the connection ends.
"""

from __future__ import annotations

import base64
import select
import socket
from collections import deque
from typing import Any, NoReturn

from ..base import console_socket
from ..base.attempt_dir import AttemptDir
from ..base.console_socket import HEADER, STATUS
from ..base.logfile import LogFile
from ..protocol import SHELL_CHUNK, Refused
from .wire import Wire

_ENDED = "the job's program has ended"


def serve(attempt_dir: AttemptDir, offsets: dict[str, int], wire: Wire) -> NoReturn:
    """Relay until the job's program ends, and then raise `Refused`.

    `offsets` says where to start in each log that is wanted; a negative one counts from the end. A
    connection that wants no log is there to send the job's stdin.
    """
    spec = attempt_dir.read("order.json") or {}
    console = None
    if spec.get("terminal") if offsets else spec.get("stdin"):
        try:
            console = console_socket.connect(attempt_dir)
        except OSError:
            raise Refused(_ENDED) from None
    _Attachment(attempt_dir, offsets, wire, console).run()


class _Attachment:
    """The event loop that joins the connection to an attempt's logs and console."""

    def __init__(
        self,
        attempt_dir: AttemptDir,
        offsets: dict[str, int],
        wire: Wire,
        console: socket.socket | None,
    ) -> None:
        self._attempt_dir = attempt_dir
        self._wire = wire
        self._console = console
        self._logs = {stream: LogFile(attempt_dir.path / stream) for stream in offsets}
        self._offsets = {
            stream: offset if offset >= 0 else max(0, self._logs[stream].size() + offset)
            for stream, offset in offsets.items()
        }
        self._packets: deque[bytes] = deque()
        self._reported: tuple[int, bool] | None = None

    def run(self) -> NoReturn:
        """Relay in both directions, neither faster than the other end takes it."""
        self._wire.send("attached", offsets=self._offsets)
        while self._attempt_dir.is_claimed() and not self._attempt_dir.has("result.json"):
            self._send_output()
            for message in self._wire.messages():
                self._queue(message)
            wanted = {}
            if self._console:
                writing = select.POLLOUT if self._packets else 0
                wanted[self._console.fileno()] = select.POLLIN | writing
            self._wire.wait(wanted, reading=not self._packets)
            if self._console and not self._exchange(self._console):
                break
        self._send_output()
        raise Refused(_ENDED)

    def _send_output(self) -> None:
        for stream, log in self._logs.items():
            while self._wire.backlog < 4 * SHELL_CHUNK:
                offset, data = log.read(self._offsets[stream], SHELL_CHUNK)
                if not data:
                    break
                self._offsets[stream] = offset + len(data)
                text = base64.b64encode(data).decode()
                self._wire.send("output", stream=stream, offset=offset, data=text)

    def _queue(self, message: dict[str, Any]) -> None:
        if not self._console:
            return
        if message["op"] == "input":
            header = HEADER.pack(console_socket.INPUT, message["offset"])
            self._packets.append(header + base64.b64decode(message["data"]))
        elif message["op"] == "eof":
            self._packets.append(HEADER.pack(console_socket.END, message["offset"]))
        elif message["op"] == "resize":
            size = message["rows"] * 2**16 + message["columns"]
            self._packets.append(HEADER.pack(console_socket.RESIZE, size))

    def _exchange(self, console: socket.socket) -> bool:
        """Report the console's status and send it packets. Returns False once it has closed."""
        try:
            while self._packets:
                console.send(self._packets[0])
                self._packets.popleft()
        except BlockingIOError:
            pass
        except OSError:
            return False
        try:
            while status := console.recv(STATUS.size):
                size, ended, _ = STATUS.unpack(status)
                if not self._logs and self._reported != (size, ended):
                    self._reported = size, ended
                    self._wire.send("received", size=size, ended=ended)
        except BlockingIOError:
            return True
        except OSError:
            pass
        return False
