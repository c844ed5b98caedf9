"""Carries out the core's calls on storage, and tells it how each has ended."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, NoReturn

import structlog

from dispatcher.core import effects, events
from dispatcher.data import delivery
from dispatcher.data.blocking import Threads, insist
from dispatcher.data.contract import DataError
from dispatcher.data.pinning import Pinning
from dispatcher.fleet.services import Services
from dispatcher.model.sameness import Pin
from dispatcher.store.database import StoreError

log = structlog.get_logger()

PUBLISHING_PATIENCE = 3600.0
"""With a store that does not answer. The work is done, so it is worth a long wait."""
SWEEP_INTERVAL = 300.0

Spawn = Callable[[Coroutine[Any, Any, None]], object]


class _Lane:
    """A queue that a few tasks work through, since a sweep may bring 100,000 calls at once."""

    def __init__(self, width: int, spawn: Spawn) -> None:
        self._free, self._spawn = width, spawn
        self._waiting: deque[Callable[[], Awaitable[None]]] = deque()

    def add(self, work: Callable[[], Awaitable[None]]) -> None:
        self._waiting.append(work)
        if self._free:
            self._free -= 1
            self._spawn(self._work())

    async def _work(self) -> None:
        while self._waiting:
            await self._waiting.popleft()()
        self._free += 1


class Shipping:
    def __init__(self, services: Services, spawn: Spawn) -> None:
        self._services, self._depot = services, services.depot
        self._threads, self._pinning = Threads(64), Pinning(services.depot)
        self._resolves, self._publications, self._copies = (_Lane(32, spawn) for _ in range(3))
        self._untidy = asyncio.Event()
        spawn(self._sweep())

    def perform(self, call: effects.StorageCall) -> None:
        match call:
            case effects.Resolve():
                self._resolves.add(partial(self._resolve, call.job, time.monotonic()))
            case effects.Publish():
                self._publications.add(partial(self._publish, call))
            case effects.Deliver():
                self._copies.add(partial(self._deliver, call))
            case effects.DiscardUploads():
                self._untidy.set()

    async def _resolve(self, job: str, since: float) -> None:
        try:
            event = await self._pinning.resolve(job, since)
        except Exception as error:
            event = events.Resolved(job, pin=Pin(problem=_words(error)))
        self._services.tell(event)

    async def _publish(self, call: effects.Publish) -> None:
        try:
            work = partial(delivery.publish, self._depot, self._threads, call)
            event = await insist(PUBLISHING_PATIENCE, work)
        except Exception as error:
            event = events.Published(call.container, error=_words(error))
        await self._conclude(event, call.attempt)

    async def _deliver(self, call: effects.Deliver) -> None:
        try:
            work = partial(delivery.deliver, self._depot, self._threads, call)
            event = await insist(PUBLISHING_PATIENCE, work)
        except Exception as error:
            event = events.Delivered(call.job, error=_words(error))
        await self._conclude(event, call.job)

    async def _conclude(self, event: events.Published | events.Delivered, owner: str) -> None:
        """The uploads stay on record until the end is committed, for a restart to publish again."""
        with contextlib.suppress(StoreError):
            await self._services.ask(event)
            if event.error or event.files is None:
                self._untidy.set()
            elif event.files:
                await self._threads(self._depot.staging.uploads.remove_outputs, owner)

    async def _sweep(self) -> NoReturn:
        while True:
            self._untidy.clear()
            try:
                await self._depot.staging.sweep(self._threads)
            except StoreError as error:
                log.error("abandoned uploads could not be removed", error=str(error))
            await asyncio.sleep(1)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SWEEP_INTERVAL):
                    await self._untidy.wait()


def _words(error: Exception) -> str:
    """Whatever went wrong, the job must not wait for ever."""
    if isinstance(error, DataError):
        return str(error)
    if not isinstance(error, StoreError | ValueError):
        log.error("storage call failed", exc_info=error)
    return f"The dispatcher failed: {error}."
