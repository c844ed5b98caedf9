"""The groups that are stuck, and who comes before whom: users by fair share, then by rank."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import takewhile
from operator import itemgetter

from dispatcher.model.records import Rank
from dispatcher.planner.room import Group
from dispatcher.planner.shares import Shares

_PLACE = itemgetter(0)


class Line:
    shares: Shares
    """Of the plan in hand."""

    def __init__(self) -> None:
        self._by_user: dict[str, list[tuple[Rank, Group]]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_user)

    def __iter__(self) -> Iterator[Group]:
        return (group for user in self.users() for _, group in self._by_user[user])

    def users(self) -> list[str]:
        users = self._by_user
        return sorted(users, key=self.shares.standing) if len(users) > 1 else list(users)

    def move(self, group: Group, place: Rank | None) -> None:
        if place == group.place:
            return
        own = self._by_user.setdefault(group.shape.user, [])
        if group.place:
            del own[bisect_left(own, group.place, key=_PLACE)]
        if place and not (own and place < own[-1][0]):
            own.append((place, group))
        elif place:
            insort(own, (place, group), key=_PLACE)
        group.place = place
        if not own:
            del self._by_user[group.shape.user]

    def ahead_of(self, group: Group, rank: Rank) -> Iterator[Group]:
        user, standing = group.shape.user, self.shares.standing
        for other in self.users():
            if other != user and standing(other) < standing(user):
                yield from (rival for _, rival in self._by_user[other])
        for place, rival in self._by_user.get(user, ()):
            if place >= rank:
                return
            yield rival

    def outranking(self, group: Group) -> Iterator[Group]:
        """Those of its user that have a higher priority, and those of users who are owed."""
        user, priority = group.shape.user, group[0].rank()[0]
        for other, stuck in self._by_user.items():
            if other == user:
                yield from (g for _, g in takewhile(lambda each: each[0][0] < priority, stuck))
            elif self.shares.is_owed(other, by=user):
                yield from (rival for _, rival in stuck)

    def keeps(self, holder: Group, group: Group, rank: Rank) -> bool:
        """Whether what has been set aside for the holder is safe from the group."""
        if holder is group or not holder.place:
            return False
        if holder.shape.user == group.shape.user:
            return holder.place < rank
        return not self.shares.is_owed(group.shape.user, by=holder.shape.user)
