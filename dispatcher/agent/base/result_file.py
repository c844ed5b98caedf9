"""An attempt's `result.json`, and how far it is trusted after a power failure."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from . import processes
from .attempt_dir import AttemptDir


def write_result(attempt_dir: AttemptDir, result: Mapping[str, Any], durable: bool = True) -> None:
    """Write the result. A `durable` one survives a power failure, so sync the logs before it."""
    record = {**result, "at": time.time(), "attempt": attempt_dir.attempt}
    if durable:
        attempt_dir.sync_claim()
    else:
        record["boot"] = processes.boot_id()
    attempt_dir.write("result.json", record, durable)


def read_result(attempt_dir: AttemptDir) -> dict[str, Any] | None:
    """Return the result, or None if there is none that a power failure cannot have spoiled.

    A result that was never synced counts only in the boot that wrote it, since the logs may be cut
    short. Its file may even hold the result of the attempt that had the directory before.
    """
    record: dict[str, Any] | None = attempt_dir.read("result.json")
    if not record:
        return None
    is_own = record.pop("attempt", attempt_dir.attempt) == attempt_dir.attempt
    is_whole = record.pop("boot", processes.boot_id()) == processes.boot_id()
    return record if is_own and is_whole else None
