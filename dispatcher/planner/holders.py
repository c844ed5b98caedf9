"""An index of the images and inputs that workers have cached."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from dispatcher.planner.room import Room

FETCH_RATE = 50e6
"""Bytes a second: about what one worker gets from a registry, unpacking included."""

_MOST_LOOKED_AT = 32
"""For each mark. What more workers have than that, the rooms found in other ways have too."""


class Holders:
    def __init__(self) -> None:
        self._held: dict[Room, Mapping[str, int]] = {}
        self._rooms: dict[str, dict[Room, None]] = {}

    def note(self, room: Room, cached: Mapping[str, int]) -> None:
        if self._held.get(room) is (cached or None):
            return
        for mark in self._held.pop(room, ()):
            del self._rooms[mark][room]
            if not self._rooms[mark]:
                del self._rooms[mark]
        for mark in cached:
            self._held[room] = cached
            self._rooms.setdefault(mark, {})[room] = None

    def of(self, marks: Sequence[str]) -> Iterator[Room]:
        for mark in marks:
            yield from islice(self._rooms.get(mark, ()), _MOST_LOOKED_AT)

    def seconds_saved(self, room: Room, marks: Sequence[str]) -> float:
        held = self._held.get(room)
        return sum(held.get(mark, 0) for mark in marks) / FETCH_RATE if held else 0
