"""Tells whether a power failure may have erased every trace of an attempt that ran here.

To sync each attempt's claim would cost more than a short attempt's process. The worker instead
syncs the kernel's boot id, once, before the first attempt of that boot.

home/boot   the boot in which the worker last took a new attempt
"""

from __future__ import annotations

from pathlib import Path

from . import processes
from .attempt_dir import JsonDir


class BootMark:
    """The boot in which the worker last took a new attempt."""

    def __init__(self, home: Path) -> None:
        self._records = JsonDir(home)
        self._boot: str | None = self._records.read("boot")

    @property
    def is_of_earlier_boot(self) -> bool:
        """Whether the machine has restarted since it last took a new attempt."""
        return self._boot not in (None, processes.boot_id())

    def renew(self) -> None:
        """Record this boot. Call it before a new attempt starts."""
        if self._boot != processes.boot_id():
            self._records.write("boot", processes.boot_id(), durable=True)
            self._boot = processes.boot_id()
