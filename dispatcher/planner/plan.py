"""Makes a plan: which containers start where, and which workers to launch and to retire.

Containers are taken by priority, then age. Each takes room on a ready worker, else on one that is
on its way, else has the best instance type launched for it. When one can do none of these, the rest
of its shape are skipped, so a plan's cost does not grow with the backlog.
"""

import heapq
from collections import Counter
from dataclasses import dataclass, field, replace

from dispatcher.model.records import Container, Worker
from dispatcher.model.shape import Shape
from dispatcher.model.states import Reason, WorkerMode, WorkerState
from dispatcher.model.units import format_duration
from dispatcher.planner.limits import Load
from dispatcher.planner.making_way import make_way
from dispatcher.planner.menu import Choice
from dispatcher.planner.room import Room, Rooms, new_room
from dispatcher.planner.situation import Situation
from drivers.contract import Offer, Tenure

RECONNECT_GRACE = 30.0
"""For so long a silent worker is expected back, and work waits for it rather than for a boot."""


@dataclass(frozen=True, slots=True)
class Start:
    container: Container
    worker: Worker
    gpus: tuple[str, ...]


@dataclass(slots=True)
class Plan:
    starts: list[Start] = field(default_factory=list)
    launches: list[tuple[Room, Shape | None]] = field(default_factory=list)
    """Each new worker's room, and the shape that asked for it."""
    retirements: dict[Worker, Reason] = field(default_factory=dict)
    awaiting: dict[Container, Room] = field(default_factory=dict)
    """The containers that have room on a worker that is on its way."""
    unplaceable: list[Shape] = field(default_factory=list)


def make_plan(situation: Situation) -> Plan:
    return _Planner(situation).run()


