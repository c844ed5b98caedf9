"""The groups that a plan has yet to look at, in turn. It lasts through all of a long plan."""

import heapq
from collections import defaultdict
from collections.abc import Callable
from itertools import count

from dispatcher.planner.room import Group

Order = tuple[int, int, str]


class Agenda:
    """Each user's are kept apart, since the order among users changes with every start."""

    def __init__(self) -> None:
        self._heaps: defaultdict[str, list[tuple[int, int, str, int, Group]]] = defaultdict(list)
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
        heapq.heappush(self._heaps[group.shape.user], (*order, serial, group))

    def pop(self, standing: Callable[[str], float]) -> Group:
        heaps = self._heaps
        while True:
            user = min(heaps, key=standing) if len(heaps) > 1 else next(iter(heaps))
            _, _, _, serial, group = heapq.heappop(heaps[user])
            if not heaps[user]:
                del heaps[user]
            if self._latest.get(group) == serial:
                del self._latest[group]
                if not self._latest:
                    heaps.clear()
                return group
