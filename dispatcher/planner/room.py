"""The free room on a worker, real or still to come, while one plan is being made."""

from dataclasses import replace

from dispatcher.model.hardware import Hardware
from dispatcher.model.records import Worker
from dispatcher.model.rules import PoolRules
from dispatcher.model.shape import Shape
from dispatcher.planner.fit import fits, suits
from dispatcher.planner.menu import Choice
from drivers.contract import Offer

SMALLEST_DISK = 20 * 2**30
"""Leaves room for jobs with small requests to join, for about a fifth of a cent an hour."""


class Room:
    __slots__ = ("disk", "gpus", "hardware", "memory", "millicpus", "offer", "pool", "worker")

    def __init__(
        self, pool: PoolRules, offer: Offer, hardware: Hardware, worker: Worker | None = None
    ) -> None:
        self.pool = pool
        self.offer = offer
        self.hardware = hardware
        self.worker = worker
        self.millicpus = hardware.millicpus
        self.memory = hardware.usable_memory
        self.disk = float("inf") if hardware.disk is None else hardware.disk
        # The least able first, which keeps the better devices for jobs that need them.
        self.gpus = sorted(hardware.healthy_gpus, key=lambda gpu: gpu.memory or 0)
        for attempt in worker.attempts.values() if worker else ():
            self._deduct(attempt.shape, attempt.gpus)

    def could_run(self, shape: Shape) -> bool:
        """If it were empty."""
        return fits(shape, self.hardware, self.pool, self.offer)

    def take(self, shape: Shape) -> tuple[str, ...] | None:
        """Sets room aside and returns its GPUs' UUIDs, or returns None if there is no room."""
        if (
            shape.millicpus > self.millicpus
            or shape.memory > self.memory
            or shape.disk > max(self.disk, 0)
            or (self.worker is not None and self.worker.id == shape.avoid)
            or not self.could_run(shape)
        ):
            return None
        uuids: tuple[str, ...] = ()
        if need := shape.gpu:
            uuids = tuple(gpu.uuid for gpu in self.gpus if suits(need, gpu, self.hardware))
            if len(uuids := uuids[: need.count]) < need.count:
                return None
        self._deduct(shape, uuids)
        return uuids

    def _deduct(self, shape: Shape, uuids: tuple[str, ...]) -> None:
        self.millicpus -= shape.millicpus
        self.memory -= shape.memory
        self.disk -= shape.disk
        if uuids:
            self.gpus = [gpu for gpu in self.gpus if gpu.uuid not in uuids]

    def rank(self) -> tuple[bool, float, int]:
        """Without GPUs, then cheap, then full, so that dear and empty workers can be let go."""
        return bool(self.hardware.gpus), self.offer.price, self.millicpus


def new_room(choice: Choice, offer: Offer, shape: Shape | None) -> Room:
    """Where the disk is ours to choose, it is sized for as many such containers as would fit."""
    hardware = choice.hardware
    if offer.max_disk:
        wanted = shape.disk * copies(shape, hardware) if shape else 0
        free = offer.boot.scratch_size if offer.boot else 0
        hardware = replace(hardware, disk=min(offer.max_disk, max(SMALLEST_DISK, free, wanted)))
    return Room(choice.pool, offer, hardware)


def copies(shape: Shape, hardware: Hardware) -> int:
    """How many fit on an empty machine, by CPUs, memory and GPUs."""
    pairs = [
        (hardware.millicpus, shape.millicpus),
        (hardware.usable_memory, shape.memory),
        (len(hardware.gpus), shape.gpu_count),
    ]
    return max(1, min(has // needs for has, needs in pairs if needs))


class Rooms:
    """Rooms in the order in which they are offered.

    Room only shrinks during a plan, so a shape never looks twice at a room that refused it.
    """

    def __init__(self, rooms: list[Room]) -> None:
        self.all = sorted(rooms, key=Room.rank)
        self._next: dict[Shape, int] = {}

    def take(self, shape: Shape) -> tuple[Room, tuple[str, ...]] | None:
        for index in range(self._next.get(shape, 0), len(self.all)):
            if (uuids := self.all[index].take(shape)) is not None:
                self._next[shape] = index
                return self.all[index], uuids
        self._next[shape] = len(self.all)
        return None
