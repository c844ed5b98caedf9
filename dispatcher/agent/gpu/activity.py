"""Works out, in the GPU monitor, how long each attempt has left each of its GPUs idle.

A device's utilisation covers only the last second or less, so it misses bursts between scans. Where
the driver keeps a buffer of its own samples, that fills the gaps. Whatever is in doubt counts as
work.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import attribution, nvidia
from .boards import Board, Device

LONGEST_GAP = 10.0
"""The most seconds between two scans for the time between them to count as observed."""


@dataclass
class _Trace:
    """What the previous scan saw of one device."""

    scanned_at: float
    shares: dict[str, int | None]
    work: nvidia.RecentWork
    newest_process_sample: int = 0
    idle_since: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By attempt, since when no work has been seen, and since when none can have been missed."""


class ActivityTracker:
    """Follows the work on the devices that attempts hold, from one scan to the next."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._traces: dict[str, _Trace] = {}

    def update(self, boards: Sequence[Board]) -> None:
        """Set each device's `idle`. Call this once its processes are attributed."""
        earlier, self._traces = self._traces, {}
        for board in boards:
            for device in board.devices or []:
                if device.shares and device.utilisation is not None and not device.fault:
                    self._traces[device.uuid] = self._trace(board, device, earlier.get(device.uuid))

    def _trace(self, board: Board, device: Device, before: _Trace | None) -> _Trace:
        is_nvidia = board.stack == "cuda" and device.uuid == board.id
        work = nvidia.recent_work(board.index) if is_nvidia else nvidia.RecentWork()
        now = device.scanned_at = time.monotonic()
        trace = _Trace(now, device.shares, work)
        if not before or now - before.scanned_at > LONGEST_GAP:
            return trace
        has_worked = device.utilisation or work.is_coding or work.has_samples_beyond(before.work)
        working = set(device.shares) if has_worked else set()
        if is_nvidia and len(device.shares) > 1:
            pids, trace.newest_process_sample = nvidia.working_processes(
                board.index, before.newest_process_sample
            )
            owners = attribution.owners(pids, self._home)
            # Samples by process leave out the JPEG and optical flow engines.
            is_explained = owners <= device.shares.keys() and not work.is_coding
            if owners:
                working = {each for each in device.shares if each in owners or not is_explained}
        for attempt, memory in device.shares.items():
            # Memory that comes or goes is work too, as when a model is being loaded.
            if attempt in working or memory != before.shares.get(attempt):
                continue
            seemingly, surely = before.idle_since.get(attempt, (now, now))
            # NVML credits short bursts to a busy neighbour, so any work may have been this job's.
            if has_worked or (not work.is_complete and device.processes != []):
                surely = now
            trace.idle_since[attempt] = seemingly, surely
            device.idle[attempt] = [now - seemingly, now - surely]
        return trace
