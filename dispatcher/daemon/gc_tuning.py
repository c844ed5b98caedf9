"""Has the garbage collector run often enough, without pausing the daemon for long.

Python makes a full collection only once the heap has grown by a quarter, so the cycles that closed
connections leave would pile up for an hour or more. The daemon therefore collects at intervals.
That is quick because the rest of the heap is frozen: the modules, and a long queue, whose
containers hold no cycles. Freezing also hides whatever else is there at that moment, so it is done
afresh when the queue is short again.
"""

import contextlib
import gc
from collections.abc import Iterator

from dispatcher.daemon import allocator

COLLECT_INTERVAL = 30.0
"""The seconds between two full collections."""
_LONG_QUEUE = 20_000


class GcTuner:
    """Raises the collector's thresholds, freezes the heap as the queue grows, and collects."""

    def __init__(self, now: float) -> None:
        """`now` is on the monotonic clock, as it is for `collect_if_due`."""
        self._frozen_at = 0
        self._should_refreeze = not gc.get_freeze_count()
        self._collect_at = now + COLLECT_INTERVAL
        gc.set_threshold(10_000, 10, 10)

    def release(self) -> None:
        """Undo any freeze, once this daemon no longer holds the queue."""
        gc.unfreeze()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Turn the collector off for a block, such as the one that loads the queue."""
        gc.disable()
        try:
            yield
        finally:
            gc.enable()

    def note_queue_size(self, unfinished: int) -> None:
        """Freeze the heap if the queue has grown much since last time."""
        if unfinished > self._frozen_at + _LONG_QUEUE:
            gc.freeze()
            self._frozen_at = unfinished
            self._should_refreeze = False
        elif self._frozen_at and unfinished < _LONG_QUEUE // 2:
            self._frozen_at = 0
            self._should_refreeze = True

    def collect_if_due(self, now: float) -> None:
        """Collect all that is not frozen, and give free memory back, if it is time to."""
        if now < self._collect_at:
            return
        self._collect_at = now + COLLECT_INTERVAL
        if self._should_refreeze:
            self._should_refreeze = False
            gc.unfreeze()
            gc.collect()
            gc.freeze()
        else:
            gc.collect()
        allocator.trim()
