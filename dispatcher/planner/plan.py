"""Makes a plan: which containers start where, and which workers to launch and to retire.

Containers are taken by priority, then age. Each takes room on a ready worker, else on one that is
on its way, else has the best instance type launched for it. When one can do none of these, the rest
of its shape are skipped, so a plan's cost does not grow with the backlog.
"""

import heapq
from collections import Counter
from dataclasses import dataclass, field

from dispatcher.model.records import Container, Worker
from dispatcher.model.shape import Shape
from dispatcher.model.states import Reason, WorkerMode, WorkerState
from dispatcher.model.units import format_duration
from dispatcher.planner.menu import Choice
from dispatcher.planner.room import Room, Rooms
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
        self._planned: Counter[str] = Counter()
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
        self._welcome(ready)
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
            pool = self._situation.rules.pools[worker.pool]
            room = Room(pool, worker.offer, worker.hardware, worker)
            booting = worker.state.starting and not worker.owned
            if worker.state is WorkerState.READY:
                ready.append(room)
            elif booting or self._situation.now < worker.since + RECONNECT_GRACE:
                coming.append(room)
        return Rooms(ready), Rooms(coming)

    def _welcome(self, ready: Rooms) -> None:
        """Gives each new worker the shape that it was launched for, unless that is outranked.

        Otherwise older, smaller containers would crowd it out, and it would launch another.
        """
        groups = self._situation.queue.by_shape
        served: Counter[Shape] = Counter()
        for room in ready.all:
            shape = room.worker.launched_for if room.worker else None
            if shape is None or served[shape] >= len(groups.get(shape, ())):
                continue
            container = groups[shape][served[shape]]
            outranked = any(
                group[0].priority > container.priority and rival != shape and room.could_run(rival)
                for rival, group in groups.items()
            )
            if not outranked and (gpus := room.take(shape)) is not None:
                self._start(container, room, gpus)
                served[shape] += 1

    def _place_one(self, container: Container, ready: Rooms, coming: Rooms) -> bool:
        shape = container.shape
        if container in self._started:
            return True
        if taken := ready.take(shape):
            self._start(container, *taken)
            return True
        if taken := coming.take(shape):
            self._plan.awaiting[container] = taken[0]
            return True
        eligible = self._situation.menu.eligible(shape)
        for choice in eligible:
            if choice.tenure is not Tenure.OWNED and (room := self._launch(choice, shape)):
                room.take(shape)
                coming.all.append(room)
                self._plan.awaiting[container] = room
                return True
        if not eligible:
            self._plan.unplaceable.append(shape)
        return False

    def _start(self, container: Container, room: Room, gpus: tuple[str, ...]) -> None:
        assert room.worker
        self._plan.starts.append(Start(container, room.worker, gpus))
        self._started.add(container)
        self._used.add(room.worker)

    def _launch(self, choice: Choice, shape: Shape | None) -> Room | None:
        offer = self._situation.offer(choice, self._planned[choice.pool.name])
        if not isinstance(offer, Offer):
            return None
        room = Room(choice.pool, offer, choice.hardware)
        self._plan.launches.append((room, shape))
        self._planned[choice.pool.name] += 1
        self._staying[choice.pool.name] += 1
        return room

    def _make_way(self, stuck: list[tuple[Shape, int]], ready: Rooms) -> None:
        """In a full pool, retires idle workers of the wrong type before lower priorities run."""
        situation = self._situation
        wanted: Counter[str] = Counter()
        for shape, waiting in stuck:
            # Only where the limit is all that is in the way.
            possible = (
                choice.pool.name
                for choice in situation.menu.eligible(shape)
                if choice.tenure is not Tenure.OWNED
                and isinstance(
                    situation.offer(choice, -situation.headcount[choice.pool.name]), Offer
                )
            )
            if pool_name := next(possible, None):
                wanted[pool_name] += waiting
        for room in ready.all if wanted else ():
            pool, worker = room.pool, room.worker
            freed = pool.max_workers - self._staying[pool.name]
            if wanted[pool.name] > freed and worker and self._idle(worker) and not worker.owned:
                message = f"pool {pool.name} is full, and waiting jobs need another type"
                self._let_go(worker, Reason("making_way", message))
                room.memory = 0  # Every job needs some, so none is placed here.

    def _keep_standing_workers(self) -> None:
        """Launches each owned machine, and the cheapest type up to `min_workers`."""
        situation = self._situation
        present = {(worker.pool, worker.type_name) for worker in situation.workers if worker.owned}
        for choice in situation.menu.choices:
            pool = choice.pool
            if choice.tenure is not Tenure.OWNED:
                while self._staying[pool.name] < pool.min_workers and self._launch(choice, None):
                    pass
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
            if worker.mode is WorkerMode.DRAIN:
                self._plan.retirements[worker] = Reason("drained", "it was drained")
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
        return not (worker.attempts or worker in self._used or worker in self._plan.retirements)

    def _let_go(self, worker: Worker, reason: Reason) -> None:
        self._plan.retirements[worker] = reason
        self._staying[worker.pool] -= 1


def _stays(worker: Worker) -> bool:
    return worker.mode is WorkerMode.RUN and not worker.state.leaving
