"""Serves a connection that begins with `exec`: runs one command, and relays its streams.

Neither direction is read faster than the other end takes it. The command ends with the connection.
"""

from __future__ import annotations

import base64
import contextlib
import errno
import os
import select
import signal
import subprocess
import time
from typing import Any

from ..protocol import SHELL_CHUNK, Refused
from ..runner.runners import exit_code
from .command import Command
from .targets import ExecTarget
from .wire import HUNG_UP, Wire

_MAX_STARTUP_ERROR_BYTES = 8192
_PIPE_CAPACITY = 2**20
"""The most that a pipe holds. More output after an exit comes from processes left behind."""
_KILLED = 128 + signal.SIGKILL
_CONTAINER_EXIT_DELAY = 2.0
"""The seconds from the death of a container's processes until its engine's client exits."""
_CANNOT_RUN = 126
_NOT_FOUND = 127


def serve(target: ExecTarget, request: dict[str, Any], wire: Wire) -> None:
    """Run the command of an `exec` request in `target`, and report how it ended."""
    try:
        ending = _Relay(target, wire).run(request["argv"], request["terminal"])
    finally:
        target.clean_up()
    wire.finish("exited", **ending)


def _could_not_run(program: str, reason: str) -> dict[str, Any]:
    code = _NOT_FOUND if reason == os.strerror(errno.ENOENT) else _CANNOT_RUN
    return {"code": code, "message": f"{program!r} could not be run: {reason}"}


class _Relay:
    """The event loop that copies bytes between the connection and one command."""

    def __init__(self, target: ExecTarget, wire: Wire) -> None:
        self._target = target
        self._wire = wire
        self._input = bytearray()
        self._input_ended = False
        self._first_output = b""

    def run(self, argv: list[str], terminal: Any) -> dict[str, Any]:
        """Run the command to its end, and return the fields of the `exited` message."""
        term = terminal["name"] if terminal else None
        launch = self._target.launch(argv, term)
        program = (argv or launch.argv)[0]
        try:
            command = self._target.start(launch, terminal)
        except OSError as error:
            if error.filename == launch.argv[0] == program:
                return _could_not_run(program, error.strerror or "")
            raise Refused(f"the command could not be started: {error}") from None
        except subprocess.SubprocessError:
            raise Refused("the job's container cannot be entered") from None
        try:
            code = self._relay_until_exit(command)
        except BaseException:
            self._target.kill(command)
            raise
        output = self._first_output.decode(errors="replace")
        if reason := self._target.exec_failure(program, code, output):
            return _could_not_run(program, reason)
        if code:
            self._target.check_engine()
            if command.has_failed_to_start(output):
                raise Refused("the engine could not run the command")
        return {"code": code}

    def _relay_until_exit(self, command: Command) -> int:
        while (returncode := command.process.poll()) is None:
            self._check_target()
            self._handle_messages(command)
            self._transfer(command)
        for descriptor in list(command.outputs):
            limit = self._wire.backlog + 2 * _PIPE_CAPACITY
            while self._wire.backlog < limit and self._read(command, descriptor):
                pass
        code = exit_code(returncode)
        if code == _KILLED:
            # If the end of the step is what killed the command, report that instead.
            deadline = time.monotonic() + _CONTAINER_EXIT_DELAY
            while time.monotonic() < deadline:
                self._check_target()
                self._wire.wait({}, reading=False)
        return code

    def _check_target(self) -> None:
        if self._target.has_ended():
            raise Refused("the job's program has ended, and so the command was killed")

    def _handle_messages(self, command: Command) -> None:
        for message in self._wire.messages():
            if message["op"] == "input" and not self._input_ended:
                self._input += base64.b64decode(message["data"])
            elif message["op"] == "resize":
                command.resize(message["rows"], message["columns"])
            elif message["op"] == "eof" and command.has_terminal:
                self._input += b"\x04"
            elif message["op"] == "eof":
                self._input_ended = True
        if self._input or self._input_ended:
            command.open_input()
        if self._input_ended and not self._input:
            command.close_input()

    def _transfer(self, command: Command) -> None:
        wanted = {}
        if self._wire.backlog < SHELL_CHUNK:
            wanted.update(dict.fromkeys(command.outputs, select.POLLIN))
        if self._input and command.input is not None:
            wanted[command.input] = select.POLLOUT
        ready = self._wire.wait(wanted, reading=len(self._input) < SHELL_CHUNK)
        if command.input is not None and command.input in ready:
            self._write_input(command, ready[command.input])
        for descriptor in ready.keys() & command.outputs.keys():
            self._read(command, descriptor)

    def _write_input(self, command: Command, events: int) -> None:
        with contextlib.suppress(BlockingIOError):
            if not events & HUNG_UP:
                with contextlib.suppress(ConnectionError):
                    del self._input[: command.write(self._input)]
                    return
            self._input.clear()  # The command wants no more.
            self._input_ended = True

    def _read(self, command: Command, descriptor: int) -> bool:
        """Queue one chunk of the command's output. Returns False if there was none."""
        try:
            data = os.read(descriptor, SHELL_CHUNK)
        except BlockingIOError:
            return False
        except OSError:  # A closed terminal gives an error instead of EOF.
            data = b""
        if not data:
            command.close_output(descriptor)
            return False
        if stream := command.outputs[descriptor]:
            self._first_output += data[: _MAX_STARTUP_ERROR_BYTES - len(self._first_output)]
            self._wire.send("output", stream=stream, data=base64.b64encode(data).decode())
        return True
