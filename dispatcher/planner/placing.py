"""Finds room for one group's containers, a step at a time, so that groups take turns by rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

from dispatcher.model.records import Rank
from dispatcher.planner.costs import Costs, Option, busy_for
from dispatcher.planner.draft import Draft
from dispatcher.planner.queue import Group
from dispatcher.planner.room import Room
from dispatcher.planner.shelves import LOOK, Shelves
from drivers.contract import Offer, Tenure

_MOST_COMPARED = 6 * LOOK


class Placing:
    def __init__(self, draft: Draft, group: Group) -> None:
        self._draft, self._group, self._shape = draft, group, group.shape
        self._situation, self._fleet = draft.situation, draft.fleet
        self._passed_up = False

    def steps(self) -> Iterator[Rank]:
        """Yields the rank of the container that its next step is for.

        Each takes ready room, else room on its way, else a slot that is about to be free, else a
        new worker. Room that would cost more than a new worker is used only if none is to be had.
        """
        group = self._group
        if not self._draft.turnover.has_served(group):
            group.expected = 0
        yield from self._fill(self._fleet.ready)
        yield from self._fill(self._fleet.coming)
        while group.uncovered > 0:
            yield group[group.covered].rank()
            if not self._launch_or_wait():
                break
        if group.uncovered > 0 and self._passed_up:
            self._launch = None
            yield from self._fill(self._fleet.ready)
            yield from self._fill(self._fleet.coming)
        if group.uncovered > 0 and self._shape.avoid:
            self._go_back()

    @cached_property
    def _costs(self) -> Costs:
        return Costs(self._situation, self._fleet, self._shape, self._group.uncovered)

    @cached_property
    def _launch(self) -> tuple[Option, Offer] | None:
        """The best that is to be had."""
        group = self._group
        if not self._situation.any_launchable(self._fleet.load):
            return None
        load = self._draft.precedence.load_for(
            group, group[min(group.covered, len(group) - 1)].rank()
        )
        for option in self._costs.options:
            if isinstance(offer := self._situation.offer(option.choice, load), Offer):
                return option, offer
            if offer.code == "launching":
                break  # The answer is a moment away, and a dearer type would be for keeps.
        return None

    def _fill(self, shelves: Shelves) -> Iterator[Rank]:
        group = self._group
        starts = shelves is self._fleet.ready and not group.displaced
        while len(group) if starts else group.uncovered > 0:
            container = group[0 if starts else group.covered]
            yield (rank := container.rank())
            if (room := self._best(shelves, rank, container.wants)) is None:
                return
            if starts:
                self._draft.start(group, room)
            else:
                self._draft.book(group, room)

    def _best(self, shelves: Shelves, rank: Rank, wants: Sequence[str]) -> Room | None:
        shape, precedence = self._shape, self._draft.precedence
        refused: set[Room] = set()

        def fits(room: Room) -> bool:
            return room not in refused and room.gpus_for(shape) is not None

        while rooms := list(islice(_candidates(shelves.rows(shape), fits), _MOST_COMPARED)):
            if wants:
                holding = (r for r in self._fleet.holders.of(wants) if r in shelves and fits(r))
                rooms = list(dict.fromkeys([*rooms, *holding]))
            if len(rooms) > 1:
                rooms.sort(key=lambda room: self._preference(room, wants))
            for room in rooms:
                if not self._worth(room, None):
                    self._passed_up = True
                    return None
                if not room.ready or precedence.allows(self._group, rank, room):
                    return room
                refused.add(room)
        return None

    def _preference(self, room: Room, wants: Sequence[str]) -> tuple[float, ...]:
        """Cheap, without GPUs, with the bytes, then full, so that empty workers can be let go."""
        cost = self._costs.of_room(room, busy_for(self._situation, room))
        saved = self._fleet.holders.seconds_saved(room, wants) if wants else 0
        if saved and cost:
            cost = max(0, cost - saved * room.offer.price * room.hardware.share_of(self._shape))
        return round(cost, 6), bool(room.hardware.gpus), -saved, room.offer.price, room.millicpus

    def _worth(self, room: Room, busy: float | None) -> bool:
        if room.offer.tenure is Tenure.OWNED:
            return True
        if self._launch:
            limit = self._launch[0].cost
        elif self._group.uncovered <= 0 and (options := self._costs.options):
            limit = options[0].cost  # It has a worker on its way.
        else:
            return True
        busy = busy_for(self._situation, room) if busy is None else busy
        return self._costs.of_room(room, busy) <= limit + 1e-9

    def _launch_or_wait(self) -> bool:
        draft, group, situation = self._draft, self._group, self._situation
        self.__dict__.pop("_launch", None)
        if not situation.any_launchable(self._fleet.load):
            return False
        if 2 * group.uncovered <= self._costs.waiting:  # The rest may call for a smaller type.
            del self._costs
        if not self._launch:
            return False
        if self._launch[0].copies > group.uncovered < self._costs.waiting:
            del self._costs, self._launch
            return True
        option, offer = self._launch
        boot, patience = situation.forecast.boot(option.choice.pool.name), situation.rules.patience
        waited = situation.now - group[group.covered].queued_at
        if waited < max(patience, boot) and not group.displaced:
            within = boot + max(0, patience - waited)
            if served := draft.turnover.serve(group, within, self._worth_when_free):
                group.expected += served
                return True
        room = draft.launch(option.choice, offer, self._shape)
        while group.uncovered > 0 and room.gpus_for(self._shape) is not None:
            draft.book(group, room)
        return True

    def _worth_when_free(self, room: Room) -> bool:
        return self._worth(room, 0)

    def _go_back(self) -> None:
        """A machine of our own that failed it gets it again, if no other is there or to be had."""
        worker, shape = self._situation.workers.get(self._shape.avoid or ""), self._shape
        room = self._fleet.rooms.get(worker) if worker and worker.owned else None
        if room is None or room not in self._fleet.ready or self._group.displaced:
            return
        if not any(other.could_run(shape) for other in self._fleet.ready):
            forgiving = replace(shape, avoid=None)
            while len(self._group) and room.gpus_for(forgiving) is not None:
                self._draft.start(self._group, room, forgiving)


def _candidates(rows: Iterator[Iterator[Room]], fits: Callable[[Room], bool]) -> Iterator[Room]:
    return (room for row in rows for room in islice(filter(fits, row), LOOK))
