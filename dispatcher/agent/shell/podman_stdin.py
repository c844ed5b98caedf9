"""Hands a command in a Podman container its stdin as a pipe, instead of through Podman's client.

The client drops the last output of a command that leaves input unread, as `runner/stdin_feeder.py`
explains, and no second client can attach to an `exec`. Podman passes a pipe on as descriptor 3,
and the image's shell makes that the command's stdin.
"""

from __future__ import annotations

import re
import subprocess
from collections.abc import Mapping
from typing import Any

from ..engine.engines import COMMAND_TIMEOUT

_ON_THE_WORKER = 'chmod a+r /dev/stdin; exec podman exec --preserve-fds=1 "$@" 3<&0 </dev/null'
"""The `chmod` of the pipe lets any user of the container open /dev/stdin."""
_IN_THE_CONTAINER = 'exec "$@" <&3 3<&-'


def exec_command(options: list[str], container: str, argv: list[str]) -> list[str]:
    """Return a `podman exec` of `argv` that passes its own stdin on, which must be a pipe."""
    inside = ["sh", "-c", _IN_THE_CONTAINER, "sh", *argv]
    return ["sh", "-c", _ON_THE_WORKER, "sh", *options, container, *inside]


def is_possible(details: Mapping[str, Any]) -> bool:
    """Return whether `exec_command` works in an inspected container, and keeps its variables.

    The image may have no shell, and SELinux may withhold the pipe.
    """
    if not all(re.match(r"[A-Za-z_]\w*=", entry, re.ASCII) for entry in details["Config"]["Env"]):
        return False  # Some shells drop a variable such as `a.b`.
    trial = exec_command([], details["Id"], ["sh", "-c", "read line"])
    try:
        subprocess.run(trial, input=b"\n", capture_output=True, timeout=COMMAND_TIMEOUT, check=True)
    except subprocess.SubprocessError:
        return False
    return True
