"""Keeps a request's thread out of the event loop's way.

While a thread computes, each system call of the event loop waits for Python's lock, so a turn that
serves hundreds of connections would take most of a second. The thread therefore pauses often, until
the event loop has finished its turn.
"""

import asyncio
import contextlib
import threading
import time

SLICE = 0.02
"""The seconds for which a thread works between two pauses."""
_LONGEST_PAUSE = 1.0
"""The seconds after which a thread goes on anyway, since the event loop may have stopped."""


class GiveWay:
    """The pauses of one piece of work. Make it on the event loop, and call it in the thread."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pause_at = time.monotonic() + SLICE

    def __call__(self) -> None:
        """Wait for the event loop to finish its turn, if the work has used up its slice."""
        if time.monotonic() >= self._pause_at:
            turn_is_over = threading.Event()
            with contextlib.suppress(RuntimeError):  # The event loop is closed.
                self._loop.call_soon_threadsafe(turn_is_over.set)
                turn_is_over.wait(_LONGEST_PAUSE)
            self._pause_at = time.monotonic() + SLICE
