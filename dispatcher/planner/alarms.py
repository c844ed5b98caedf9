"""Times at which to look at things again. Each thing has only its earliest."""

import heapq
import itertools
import math
from typing import Generic, TypeVar

T = TypeVar("T")


class Alarms(Generic[T]):
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, T]] = []
        self._times: dict[T, float] = {}
        self._serials = itertools.count()

    @property
    def next(self) -> float:
        while self._heap and self._times.get(self._heap[0][2]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def set(self, thing: T, at: float) -> None:
        if at < self._times.get(thing, math.inf):
            self._times[thing] = at
            heapq.heappush(self._heap, (at, next(self._serials), thing))

    def clear(self, thing: T) -> None:
        self._times.pop(thing, None)

    def due(self, now: float) -> list[T]:
        found = []
        while self.next <= now:
            found.append(thing := heapq.heappop(self._heap)[2])
            del self._times[thing]
        return found
