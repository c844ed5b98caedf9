"""Starts a command on pipes or a terminal of its own, and finds its processes again."""

from __future__ import annotations

import os
import subprocess
import tty
from collections.abc import Callable
from typing import NamedTuple

from ..base import processes, terminals
from ..base.attempt_dir import read_file
from ..spec import Terminal

TAG_VARIABLE = "DISPATCHER_EXEC"
"""The variable that tells a command's processes from the job's, if they are not our children."""


class Launch(NamedTuple):
    """How to start a command for one kind of target."""

    argv: list[str]
    workdir: str = "/"
    env: dict[str, str] | None = None
    enter: Callable[[], None] | None = None
    """A function that the child calls just before it executes the program."""
    relays_terminal: bool = False
    """Whether the program forwards to another terminal, which does the echoing."""


class Command:
    """A running command, with non-blocking descriptors for its input and outputs."""

    def __init__(self, launch: Launch, terminal: Terminal | None) -> None:
        self.has_terminal = terminal is not None
        self.input: int | None
        self.outputs: dict[int, str | None]
        """The name of the stream that each descriptor carries, or None if it is only drained."""
        if terminal:
            ours, theirs = os.openpty()
            self._terminal = os.dup(ours)
            self.input = os.dup(ours)
            self.outputs = {ours: "stdout"}
            self.resize(terminal["rows"], terminal["columns"])
            if launch.relays_terminal:
                tty.setraw(theirs)
            ends = [theirs] * 3
        else:
            stdin, self.input = os.pipe()
            stdout_reader, stdout = os.pipe()
            stderr_reader, stderr = os.pipe()
            self.outputs = {stdout_reader: "stdout", stderr_reader: "stderr"}
            ends = [stdin, stdout, stderr]
        for descriptor in (self.input, *self.outputs):
            os.set_blocking(descriptor, False)

        def prepare() -> None:
            if terminal:
                terminals.take_control()
            if launch.enter:
                launch.enter()

        try:
            self.process = subprocess.Popen(
                launch.argv,
                cwd=launch.workdir,
                env=launch.env,
                stdin=ends[0],
                stdout=ends[1],
                stderr=ends[2],
                start_new_session=True,
                preexec_fn=prepare,  # noqa: PLW1509 (this process has no threads)
            )
        finally:
            for end in set(ends):
                os.close(end)

    def resize(self, rows: int, columns: int) -> None:
        """Set the size of the command's terminal, if it has one."""
        if self.has_terminal:
            terminals.resize(self._terminal, rows, columns)

    def has_failed_to_start(self, output: str) -> bool:
        """Return whether the process, which has failed with `output`, never ran the command."""
        return False

    def known_processes(self) -> list[int]:
        """Return the command's processes in its container, if they can be found without the tag."""
        return []

    def open_input(self) -> None:
        """Try to open `input`, for a kind of command that starts without it. This never waits."""

    def write(self, data: bytearray) -> int:
        """Write to the open `input`, and return how many bytes it took."""
        assert self.input is not None
        return os.write(self.input, data)

    def close_input(self) -> None:
        """Close the command's input, unless it is closed already."""
        if self.input is not None:
            os.close(self.input)
            self.input = None

    def close_output(self, descriptor: int) -> None:
        """Close one of `outputs`, and remove it from there."""
        del self.outputs[descriptor]
        os.close(descriptor)

    def discard_output(self) -> None:
        """Drop all further output, in a way that neither blocks the process nor ends it."""
        null = subprocess.DEVNULL
        for descriptor in list(self.outputs):
            os.set_blocking(descriptor, True)
            subprocess.Popen(["cat"], stdin=descriptor, stdout=null, stderr=null)
            self.close_output(descriptor)


def environment_of(pid: int) -> dict[str, str]:
    """Return the environment that a process started with, or {} if it cannot be read."""
    try:
        entries = os.fsdecode(read_file(f"/proc/{pid}/environ")).split("\0")
    except OSError:
        return {}
    environment = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if name and equals:
            environment[name] = value
    return environment


def tagged_processes(tag: str) -> list[int]:
    """Return the processes whose `TAG_VARIABLE` is `tag`, and all their descendants."""
    pids = map(int, filter(str.isdigit, os.listdir("/proc")))
    tagged = [pid for pid in pids if environment_of(pid).get(TAG_VARIABLE) == tag]
    roots = [pid for pid in tagged if processes.parent(pid) not in tagged]
    return roots + [pid for root in roots for pid in processes.descendants(root)]
