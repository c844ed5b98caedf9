"""Why a container waits. Worked out when someone asks, so it is always current."""

from collections import Counter
from collections.abc import Iterator

from dispatcher.model.records import Container, Worker
from dispatcher.model.shape import Shape
from dispatcher.model.states import Reason, WorkerMode, WorkerState
from dispatcher.model.units import count, format_duration, format_size, whole_cpus
from dispatcher.planner.fit import misfits
from dispatcher.planner.limits import Load
from dispatcher.planner.menu import Choice
from dispatcher.planner.plan import Plan
from dispatcher.planner.room import Room
from dispatcher.planner.situation import Situation
from drivers.contract import Tenure

_MOST_CAUSES = 3


class Explainer:
    """Explains any number of containers at one moment, working on each shape once."""

    def __init__(self, situation: Situation, plan: Plan) -> None:
        self._situation = situation
        self._plan = plan
        self._load = Load(situation.workers)
        self._of_shape: dict[Shape, Reason] = {}

    def why(self, container: Container) -> Reason:
        if not container.priority:
            return Reason("held", "Its priority is 0; raise it to let the job run.")
        if (room := self._plan.awaiting.get(container)) and room.worker:
            reason = self._awaiting(room.worker)
            causes = [reason.message, *self._unfit_workers(container.shape)]
            return Reason(reason.code, _sentences(causes[:_MOST_CAUSES]))
        reason = self._stuck(container.shape)
        if reason.code != "unplaceable" and (ahead := self._situation.queue.ahead_of(container)):
            return Reason(reason.code, f"{reason.message} Ahead of it: {count(ahead, 'job')}.")
        return reason

    def tally(self) -> Counter[str]:
        """How many containers wait for each reason."""
        queue = self._situation.queue
        tally = Counter({"held": queue.held})
        stuck = Counter({shape: len(group) for shape, group in queue.by_shape.items()})
        for container, room in self._plan.awaiting.items():
            if room.worker:
                tally[self._awaiting(room.worker).code] += 1
                stuck[container.shape] -= 1
        for shape, waiting in (+stuck).items():
            tally[self._stuck(shape).code] += waiting
        return tally

    def _awaiting(self, worker: Worker) -> Reason:
        since = worker.launched_at if worker.state.starting else worker.since
        age = format_duration(self._situation.now - since)
        message = f"{_label(worker)} has been {worker.state} for {age}"
        if worker.strays:
            message = f"{_label(worker)} is stopping work that is no longer wanted"
        elif worker.reason:
            message += f" ({worker.reason.message})"
        return Reason("booting" if worker.state.starting else "worker_unreachable", message)

    def _stuck(self, shape: Shape) -> Reason:
        if shape not in self._of_shape:
            self._of_shape[shape] = self._work_out(shape)
        return self._of_shape[shape]

    def _work_out(self, shape: Shape) -> Reason:
        situation = self._situation
        eligible = situation.menu.eligible(shape)
        if not eligible and (unknown := situation.unknown_offers):
            return unknown
        if not eligible:
            timeout = format_duration(situation.rules.unplaceable_timeout)
            fate = f"The job fails if this lasts for {timeout} (unplaceable_timeout)."
            return Reason("unplaceable", f"{situation.menu.refusal(shape)} {fate}")
        obstacles = list(dict.fromkeys(self._obstacle(choice, shape) for choice in eligible))
        # That our own machines are full is normal; what stops a launch is the news.
        obstacles.sort(key=lambda obstacle: obstacle.code == "no_room")
        causes = [obstacle.message for obstacle in obstacles[:_MOST_CAUSES]]
        causes += list(self._unfit_workers(shape))[:_MOST_CAUSES]
        return Reason(obstacles[0].code, _sentences(causes))

    def _obstacle(self, choice: Choice, shape: Shape) -> Reason:
        if paused := self._situation.paused.get(choice.pool.name):
            return paused
        for worker in self._situation.workers if choice.tenure is Tenure.OWNED else ():
            if (worker.pool, worker.type_name) != (choice.pool.name, choice.name):
                continue
            if worker.mode is not WorkerMode.RUN:
                resume = f"`dispatcher workers resume {worker.id}` ends that"
                return Reason("no_room", f"{_label(worker)} is in {worker.mode} mode; {resume}")
            if worker.state is not WorkerState.READY or worker.strays:
                return Reason("worker_unreachable", self._awaiting(worker).message)
            if worker.id == shape.avoid:
                return Reason("no_room", f"{_label(worker)} failed its last attempt")
            return _no_room(Room(choice.pool, worker.offer, worker.hardware, worker), shape)
        offer = self._situation.offer(choice, self._load)
        if isinstance(offer, Reason):
            return offer
        return Reason("booting", f"{choice.label} is about to be launched")

    def _unfit_workers(self, shape: Shape) -> Iterator[str]:
        """Workers of a type that should fit, whose own measurement says otherwise."""
        situation = self._situation
        eligible = {
            (choice.pool.name, choice.name, choice.spot)
            for choice in situation.menu.eligible(shape)
        }
        for worker in situation.workers:
            kind = worker.pool, worker.type_name, worker.offer.spot
            if worker.ready_at is not None and kind in eligible:
                pool = situation.rules.pools[worker.pool]
                found = misfits(shape, worker.hardware, pool, worker.offer)
                if misfit := next(found, None):
                    yield misfit.sentence(f"{_label(worker)}, as measured,")


def _no_room(room: Room, shape: Shape) -> Reason:
    assert room.worker

    def amounts(millicpus: int, memory: int, disk: float, gpus: int) -> str:
        parts = [count(whole_cpus(max(millicpus, 0)), "CPU")]
        parts.append(f"{format_size(max(memory, 0))} of memory")
        parts += [f"{format_size(int(max(disk, 0)))} of disk"] if shape.disk else []
        parts += [count(gpus, "GPU")] if shape.gpu else []
        return ", ".join(parts)

    free = amounts(room.millicpus, room.memory, room.disk, len(room.gpus))
    needs = amounts(shape.millicpus, shape.memory, shape.disk, shape.gpu_count)
    return Reason("no_room", f"{_label(room.worker)} has free: {free}; the job needs {needs}")


def _label(worker: Worker) -> str:
    return f"worker {worker.id} ({worker.type_name}, pool {worker.pool})"


def _sentences(causes: list[str]) -> str:
    """Joins clauses, leaving alone the case of a type's name at the start of one."""
    return " ".join(
        f"{cause[0].upper() if cause.startswith(('worker ', 'pool ', 'the ')) else cause[0]}"
        f"{cause[1:].rstrip('.')}."
        for cause in causes
    )
