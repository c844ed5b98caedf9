"""A `podman exec` whose input goes straight to conmon, the process that holds its streams.

Podman's client drops the last output of a command that leaves input unread, as
`runner/stdin_feeder.py` explains. Podman has no way to attach a second client to an `exec`, but
conmon takes any number of connections on the socket `attach` in its working directory.
"""

from __future__ import annotations

import os
import re
import socket
import time
from pathlib import Path

from ..base import processes
from ..engine.engines import COMMAND_TIMEOUT
from ..protocol import Refused
from ..spec import Terminal
from .command import Command, Launch

_MAX_PACKET = 32768
"""conmon cuts a longer packet short."""
_PODMANS_CODES = 125, 126, 127, 255
"""The exit codes that `podman exec` gives when the runtime fails."""
_RUNTIME_FAILURE = re.compile(r"Error: .*: OCI (runtime|permission) .*\n")


class PodmanCommand(Command):
    """A running `podman exec --interactive`. It has no `input` until `open_input` finds conmon."""

    def __init__(self, launch: Launch, terminal: Terminal | None) -> None:
        processes.set_subreaper()  # conmon daemonises, and so becomes our child.
        super().__init__(launch, terminal)
        # The client's own stdin stays open and silent, since its end would also end the command's.
        self.input = None
        self._socket: socket.socket | None = None
        self._connect_by: float | None = None

    def has_failed_to_start(self, output: str) -> bool:
        """Podman has failed if it started no conmon, or gave the runtime's error and its code."""
        has_podmans_code = self.process.returncode in _PODMANS_CODES
        return not _conmon() or (has_podmans_code and bool(_RUNTIME_FAILURE.fullmatch(output)))

    def known_processes(self) -> list[int]:
        """Return the processes below conmon that are in the container's pid namespace.

        A rootless agent may signal those of its subordinate ids, but cannot read their tag.
        """
        conmon = _conmon()
        below = processes.descendants(conmon) if conmon else []
        return [pid for pid in below if len(processes.status(pid, "NSpid")) > 1]

    def open_input(self) -> None:
        if self._socket:
            return
        self._connect_by = self._connect_by or time.monotonic() + COMMAND_TIMEOUT
        conmon = _conmon()
        try:
            self._socket = _connect(conmon, self.has_terminal)
        except OSError as error:
            # As a rule conmon is not yet ready, or the command has already ended.
            has_ended = conmon and processes.has_ended(conmon)
            if time.monotonic() > self._connect_by and not has_ended:
                raise Refused(f"the command cannot be sent its input: {error}") from None
            return
        self.input = os.dup(self._socket.fileno())
        # conmon sends every connection a copy of the output, and waits until that is taken.
        self.outputs[os.dup(self._socket.fileno())] = None

    def write(self, data: bytearray) -> int:
        return super().write(data[:_MAX_PACKET])

    def close_input(self) -> None:
        if self._socket and self.input is not None:
            self._socket.shutdown(socket.SHUT_WR)
        super().close_input()


def _conmon() -> int | None:
    """Return the pid of the command's conmon, even after its exit, or None if none has started."""
    ours = os.getpid()
    children = (pid for pid in processes.descendants(ours) if processes.parent(pid) == ours)
    return next(filter(processes.is_container_shim, children), None)


def _connect(conmon: int | None, has_terminal: bool) -> socket.socket:
    """Connect to conmon, or raise `OSError` if it is not ready."""
    if not conmon:
        raise OSError("Podman has started no conmon")
    # Podman's client must connect first, or ours alone may get the first output. conmon's child
    # waits for that before it executes the runtime.
    if all(processes.name(pid) in ("conmon", None) for pid in processes.descendants(conmon)):
        raise OSError("conmon has not started the command")
    # A connection makes conmon's end of the terminal non-blocking, but only if that exists by then.
    # Otherwise unread input would block conmon, and with it the output.
    descriptors = Path(f"/proc/{conmon}/fd")
    if has_terminal and all(each.readlink().name != "ptmx" for each in descriptors.iterdir()):
        raise OSError("conmon has no terminal")
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.connect(f"/proc/{conmon}/cwd/attach")  # The real path is too long for a socket.
    except OSError:
        connection.close()
        raise
    connection.setblocking(False)
    return connection