class _Planner:
    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        self._plan = Plan()
        self._started: set[Container] = set()
        self._used: set[Worker] = set()
        self._load = Load(situation.workers)
        self._staying = Counter(worker.pool for worker in situation.workers if _stays(worker))

    def run(self) -> Plan:
        if self._situation.queue.by_shape:
            self._place()
        self._keep_standing_workers()
        self._retire()
        return self._plan

    def _place(self) -> None:
        groups = list(self._situation.queue.by_shape.values())
        ready, coming = self._rooms()
        self._welcome(ready, coming)
        heads = [(group[0].rank(), 0, group) for group in groups]
        heapq.heapify(heads)
        stuck: list[tuple[Shape, int]] = []
        while heads:
            _, index, group = heapq.heappop(heads)
            container = group[index]
            if not self._place_one(container, ready, coming):
                stuck.append((container.shape, len(group) - index))
            elif index + 1 < len(group):
                heapq.heappush(heads, (group[index + 1].rank(), index + 1, group))
            if stuck and (not heads or -heads[0][0][0] < container.priority):
                self._make_way(stuck, ready)
                stuck.clear()

    def _rooms(self) -> tuple[Rooms, Rooms]:
        ready, coming = [], []
        for worker in filter(_stays, self._situation.workers):
            if worker.pool in self._situation.paused:
                continue
            pool = self._situation.rules.pools[worker.pool]
            room = Room(pool, worker.offer, worker.hardware, worker)
            booting = worker.state.starting and not worker.owned
            if worker.state is WorkerState.READY and not worker.strays:
                ready.append(room)
            elif booting or self._situation.now < worker.since + RECONNECT_GRACE:
                coming.append(room)
        return Rooms(ready), Rooms(coming)

    def _welcome(self, ready: Rooms, coming: Rooms) -> None:
        """Gives each new worker to the shape that it was launched for, unless that is outranked.

        Otherwise older, smaller containers would crowd it out, and it would launch another.
        """
        groups = self._situation.queue.by_shape
        served: Counter[Shape] = Counter()
        for room in (*ready.all, *coming.all):
            if not room.worker or (shape := room.worker.launched_for) is None:
                continue
            rival, first = self._first_rival(shape, room), served[shape]
            while served[shape] < len(groups.get(shape, ())):
                container = groups[shape][served[shape]]
                # Its first container gives way only to priority, and the others to age too.
                rank = container.rank() if served[shape] > first else (-container.priority, "")
                if (rival and rival < rank) or (gpus := room.take(shape)) is None:
                    break
                served[shape] += 1
                if room.worker.state is WorkerState.READY and not room.worker.strays:
                    self._start(container, room, gpus)
                else:
                    self._plan.awaiting[container] = room

    def _first_rival(self, shape: Shape, room: Room) -> tuple[int, str] | None:
        """The best rank among other shapes that would launch this very type."""
        kind, eligible = (
            (room.pool.name, room.offer.instance_type.name),
            self._situation.menu.eligible,
        )
        ranks = (
            group[0].rank()
            for other, group in self._situation.queue.by_shape.items()
            if other != shape and any((c.pool.name, c.name) == kind for c in eligible(other))
        )
        return min(ranks, default=None)

    def _place_one(self, container: Container, ready: Rooms, coming: Rooms) -> bool:
        shape = container.shape
        if container in self._started:
            return True
        if taken := ready.take(shape):
            self._plan.awaiting.pop(container, None)
            self._start(container, *taken)
            return True
        if container in self._plan.awaiting:
            return True
        if taken := coming.take(shape):
            self._plan.awaiting[container] = taken[0]
            return True
        eligible = self._situation.menu.eligible(shape)
        for choice in (choice for choice in eligible if choice.tenure is not Tenure.OWNED):
            room = self._launch(choice, shape)
            if isinstance(room, Room):
                room.take(shape)
                coming.all.append(room)
                self._plan.awaiting[container] = room
                return True
            if room.code == "launching":
                break  # The answer is a moment away, and a dearer type would be for keeps.
        if not eligible and not self._situation.unknown_offers:
            self._plan.unplaceable.append(shape)
        return bool(shape.avoid) and self._place_as_before(container, ready)

    def _place_as_before(self, container: Container, ready: Rooms) -> bool:
        """A machine of our own that failed it gets it again, if no other is there or to be had."""
        able = [room for room in ready.all if room.could_run(container.shape)]
        if len(able) != 1 or able[0].offer.tenure is not Tenure.OWNED:
            return False
        if (gpus := able[0].take(replace(container.shape, avoid=None))) is not None:
            self._start(container, able[0], gpus)
        return gpus is not None

    def _start(self, container: Container, room: Room, gpus: tuple[str, ...]) -> None:
        assert room.worker
        if not container.displaced:  # Else the room is only kept, until its attempt has stopped.
            self._plan.starts.append(Start(container, room.worker, gpus))
        self._started.add(container)
        self._used.add(room.worker)

    def _launch(self, choice: Choice, shape: Shape | None) -> Room | Reason:
        offer = self._situation.offer(choice, self._load)
        if not isinstance(offer, Offer):
            return offer
        room = new_room(choice, offer, shape)
        self._plan.launches.append((room, shape))
        self._load.add(choice.pool.name, offer, WorkerState.LAUNCHING)
        self._staying[choice.pool.name] += 1
        return room

    def _make_way(self, stuck: list[tuple[Shape, int]], ready: Rooms) -> None:
        idle = {
            room.worker: room
            for room in ready.all
            if room.worker and self._idle(room.worker) and not room.worker.owned
        }
        leaving = self._plan.retirements
        for worker, reason in make_way(self._situation, self._load, stuck, idle, leaving).items():
            self._let_go(worker, reason)
            idle[worker].memory = 0  # Every job needs some, so none is placed here.

    def _keep_standing_workers(self) -> None:
        """Launches each owned machine, and the cheapest type on demand up to `min_workers`."""
        situation = self._situation
        present = {(worker.pool, worker.type_name) for worker in situation.workers if worker.owned}
        for choice in situation.menu.choices:
            pool = choice.pool
            if choice.tenure is not Tenure.OWNED:
                while self._staying[pool.name] < pool.min_workers and not choice.spot:
                    if isinstance(self._launch(choice, None), Reason):
                        break
            elif (pool.name, choice.name) not in present:
                self._launch(choice, None)

    def _retire(self) -> None:
        situation = self._situation
        timeout = situation.rules.idle_timeout
        idle = [
            w for w in situation.workers if self._idle(w) and w.instance and not w.state.leaving
        ]
        for worker in sorted(idle, key=lambda worker: -worker.offer.price):
            pool = situation.rules.pools[worker.pool]
            if worker.mode is not WorkerMode.RUN:
                if worker.mode_reason and _has_drained(worker, worker.mode_reason):
                    self._plan.retirements[worker] = worker.mode_reason
            elif self._staying[pool.name] > pool.max_workers:
                message = f"max_workers is {pool.max_workers}"
                self._let_go(worker, Reason("max_workers", message))
            elif (
                worker.state is WorkerState.READY
                and not worker.owned
                and situation.now >= worker.idle_since + timeout
                and self._staying[pool.name] > pool.min_workers
            ):
                self._let_go(worker, Reason("idle", f"it was idle for {format_duration(timeout)}"))

    def _idle(self, worker: Worker) -> bool:
        busy = worker.attempts or worker.strays
        return not (busy or worker in self._used or worker in self._plan.retirements)

    def _let_go(self, worker: Worker, reason: Reason) -> None:
        self._plan.retirements[worker] = reason
        self._staying[worker.pool] -= 1


def _stays(worker: Worker) -> bool:
    return worker.mode is WorkerMode.RUN and not worker.state.leaving


def _has_drained(worker: Worker, why: Reason) -> bool:
    """For one that is empty."""
    if worker.mode is WorkerMode.HOLD:
        return False
    if worker.owned:  # It stays drained, unless the config no longer has a place for it.
        return why.code == "config"
    return worker.state is WorkerState.READY or not worker.adopted  # Else it may be at work.
