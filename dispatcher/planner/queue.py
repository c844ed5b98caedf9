"""The containers that wait to run, grouped by shape, each group by priority and then age."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from dispatcher.model.records import Container, Rank
from dispatcher.model.shape import Shape

if TYPE_CHECKING:
    from dispatcher.planner.room import Room


class Group:
    """Containers of one shape, and what the planner has arranged for them.

    Arrangements are for so many of them, not for particular ones: whatever room comes first goes
    to the first in line.
    """

    __slots__ = (
        "_head",
        "_items",
        "bookings",
        "displaced",
        "expected",
        "limited",
        "passed",
        "place",
        "reserved",
        "shape",
        "types",
    )

    def __init__(self, shape: Shape, displaced: bool) -> None:
        self.shape = shape
        self.displaced = displaced
        """Its containers still run where they are being preempted, so room is only booked."""
        self.types = 0
        """The menu's bits for the instance types that fit it."""
        self.bookings: list[Room] = []
        """One for each of its first containers, on workers that are on their way."""
        self.expected = 0
        """How many more wait for slots that should soon be free."""
        self.limited = False
        """The rest wait for a limit or a budget, and so make no claim on any room."""
        self.place: Rank | None = None
        """If the rest are stuck: the rank of the first of them."""
        self.passed = 0
        """How often it was overtaken since it last got anything."""
        self.reserved: Room | None = None
        self._items: list[Container] = []
        self._head = 0  # Removing a long list's first item would move all the others.

    def __len__(self) -> int:
        return len(self._items) - self._head

    def __getitem__(self, index: int) -> Container:
        return self._items[self._head + index]

    def __iter__(self) -> Iterator[Container]:
        return islice(self._items, self._head, None)

    @property
    def covered(self) -> int:
        return len(self.bookings) + self.expected

    @property
    def uncovered(self) -> int:
        return len(self) - self.covered

    def position(self, rank: Rank) -> int:
        return bisect_left(self._items, rank, self._head, key=Container.rank) - self._head

    def add(self, container: Container) -> None:
        if not len(self) or self._items[-1].rank() < container.rank():
            self._items.append(container)
        else:
            insort(self._items, container, self._head, key=Container.rank)

    def discard(self, container: Container) -> None:
        if len(self) and self[0] is container:
            self._head += 1
            if 2 * self._head >= len(self._items):
                self._items, self._head = self._items[self._head :], 0
        elif (index := self.position(container.rank())) < len(self) and self[index] is container:
            del self._items[self._head + index]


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
