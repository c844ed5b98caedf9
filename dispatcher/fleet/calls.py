"""Makes driver calls. What all drivers need around a call stands here, once."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import structlog
import tenacity

from dispatcher.config import Config
from dispatcher.core import effects, events
from dispatcher.fleet.boot import boot_script
from dispatcher.fleet.catalogs import types_of
from dispatcher.fleet.pacing import RETRIES, Bucket, Buckets
from dispatcher.fleet.services import Services
from dispatcher.model.records import PendingLaunch
from drivers import contract
from drivers.contract import DriverError, HasConsole, RetryLater

log = structlog.get_logger()
T = TypeVar("T")

CALLS_AT_ONCE = 8
CALL_LIMIT = 300.0
CONSOLE_KEPT = 8192

_RESULTS = {
    contract.RetryLater: "retry_later",
    contract.NoCapacity: "no_capacity",
    contract.QuotaExceeded: "quota_exceeded",
}


class PoolCalls:
    """One pool's driver."""

    def __init__(self, pool: str, config: Config, services: Services, buckets: Buckets) -> None:
        self._pool = pool
        self._config = config
        self._driver = config.drivers[pool]
        self._services = services
        self._slots = asyncio.Semaphore(CALLS_AT_ONCE)
        location = config.rules.pools[pool].location
        self._buckets = {
            operation: buckets.setdefault((location, operation), Bucket(*limit))
            for operation, limit in self._driver.rate_limits.items()
        }

    async def perform(self, call: effects.DriverCall) -> None:
        driver, tell = self._driver, self._services.tell
        match call:
            case effects.ListOffers():
                offers = await self._call(
                    "offers", lambda: driver.offers(types_of(self._config, call.pool))
                )
                tell(events.OffersListed(call.pool, call.asked_at, offers))
            case effects.ListInstances():
                instances = await self._call("instances", driver.instances)
                tell(events.InstancesListed(call.pool, call.asked_at, instances))
            case effects.LaunchInstances():
                launched = await self._call("launch", lambda: driver.launch(self._ask(call.launch)))
                tell(events.Launched(call.launch.token, launched))
            case effects.TerminateInstances():
                # The next listing shows whether it worked, and if not the core asks again.
                error = await self._call("terminate", lambda: driver.terminate(call.instances))
                if error:
                    log.error("termination failed", pool=call.pool, error=str(error))
            case effects.ReadConsole() if isinstance(driver, HasConsole):
                text = await self._call("console", lambda: driver.console(call.instance))
                shown = f"(not to be had: {text})" if isinstance(text, DriverError) else text
                tell(events.ConsoleRead(call.worker, shown[-CONSOLE_KEPT:]))

    def _ask(self, launch: PendingLaunch) -> contract.Launch:
        identity = self._services.identity
        return contract.Launch(
            token=launch.token,
            offer=launch.offer,
            count=launch.count,
            disk=launch.disk,
            tags={
                contract.CLUSTER_TAG: self._config.cluster,
                contract.POOL_TAG: self._pool,
                **launch.tags(identity.store_id),
            },
            boot_script=boot_script(identity, launch) if launch.offer.boot else None,
        )

    async def _call(self, operation: str, call: Callable[[], T]) -> T | DriverError:
        try:
            return await tenacity.AsyncRetrying(**RETRIES)(self._try, operation, call)
        except DriverError as error:
            return error

    async def _try(self, operation: str, call: Callable[[], T]) -> T:
        failure: DriverError
        if bucket := self._buckets.get(operation):
            await bucket.take()
        try:
            async with self._slots, asyncio.timeout(CALL_LIMIT):
                value = await _in_thread(call)
        except DriverError as error:
            failure = error
        except TimeoutError:
            failure = RetryLater("the driver did not answer in time")
        except Exception as error:
            # Nothing is known of its effect, so it must be treated as one that may have had some.
            log.exception("driver failed", pool=self._pool, operation=operation)
            failure = RetryLater(f"the driver failed: {error!r}")
        else:
            self._services.count_call(self._pool, operation, "ok")
            return value
        results = (name for kind, name in _RESULTS.items() if isinstance(failure, kind))
        self._services.count_call(self._pool, operation, next(results, "bad_configuration"))
        raise failure


def _in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike a thread pool's, this thread cannot hold up the daemon's exit."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)
