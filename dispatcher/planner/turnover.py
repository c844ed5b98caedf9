"""Slots that should be free before a new worker would be, and how much work they can take."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from dispatcher.model.shape import Shape
from dispatcher.planner.costs import ready_in
from dispatcher.planner.fleet import Fleet
from dispatcher.planner.forecast import RunTime
from dispatcher.planner.room import Group, Room
from dispatcher.planner.situation import Situation

CONFIDENCE = 0.8
"""A slot is counted on if it is this likely to be free in time. A miss costs a wait, not money."""

_MOST_SLOTS = 1000


@dataclass(slots=True)
class _Slot:
    room: Room
    shape: Shape
    free_in: float


class Turnover:
    """Lasts for one plan, in which no slot's time is given out twice."""

    def __init__(self, situation: Situation, fleet: Fleet) -> None:
        self._situation, self._fleet = situation, fleet
        boots = map(situation.forecast.boot, situation.rules.pools)
        boot, patience = max(boots, default=0), situation.rules.patience
        self._reach = boot + patience
        # With patience a wrong guess breaks no promise: the rest are launched when it runs out.
        self._guessing = patience >= boot
        self._chance = 0.5 if self._guessing else CONFIDENCE
        self._slots: list[_Slot] = []
        self._taken: list[tuple[Room, Shape]] = []
        self._looked = False
        self._seen: dict[Group, int] = {}

    def has_served(self, group: Group) -> bool:
        return group in self._seen

    def taken(self, room: Room, shape: Shape) -> None:
        """Room that this plan gives out will be free again too."""
        self._taken.append((room, shape))

    def _look(self) -> list[_Slot]:
        """Returns the slots that are new since it last looked."""
        found = (self._after(room, shape) for room, shape in self._taken)
        if not self._looked:
            started = ((room, shape) for room, shape in self._taken if room.ready)
            booked = ((room, shape) for room in self._fleet.coming for _, shape in room.bookings)
            found = (self._after(*each) for each in islice(chain(started, booked), _MOST_SLOTS))
        new = list(filter(None, found))
        if not self._looked:
            new += islice(self._running(), _MOST_SLOTS)
        self._taken, self._looked = [], True
        return sorted(new, key=lambda slot: slot.free_in)

    def _running(self) -> Iterator[_Slot]:
        now, forecast = self._situation.now, self._situation.forecast
        for kind in forecast.busy:
            run_time = forecast.estimate(kind, now)
            for attempt in islice(kind.running, _MOST_SLOTS) if self._counts(run_time) else ():
                left = run_time.paced(attempt.pace).left(now - attempt.assigned_at, self._chance)
                room = self._fleet.rooms.get(self._situation.workers[attempt.worker])
                if left <= self._reach and room and room.ready:
                    yield _Slot(room, attempt.shape, left)

    def _counts(self, run_time: RunTime) -> bool:
        return run_time.known or self._guessing

    def _after(self, room: Room, shape: Shape) -> _Slot | None:
        now, forecast = self._situation.now, self._situation.forecast
        run_time = forecast.run_time(shape, now, room.host)
        left = run_time.left(0, self._chance)
        if not room.ready:
            left += ready_in(self._situation, room)
        return _Slot(room, shape, left) if left <= self._reach and self._counts(run_time) else None

    def serve(
        self, group: Group, shape: Shape, within: float, worth: Callable[[Room], bool]
    ) -> int:
        """How many more of its containers could start within that time, as that variant."""
        count, seen, now = group.uncovered, self._seen.get(group, 0), self._situation.now
        self._slots += self._look()
        self._seen[group] = len(self._slots)
        served = 0
        for slot in self._slots[seen:]:
            if (
                served < count
                and slot.free_in <= within
                and _holds(slot, shape)
                and worth(slot.room)
            ):
                run_time = self._situation.forecast.run_time(shape, now, slot.room.host)
                each = run_time.left(0, self._chance) if self._counts(run_time) else float("inf")
                turns = min(count - served, 1 + int((within - slot.free_in) / each))
                slot.free_in += turns * each
                served += turns
        return served


def _holds(slot: _Slot, shape: Shape) -> bool:
    room, freed = slot.room, slot.shape
    return (
        shape.millicpus <= freed.millicpus + room.millicpus
        and shape.memory <= freed.memory + room.memory
        and shape.disk <= freed.disk + max(room.disk, 0)
        and shape.gpu_share <= freed.gpu_share
        and room.could_run(shape)
    )
