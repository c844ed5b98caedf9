"""Lets the pools of one account share the answer to a call of squeue."""

import itertools
import threading
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from drivers.contract import RetryLater
from drivers.slurm.queue import Allocation
from drivers.slurm.submit_host import COMMAND_TIMEOUT

MAX_AGE = 10.0
"""The seconds after its start for which a listing serves other pools."""


class _Listing(NamedTuple):
    number: int
    began_at: float
    source: Hashable
    allocations: Sequence[Allocation]


class SharedListings:
    """The latest listing of one account's pools, each of which is known by its jobs' name.

    A listing serves a pool once, and only if it began after that pool's last change. Otherwise a
    new allocation could seem to be gone.
    """

    def __init__(self) -> None:
        self._fetching = threading.Lock()
        self._counting = threading.Lock()
        self._numbers = itertools.count()
        self._stale_before: dict[str, int] = {}
        self._latest: _Listing | None = None

    def expire_for(self, name: str) -> None:
        """Keep the listings that have begun so far from the pool, and have later ones cover it."""
        with self._counting:
            self._stale_before[name] = next(self._numbers)

    def allocations(
        self, name: str, source: Hashable, fetch: Callable[[Collection[str]], Sequence[Allocation]]
    ) -> Sequence[Allocation]:
        """Return the allocations of all the pools. `fetch` lists those with the names it is given.

        Pools share only if their `source` is equal, since another may lead to another cluster.
        """
        if not self._fetching.acquire(timeout=COMMAND_TIMEOUT):
            raise RetryLater(f"squeue did not answer in {COMMAND_TIMEOUT:g} s")
        try:
            listing = self._latest
            if listing is None or not self._serves(listing, name, source):
                with self._counting:
                    number, names = next(self._numbers), sorted(self._stale_before)
                listing = self._latest = _Listing(number, time.monotonic(), source, fetch(names))
            self.expire_for(name)
            return listing.allocations
        finally:
            self._fetching.release()

    def _serves(self, listing: _Listing, name: str, source: Hashable) -> bool:
        is_recent = time.monotonic() < listing.began_at + MAX_AGE
        return is_recent and listing.source == source and listing.number > self._stale_before[name]
