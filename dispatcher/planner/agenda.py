"""The groups that a plan has yet to look at, in turn. It lasts through all of a long plan."""

import heapq
from itertools import count

from dispatcher.planner.queue import Group

Order = tuple[int, int, str]


class Agenda:
    def __init__(self) -> None:
        self._heap: list[tuple[int, int, str, int, Group]] = []
        self._latest: dict[Group, int] = {}
        """The serial number of each group's entry. Any others that it has in the heap are void."""
        self._serials = count()

    def __len__(self) -> int:
        return len(self._latest)

    def __contains__(self, group: Group) -> bool:
        return group in self._latest

    def put(self, group: Group, order: Order) -> None:
        """In place of the turn that it had."""
        self._latest[group] = serial = next(self._serials)
        heapq.heappush(self._heap, (*order, serial, group))

    def pop(self) -> Group:
        while True:
            _, _, _, serial, group = heapq.heappop(self._heap)
            if self._latest.get(group) == serial:
                del self._latest[group]
                if not self._latest:
                    self._heap.clear()
                return group
