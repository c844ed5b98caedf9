"""Hands a command in a Podman container its stdin as a pipe, instead of through Podman's client.

The client drops the last output of a command that leaves input unread, as `runner/stdin_feeder.py`
explains, and no second client can attach to an `exec`. Podman passes a pipe on as descriptor 3,
and the image's shell makes that the command's stdin.

Stderr goes the same way, as descriptor 4. The client's own stderr is kept apart, since it carries
what the shell prints as it starts, as bash does for a locale that the image lacks.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping
from typing import Any

from ..engine.engines import COMMAND_TIMEOUT

_ON_THE_WORKER = """
chmod a+rw /dev/stdin /dev/stderr
errors=$1; shift
exec podman exec --preserve-fds=2 "$@" 3<&0 4>&2 </dev/null 2>"$errors"
"""
"""The `chmod` of the pipes lets any user of the container open them by these names."""
_IN_THE_CONTAINER = 'exec "$@" <&3 2>&4 3<&- 4>&-'
_TRIAL_INPUT = b"input\0"
_PLAIN_VARIABLE = re.compile(r"[A-Za-z_]\w*=", re.ASCII)


class ClientErrors:
    """A pipe for the client's own stderr. It stays open until this process exits."""

    def __init__(self) -> None:
        self._reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.path = f"/proc/{os.getpid()}/fd/{writer}"

    def read(self) -> str | None:
        """Return the error that a client which has exited gave, if it gave one."""
        try:
            printed = os.read(self._reader, 2**16).decode(errors="replace")
        except BlockingIOError:
            return None
        match = re.search(r"^Error: (.*)", printed, re.MULTILINE)
        return match[1] if match else None


def exec_command(
    options: list[str], container: str, argv: list[str], errors: str = os.devnull
) -> list[str]:
    """Return a `podman exec` of `argv` that passes on its stdin and stderr, which must be pipes.

    The client's own stderr goes to the path `errors`.
    """
    inside = ["sh", "-c", _IN_THE_CONTAINER, "sh", *argv]
    return ["sh", "-c", _ON_THE_WORKER, "sh", errors, *options, container, *inside]


def passes_trial(details: Mapping[str, Any]) -> bool:
    """Try `exec_command` in an inspected container, and return whether it can be used there.

    The image may have no shell, its shell may drop a variable such as `a.b`, and SELinux may
    withhold the pipes.
    """
    trial = exec_command([], details["Id"], ["cat", "-", "/proc/self/environ"])
    try:
        output = subprocess.run(
            trial, input=_TRIAL_INPUT, capture_output=True, timeout=COMMAND_TIMEOUT, check=True
        ).stdout
    except subprocess.SubprocessError:
        return False
    # Only odd names are compared, since Podman itself keeps HOSTNAME from an `exec`.
    odd = {each for each in details["Config"]["Env"] if not _PLAIN_VARIABLE.match(each)}
    return output.startswith(_TRIAL_INPUT) and odd <= set(os.fsdecode(output).split("\0"))
