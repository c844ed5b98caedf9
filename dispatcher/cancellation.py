"""Lets the event loop stop work that it has given to a thread, once nobody wants the answer."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


class Abandoned(Exception):
    """Unwinds a thread whose answer is no longer wanted."""


class Cancellation:
    """A handle by which one thread cancels the work that another runs.

    The work calls `give_way` at each `check`, and may be paused there.
    """

    def __init__(self, give_way: Callable[[], None]) -> None:
        self.give_way = give_way
        self.is_cancelled = False
        self.lock = threading.Lock()
        self.stoppers: list[Callable[[], object]] = []

    def run(self, work: Callable[[], T]) -> T:
        """Run the work in the calling thread, so that `check` and `calling` see this handle."""
        token = _CURRENT.set(self)
        try:
            check()
            return work()
        finally:
            _CURRENT.reset(token)

    def cancel(self) -> None:
        """Cancel the work from another thread. This may block, and is harmless to repeat."""
        with self.lock:
            self.is_cancelled = True
            for stop in self.stoppers:
                with contextlib.suppress(Exception):  # Then the work just runs to its end.
                    stop()


_CURRENT = ContextVar[Cancellation | None]("cancellation", default=None)


def check() -> None:
    """Raise `Abandoned` if this thread's work has been cancelled. Long loops call this."""
    if current := _CURRENT.get():
        current.give_way()
        if current.is_cancelled:
            raise Abandoned


@contextlib.contextmanager
def calling(stop: Callable[[], object]) -> Iterator[None]:
    """Wrap a blocking call, which a cancellation then interrupts by calling `stop`."""
    if (current := _CURRENT.get()) is None:
        yield
        return
    check()
    current.stoppers.append(stop)
    try:
        yield
    finally:
        with current.lock:
            current.stoppers.remove(stop)
