"""Remembers VMs that Azure accepted and then failed to make.

Their launch has been answered by then, so the next launch of the same offer bears the news.
"""

import threading
import time

from drivers.azure.api import Json, part
from drivers.contract import DriverError, NoCapacity, Offer, QuotaExceeded

FRESH_FOR = 180.0
_MOST_KEPT = 1000


class Failures:
    def __init__(self) -> None:
        self._by_vm: dict[str, str] = {}
        self._untold: dict[tuple[str, str | None, bool], tuple[DriverError, float]] = {}
        self._lock = threading.Lock()

    def note(self, vm: Json, error: DriverError) -> None:
        size = str(part(vm, "properties", "hardwareProfile", "vmSize")).lower()
        zone = next(iter(vm.get("zones") or ()), None)
        spot = part(vm, "properties", "priority") == "Spot"
        with self._lock:
            if vm["name"] in self._by_vm:
                return
            self._by_vm[vm["name"]] = str(error)
            if len(self._by_vm) > _MOST_KEPT:
                del self._by_vm[next(iter(self._by_vm))]
            if isinstance(error, NoCapacity | QuotaExceeded):
                self._untold[size, zone, spot] = error, time.monotonic() + FRESH_FOR

    def of(self, vm: str) -> str | None:
        return self._by_vm.get(vm)

    def tell(self, offer: Offer) -> None:
        """Raises the offer's failure, once: how long to keep away is the dispatcher's choice."""
        key = offer.instance_type.name.lower(), offer.zone, offer.spot
        error, stale_at = self._untold.pop(key, (None, 0.0))
        if error and time.monotonic() < stale_at:
            raise error
