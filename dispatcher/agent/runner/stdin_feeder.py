"""Sends a Podman container its stdin through a client of its own.

One client cannot carry both directions. If the job exits with input unread, conmon's close resets
the socket, and the client drops the output that it has not yet read, with no error.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from ..base import processes

_SCRIPT = """
trap : TERM
podman wait --condition=running --interval=20ms "$1" </dev/null >/dev/null &&
    podman attach --detach-keys= "$1" >/dev/null
echo $?
"""
"""It prints its status, since the supervisor reaps every child but the step's own.

A batch scheduler's TERM to every process must not end it, and with it the job's grace.
"""
_SUCCEEDED = b"0\n"
_NEVER_ATTACHED = b"125\n"


class StdinFeeder:
    """A `podman attach` that copies `stdin` to a container, from when that runs until it exits."""

    def __init__(self, container: str, stdin: int, directory: Path) -> None:
        self._shell = subprocess.Popen(
            ["sh", "-c", _SCRIPT, "sh", container],
            cwd=directory,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.silent_stdin, self._held_open = os.pipe()
        """The stdin for the client that reads the output. Its end would also end the job's."""
        self._printed: bytes | None = None

    @property
    def has_ended(self) -> bool:
        """Whether the job can get no more input. A feeder in good order outlasts the job."""
        return self._status() is not None

    @property
    def may_have_cut_input(self) -> bool:
        """Whether it failed once attached, which the job would have taken for the input's end."""
        return self._status() not in (None, _SUCCEEDED, _NEVER_ATTACHED)

    def close(self) -> None:
        """End the feeder. Call this once the container is gone."""
        if not self.has_ended:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.communicate()
        os.close(self.silent_stdin)
        os.close(self._held_open)

    def _status(self) -> bytes | None:
        """Return what the shell printed: nothing if it was killed, and None while it runs."""
        assert self._shell.stdout
        pipe = self._shell.stdout.fileno()
        if self._printed is None and processes.readable([pipe], 0):
            self._printed = os.read(pipe, 16)
        return self._printed
