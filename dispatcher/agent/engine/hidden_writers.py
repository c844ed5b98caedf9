"""Lists the files that a container's processes are writing, for an agent that may not look."""

from __future__ import annotations

import os
import re
import signal
from collections import defaultdict

from ..base.writers import Writer
from . import host_tools
from .engines import OciEngine

# A link's own mode says how its file was opened. The script fails only if it is killed.
_SCRIPT = """
cd /proc
grep -asE '^(Name|SigIgn|SigCgt|wchar|flags):' [0-9]*/status [0-9]*/io [0-9]*/fdinfo/*
find [0-9]*/fd [0-9]*/map_files -type l -perm -u+w -printf '\\0%p\\0%l'
:
"""


def list_writers(engine: type[OciEngine], container: str) -> list[Writer]:
    """Return the container's processes that have a file open for writing. Raises `EngineError`."""
    lines, *links = host_tools.run_in_pid_namespace(engine, container, _SCRIPT).split("\0")
    fields = dict(re.findall(r"^([^:]+:\w+):\s(.*)$", lines, re.M))
    files: dict[str, dict[str, bool]] = defaultdict(dict)
    for link, path in zip(links[::2], links[1::2]):
        flags = int(fields.get(f"{link.replace('/fd/', '/fdinfo/')}:flags", "0"), 8)
        files[link.partition("/")[0]][path] = bool(flags & os.O_APPEND)
    mapping = {link.partition("/")[0] for link in links[::2] if "/map_files/" in link}

    def describe(pid: str) -> Writer:
        masks = (int(fields.get(f"{pid}/status:{each}", "0"), 16) for each in ("SigIgn", "SigCgt"))
        return Writer(
            files[pid],
            has_written=fields.get(f"{pid}/io:wchar") != "0" or pid in mapping,
            dies_of_term=not any(mask >> (signal.SIGTERM - 1) & 1 for mask in masks),
            name=fields.get(f"{pid}/status:Name"),
        )

    return list(map(describe, files))
