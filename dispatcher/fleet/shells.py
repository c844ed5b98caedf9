"""Runs a user's interactive command on a worker: through a separate agent connection, or directly
over SSH.
"""

import asyncio
import base64
import contextlib
import shlex
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import asyncssh

from dispatcher.agent import protocol
from dispatcher.agent.spec import Terminal
from dispatcher.fleet import messages, ssh
from dispatcher.fleet.line_reader import LineReader, parse
from dispatcher.fleet.streams import LinkError, Reader, Stream
from dispatcher.store.store import Identity

_MAX_MISSED_HEARTBEATS = 4
SILENCE_LIMIT = _MAX_MISSED_HEARTBEATS * protocol.SHELL_HEARTBEAT
"""The seconds without a message after which the agent of a command or a tunnel counts as lost."""

Sink = Callable[[str, bytes], Awaitable[None]]
"""A function that takes a stream's name and a chunk of its output. While it waits, the command is
held up."""


@dataclass(frozen=True, slots=True)
class Request:
    """A command to run, and its terminal if it is to have one."""

    argv: Sequence[str]
    """The command and its arguments. On the worker itself, an empty list starts a shell."""
    terminal: Terminal | None


@dataclass(frozen=True, slots=True)
class Exit:
    """How a command ended."""

    code: int | None
    """The exit code, or None if the command never began or was cut short."""
    message: str | None = None


class Shell(Protocol):
    """A running command's input and output."""

    async def write(self, data: bytes) -> None:
        """Send input, waiting while the command is slow to read it.

        Input that can no longer reach the command is dropped.
        """

    async def end_input(self) -> None:
        """Signal the end of the command's input."""

    async def resize(self, rows: int, columns: int) -> None:
        """Change the size of the command's terminal."""

    async def follow(self, sink: Sink) -> Exit:
        """Pass the command's output to `sink` until it exits.

        Raises `LinkError` if the worker is lost first.
        """


class AgentShell:
    """A command that an agent runs, inside an attempt or on the worker. Creating one starts it."""

    def __init__(
        self, stream: Stream, identity: Identity, attempt: str | None, request: Request
    ) -> None:
        self._stream = stream
        message = protocol.encode(
            "exec",
            protocol=protocol.VERSION,
            store=identity.store_id,
            epoch=identity.epoch,
            attempt=attempt,
            argv=request.argv,
            terminal=request.terminal,
        )
        stream.writer.write(message)

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), protocol.SHELL_CHUNK):
            piece = data[start : start + protocol.SHELL_CHUNK]
            await self._send("input", data=base64.b64encode(piece).decode())

    async def end_input(self) -> None:
        await self._send("eof")

    async def resize(self, rows: int, columns: int) -> None:
        await self._send("resize", rows=rows, columns=columns)

    async def follow(self, sink: Sink) -> Exit:
        lines = LineReader(self._stream.reader, SILENCE_LIMIT)
        while line := await lines.read():
            match parse(messages.SHELL_MESSAGE, line):
                case messages.Output() as output:
                    await sink(output.stream, output.data)
                case messages.Exited() as exited:
                    return Exit(exited.code, exited.message)
                case messages.Refused() as refusal:
                    return Exit(None, refusal.message)
        raise LinkError("the connection closed")

    async def _send(self, op: str, **fields: object) -> None:
        # If the agent has ended, the reading side finds that out, and why.
        with contextlib.suppress(OSError, asyncssh.Error):
            await self._stream.writer.drain()
            self._stream.writer.write(protocol.encode(op, **fields))


@contextlib.asynccontextmanager
async def over_ssh(login: ssh.Login, host_key: str, request: Request) -> AsyncIterator[Shell]:
    """Run a command directly over SSH.

    This needs no agent, so it works on a worker whose agent will not start.
    """
    terminal = request.terminal
    async with ssh.connect(login, host_key) as connection:
        connection.set_keepalive(protocol.SHELL_HEARTBEAT, _MAX_MISSED_HEARTBEATS)
        async with asyncio.timeout(ssh.COMMAND_TIMEOUT):
            process: asyncssh.SSHClientProcess[bytes] = await connection.create_process(
                shlex.join(request.argv) or None,
                encoding=None,
                term_type=terminal["name"] if terminal else None,
                term_size=(terminal["columns"], terminal["rows"]) if terminal else None,
            )
        try:
            yield _SshShell(process, has_terminal=terminal is not None)
        finally:
            # Without a terminal, sshd leaves a command running when its client goes.
            if process.returncode is None and not terminal:
                with contextlib.suppress(OSError):
                    process.kill()


class _SshShell:
    """A command on an SSH channel."""

    def __init__(self, process: asyncssh.SSHClientProcess[bytes], has_terminal: bool) -> None:
        self._process = process
        self._has_terminal = has_terminal

    async def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError, asyncssh.Error):
            self._process.stdin.write(data)
            await self._process.stdin.drain()

    async def end_input(self) -> None:
        if self._has_terminal:
            await self.write(b"\x04")
        else:
            with contextlib.suppress(OSError):
                self._process.stdin.write_eof()

    async def resize(self, rows: int, columns: int) -> None:
        with contextlib.suppress(OSError):
            self._process.change_terminal_size(columns, rows)

    async def follow(self, sink: Sink) -> Exit:
        async def copy(name: str, reader: Reader) -> None:
            while data := await reader.read(protocol.SHELL_CHUNK):
                await sink(name, data)

        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(copy("stdout", self._process.stdout))
                tasks.create_task(copy("stderr", self._process.stderr))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        await self._process.wait_closed()
        if killed := self._process.exit_signal:
            return Exit(128 + getattr(signal, f"SIG{killed[0]}", 127))
        if self._process.exit_status is None:
            raise LinkError("the connection closed")
        return Exit(self._process.exit_status)
