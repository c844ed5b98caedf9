"""Routes each of the core's effects to a driver, a worker's link or storage."""

import asyncio
from collections.abc import Coroutine
from functools import cached_property
from typing import Any

from dispatcher.config import Config
from dispatcher.core import effects
from dispatcher.fleet.calls import PoolCalls, calls_for
from dispatcher.fleet.link import Link
from dispatcher.fleet.rate_limit import TokenBuckets
from dispatcher.fleet.services import Services
from dispatcher.fleet.transfers import Transfers
from dispatcher.store.work import Work


class Fleet:
    """The daemon's side of all workers.

    It owns the links, the pools' driver calls, the storage transfers and the asyncio tasks of all
    three.
    """

    def __init__(self, services: Services) -> None:
        self._services = services
        self._handshake_lock = asyncio.Lock()
        self._buckets: TokenBuckets = {}
        self._pools: dict[str, PoolCalls] = {}
        self._links: dict[str, tuple[Link, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @cached_property
    def _transfers(self) -> Transfers:
        return Transfers(self._services, self._spawn)

    def configure(self, config: Config) -> None:
        """Apply a config, at start or after a reload. Existing links are kept."""
        self._services.data_services.configure(config)
        self._services.logs.cap = config.rules.retention.log_size
        self._services.logs.quota.cap = config.rules.retention.total_log_size
        self._pools = {
            name: calls_for(name, config, self._services, self._buckets) for name in config.drivers
        }

    def perform(self, effect: effects.Action, work: Work | None) -> None:
        """Start carrying out an effect, without waiting for it. `StartAttempt` needs its `work`."""
        if isinstance(effect, effects.AgentCommand):
            if link := self.link_to(effect.worker):
                link.send(effect, work)
        elif isinstance(effect, effects.StorageCall):
            self._transfers.perform(effect)
        elif isinstance(effect, effects.DriverCall):
            if calls := self._pools.get(effect.pool):
                self._spawn(calls.perform(effect))
        else:
            if effect.worker in self._links:
                _, task = self._links.pop(effect.worker)
                task.cancel()
                self._services.meetings.forget(effect.worker)
            if isinstance(effect, effects.Connect):
                link = Link(effect, self._services, self._handshake_lock)
                self._links[effect.worker] = link, self._spawn(link.maintain())

    def link_to(self, worker: str) -> Link | None:
        """Return the worker's link.

        A worker has one from when it has an address until it is given up.
        """
        if worker not in self._links:
            return None
        link, _ = self._links[worker]
        return link

    async def abandon(self) -> None:
        """Drop every link and stop waiting for drivers. Attempts and instances keep running."""
        self._links.clear()
        self.__dict__.pop("_transfers", None)
        while tasks := {task for task in self._tasks if not task.done()}:
            for task in tasks:  # Repeated, since a library may swallow a cancellation.
                task.cancel()
            await asyncio.wait(tasks, timeout=1)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
