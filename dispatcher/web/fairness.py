"""Keeps one user's requests from delaying another's, or the daemon's own work.

Requests have their own thread pool, of which each user may use a few threads. A *heavy* request is
one that may take much time or memory. Each user's heavy requests run one at a time, and only two
run in the whole daemon. Each user also has a token bucket of request time. While other users are
active, a user who has overdrawn it is throttled.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import ParamSpec, TypeVar

from dispatcher.cancellation import Cancellation
from dispatcher.model.users import Role, User
from dispatcher.web.giving_way import GiveWay
from dispatcher.web.problems import Problem

P = ParamSpec("P")
T = TypeVar("T")

THREADS = 12
THREADS_PER_USER = 3
MAX_HEAVY_RUNNING = 2
"""The number of heavy requests that may run at once in the whole daemon."""
MAX_HEAVY_PER_USER = 8
"""The number of heavy requests that one user may have open, including those that wait."""
TIME_SHARE = 0.25
"""The fraction of the time that one user's requests may take: the token bucket's refill rate."""
TIME_BURST = 2.0
"""The seconds of request time that a user may save up: the token bucket's size."""
_BASE_REQUEST_COST = 0.0005
_MAX_DELAY = 0.5
"""The longest that a throttled request is delayed at a time.

A user whose large submission has put them deep in debt can thus still look at it, or cancel it.
"""
_GRACE_AFTER_DELAY = 0.05
"""The seconds for which a request that has been delayed runs before it can be delayed again."""
_ACTIVE_WINDOW = 60.0
"""The seconds for which a user counts as active after the start of their last request."""
_CANCEL_RETRY_INTERVAL = 0.1


class _UserQuota:
    """One user's open requests, locks, threads and token bucket of request time."""

    def __init__(self) -> None:
        self.connections = 0
        self.heavy_requests = 0
        self.threads = asyncio.Semaphore(THREADS_PER_USER)
        self.heavy_lock = asyncio.Lock()
        self.throttle_lock = asyncio.Lock()
        self.seen_at = self._refilled_at = time.monotonic()
        self._balance = TIME_BURST

    def spend(self, seconds: float) -> float:
        """Take time from the bucket, and return the seconds until the user is out of debt."""
        now = time.monotonic()
        earned = (now - self._refilled_at) * TIME_SHARE
        self._refilled_at = now
        self._balance = min(TIME_BURST, self._balance + earned) - seconds
        return max(0, -self._balance / TIME_SHARE)

    def clear_debt(self) -> None:
        """Raise a negative balance to zero."""
        self._balance = max(0, self._balance)


class RequestLimiter:
    """The threads and heavy-request slots that all users share, and each user's quota."""

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(THREADS, "requests")
        self.heavy = asyncio.Semaphore(MAX_HEAVY_RUNNING)
        self._quotas: dict[str, _UserQuota] = {}

    def quota(self, name: str) -> _UserQuota:
        """Return the user's quota, which is created on first use."""
        if name not in self._quotas:
            self._quotas[name] = _UserQuota()
        return self._quotas[name]

    def has_other_active_users(self, name: str) -> bool:
        """Return whether any other user has a request open, or began one in the last minute."""
        since = time.monotonic() - _ACTIVE_WINDOW
        others = (each for other, each in self._quotas.items() if other != name)
        return any(each.connections or each.seen_at > since for each in others)


