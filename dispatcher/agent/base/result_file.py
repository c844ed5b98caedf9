"""An attempt's `result.json`, and how far it is trusted after a power failure."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping
from typing import Any

from ..protocol import STREAMS
from . import processes
from .attempt_dir import AttemptDir, sync
from .logfile import LogFile


def write_result(attempt_dir: AttemptDir, result: Mapping[str, Any], durable: bool = True) -> None:
    """Write the result. A `durable` one survives a power failure, so sync the logs before it."""
    record = {**result, "at": time.time(), "owner": attempt_dir.attempt}
    if durable:
        attempt_dir.sync_claim()
    else:
        record["boot"] = processes.boot_id()
    attempt_dir.write("result.json", record, durable)


def make_durable(attempt_dir: AttemptDir) -> None:
    """Sync a result that was not written as durable, and its logs, if it is still there."""
    with contextlib.suppress(OSError):
        if (attempt_dir.read("result.json") or {}).get("boot") != processes.boot_id():
            return
        attempt_dir.sync_claim()
        for stream in STREAMS:
            LogFile(attempt_dir.path / stream).sync()
        sync(result := attempt_dir.file("result.json"))
        if attempt_dir.is_claimed():  # A forgotten attempt's directory is being removed.
            os.link(result, attempt_dir.file(_synced_mark(attempt_dir)))
            sync(result, attempt_dir.path)


def _synced_mark(attempt_dir: AttemptDir) -> str:
    return f"synced-{attempt_dir.attempt}"


def read_result(attempt_dir: AttemptDir) -> dict[str, Any] | None:
    """Return the result, or None if there is none that a power failure cannot have spoiled.

    A result that was never synced counts only in the boot that wrote it, since the logs may be cut
    short. Its file may even hold the result of the attempt that had the directory before.
    """
    record: dict[str, Any] | None = attempt_dir.read("result.json")
    if not record:
        return None
    is_own = record.pop("owner", attempt_dir.attempt) == attempt_dir.attempt
    is_of_this_boot = record.pop("boot", processes.boot_id()) == processes.boot_id()
    is_whole = is_of_this_boot or attempt_dir.has(_synced_mark(attempt_dir))
    return record if is_own and is_whole else None
