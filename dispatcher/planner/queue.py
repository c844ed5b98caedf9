"""The containers that wait to run, grouped by shape, each group by priority and then age."""

from bisect import bisect_left, insort

from dispatcher.model.records import Container
from dispatcher.model.shape import Shape


class Queue:
    def __init__(self) -> None:
        self.by_shape: dict[Shape, list[Container]] = {}
        self.held = 0
        """How many have priority 0. They are in no group."""

    def add(self, container: Container) -> None:
        if not container.priority:
            self.held += 1
            return
        group = self.by_shape.setdefault(container.shape, [])
        if group:
            container.shape = group[0].shape  # One object for all, to save memory.
        if not group or group[-1].rank() < container.rank():
            group.append(container)
        else:
            insort(group, container, key=Container.rank)

    def remove(self, container: Container) -> None:
        if not container.priority:
            self.held -= 1
            return
        group = self.by_shape[container.shape]
        del group[bisect_left(group, container.rank(), key=Container.rank)]
        if not group:
            del self.by_shape[container.shape]

    def ahead_of(self, container: Container) -> int:
        """How many of any shape come first."""
        rank = container.rank()
        return sum(bisect_left(group, rank, key=Container.rank) for group in self.by_shape.values())
