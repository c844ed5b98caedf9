"""An index of free room, so that finding some never means looking at every worker."""

from bisect import bisect_left, insort
from collections.abc import Iterator

from dispatcher.model.shape import Shape
from dispatcher.planner.fit import Make
from dispatcher.planner.room import Room

LOOK = 4
"""How many equally full rooms are compared. They differ only in when their work will end."""

_Entry = tuple[int, int, Room]
"""Free memory, and the room's serial number to break ties."""


class _Shelf:
    """Rooms of one make and with the same GPU room, by free CPUs and then by free memory."""

    __slots__ = ("levels", "rows")

    def __init__(self) -> None:
        self.levels: list[int] = []
        self.rows: dict[int, list[_Entry]] = {}


class Shelves:
    def __init__(self) -> None:
        self._shelves: dict[tuple[Make, int], _Shelf] = {}
        self._places: dict[Room, tuple[tuple[Make, int], int, int]] = {}

    def __iter__(self) -> Iterator[Room]:
        return iter(self._places)

    def __contains__(self, room: Room) -> bool:
        return room in self._places

    def put(self, room: Room) -> None:
        """Again whenever its room changes."""
        self.remove(room)
        key = room.make, room.gpu_room if room.devices else 0
        if (shelf := self._shelves.get(key)) is None:
            shelf = self._shelves[key] = _Shelf()
        if (row := shelf.rows.get(room.millicpus)) is None:
            row = shelf.rows[room.millicpus] = []
            insort(shelf.levels, room.millicpus)
        insort(row, (room.memory, room.serial, room))
        self._places[room] = key, room.millicpus, room.memory

    def remove(self, room: Room) -> None:
        if (place := self._places.pop(room, None)) is None:
            return
        key, level, memory = place
        shelf = self._shelves[key]
        row = shelf.rows[level]
        del row[bisect_left(row, (memory, room.serial))]
        if not row:
            del shelf.rows[level]
            shelf.levels.remove(level)
            if not shelf.levels:
                del self._shelves[key]

    def rows(self, shape: Shape) -> Iterator[Iterator[Room]]:
        """Those with enough CPUs, memory and GPU share, in rows of equal CPUs, tightest first."""
        for (make, gpu_room), shelf in self._shelves.items():
            if gpu_room >= shape.gpu_share and make.admits(shape):
                for level in shelf.levels[bisect_left(shelf.levels, shape.millicpus) :]:
                    if (row := shelf.rows[level])[-1][0] >= shape.memory:
                        start = bisect_left(row, (shape.memory,))
                        yield (row[index][2] for index in range(start, len(row)))
