"""The containers that wait to run, grouped by shape, each group by priority and then age."""

from dispatcher.model.records import Container
from dispatcher.model.shape import Shape
from dispatcher.planner.room import Group


class Queue:
    def __init__(self) -> None:
        self.groups: dict[tuple[Shape, bool], Group] = {}
        self.changed: dict[Group, None] = {}
        """Since the planner last looked. It may hold groups that have emptied."""
        self.held = 0
        """How many have priority 0. They are in no group."""

    def group_of(self, container: Container) -> Group | None:
        return self.groups.get((container.shape, container.displaced))

    def add(self, container: Container) -> None:
        if not container.priority:
            self.held += 1
            return
        if (group := self.group_of(container)) is None:
            group = Group(container.shape, container.displaced)
            self.groups[container.shape, container.displaced] = group
        container.shape = group.shape  # One object for all, to save memory.
        group.add(container)
        self.changed[group] = None

    def discard(self, container: Container) -> None:
        if not container.priority:
            self.held -= 1
        elif (group := self.group_of(container)) is not None:
            group.discard(container)
            self.changed[group] = None
            self._prune(group)

    def take_first(self, group: Group) -> None:
        """For the planner, which needs no telling."""
        group.discard(group[0])
        self._prune(group)

    def _prune(self, group: Group) -> None:
        if not len(group):
            del self.groups[group.shape, group.displaced]

    def ahead_of(self, container: Container) -> int:
        """How many of its user's, of any shape, come first."""
        rank, user = container.rank(), container.shape.user
        return sum(g.position(rank) for g in self.groups.values() if g.shape.user == user)