class RequestScope:
    """One request's use of the `RequestLimiter`. Enter it around the handler.

    If `may_refuse`, entering raises a 429 `Problem` when the user is at `max_connections`. A
    request that `always_queues` waits for the heavy lock however many of its user's heavy requests
    are ahead of it.
    """

    def __init__(
        self, limiter: RequestLimiter, name: str, user: User, may_refuse: bool, always_queues: bool
    ) -> None:
        self._limiter = limiter
        self._name = name
        self._user = user
        self._quota = limiter.quota(name)
        self._may_refuse = may_refuse
        self._always_queues = always_queues
        self._holds_heavy_lock = False
        self._is_heavy = False
        self._delayed_at = 0.0

    async def __aenter__(self) -> None:
        quota = self._quota
        max_connections = self._user.max_connections
        if (
            self._may_refuse
            and max_connections is not None
            and quota.connections >= max_connections
        ):
            limit = f"users.{self._name}.max_connections"
            raise _busy(
                f"{self._name} has {max_connections:,} requests open, which is the limit ({limit})"
            )
        quota.seen_at = time.monotonic()
        quota.connections += 1
        self._token = _CURRENT.set(self)

    async def __aexit__(self, *_: object) -> None:
        _CURRENT.reset(self._token)
        self._quota.connections -= 1
        if self._holds_heavy_lock:
            self._quota.heavy_requests -= 1
            self._quota.heavy_lock.release()

    async def throttle(self, seconds: float = _BASE_REQUEST_COST) -> None:
        """Charge `seconds` to the user, after a delay if they are in debt.

        While a user is in debt, their light requests pass here one at a time. Admins and heavy
        blocks are exempt.
        """
        quota = self._quota
        if self._user.role is Role.ADMIN or self._is_heavy:
            return
        is_behind = quota.throttle_lock.locked() or quota.spend(0)
        if is_behind and time.monotonic() > self._delayed_at + _GRACE_AFTER_DELAY:
            async with quota.throttle_lock:
                await self._delay()
            self._delayed_at = time.monotonic()
        quota.spend(seconds)

    async def _delay(self) -> None:
        """Sleep off some of the user's debt, or clear it if there is no other user to protect."""
        if not self._limiter.has_other_active_users(self._name):
            self._quota.clear_debt()
        elif debt := self._quota.spend(0):
            await asyncio.sleep(min(debt, _MAX_DELAY))

    def charge(self, seconds: float) -> None:
        """Charge time that the request has used to its user's bucket."""
        if not self._is_heavy:  # A heavy block is charged for all of its time at its end.
            self._quota.spend(seconds)

    async def acquire_heavy_lock(self) -> None:
        """Wait until this is its user's only heavy request, and stay so until it ends.

        Raises a 429 `Problem` if the user already has `MAX_HEAVY_PER_USER` open, unless they are an
        admin or the request always queues.
        """
        quota = self._quota
        if self._holds_heavy_lock:
            return
        is_limited = not (self._always_queues or self._user.role is Role.ADMIN)
        if is_limited and quota.heavy_requests >= MAX_HEAVY_PER_USER:
            raise _busy(
                f"{self._name} has {MAX_HEAVY_PER_USER} large requests open, which is the limit"
            )
        quota.heavy_requests += 1
        try:
            await quota.heavy_lock.acquire()
        except BaseException:
            quota.heavy_requests -= 1
            raise
        self._holds_heavy_lock = True

    @contextlib.asynccontextmanager
    async def heavy(self) -> AsyncIterator[None]:
        """Run the block in one of the daemon's heavy slots, once the user is out of debt.

        The block must not wait for a client, since a slow one could then hold the slot.
        """
        await self.acquire_heavy_lock()
        while self._user.role is not Role.ADMIN and self._quota.spend(0):
            await self._delay()
        async with self._limiter.heavy:
            began = time.monotonic()
            self._is_heavy = True
            try:
                yield
            finally:
                self._is_heavy = False
                self.charge(time.monotonic() - began)

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Run `work` in a request thread, and charge its CPU time to the user.

        If the request is cancelled, so is the work. The thread counts against the user until the
        work has stopped.
        """
        cancellation = Cancellation(GiveWay())
        loop = asyncio.get_running_loop()
        cpu_seconds = 0.0

        def timed() -> T:
            nonlocal cpu_seconds
            began = time.thread_time()
            try:
                return cancellation.run(work)
            finally:
                cpu_seconds = time.thread_time() - began

        await self.throttle(0)
        async with self._quota.threads:
            running = loop.run_in_executor(self._limiter.threads, timed)
            try:
                return await asyncio.shield(running)
            finally:
                # Cancel repeatedly, since a database ignores a cancel between two statements.
                while not running.done():
                    finished, _ = await asyncio.wait([running], timeout=0.01)
                    if finished:
                        break
                    await asyncio.to_thread(cancellation.cancel)
                    await asyncio.wait([running], timeout=_CANCEL_RETRY_INTERVAL)
                running.exception()  # Retrieved, so that asyncio does not log it.
                self.charge(cpu_seconds)


_CURRENT = ContextVar[RequestScope]("request_scope")


def _busy(why: str) -> Problem:
    return Problem(429, "busy", f"{why}; wait for some to end", Retry_After="1")


def current_scope() -> RequestScope:
    """Return the scope of the request that is being handled."""
    return _CURRENT.get()


def in_thread(work: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> Awaitable[T]:
    """Run blocking work in a request thread, within the current request's scope.

    Handlers use this in place of `asyncio.to_thread`, whose threads the daemon itself needs.
    """
    return current_scope().in_thread(partial(work, *arguments, **options))
