"""The policy: what a container is expected to add to the bill, here or on a new worker."""

import math
from functools import cached_property
from typing import NamedTuple

from dispatcher.model.shape import Shape
from dispatcher.planner.fleet import Fleet
from dispatcher.planner.forecast import MEMORY
from dispatcher.planner.menu import Choice
from dispatcher.planner.room import Room
from dispatcher.planner.situation import Situation
from drivers.contract import Tenure

BILLED_AT_LEAST = 60.0
"""Clouds charge for a first minute in any case, so no worker goes before that."""

WAIT_WORTH = 1
"""Without patience, sparing a job the wait for a boot is worth this many times that boot's cost."""


class Option(NamedTuple):
    cost: float
    """For each container. Costs here are prices times seconds."""
    copies: int
    choice: Choice


class Costs:
    """For one shape, of which `waiting` containers need room."""

    def __init__(self, situation: Situation, fleet: Fleet, shape: Shape, waiting: int) -> None:
        self._situation, self._fleet = situation, fleet
        self._shape, self.waiting = shape, max(1, waiting)
        now, forecast = situation.now, situation.forecast
        self.run_time = forecast.run_time(shape, now)
        stream, mean = forecast.stream(shape.size), self.run_time.mean
        self._mean, self._straggle = mean, self.run_time.straggle
        arrivals = stream.rate(now) * mean
        # A stream that has flowed for some time is likely to flow for as long again.
        age = now - stream.since if arrivals else 0
        self._refill = age / (age + mean) * arrivals / (1 + arrivals)
        self._demand = self.waiting + int(arrivals * self._refill)

    def _sharing(self, copies: int, refill: float) -> tuple[int, float]:
        """How many would share a machine, and how much longer than one of them it would live.

        The slowest of them keeps it, unless others come to fill the slots beside that one.
        """
        sharers = min(copies, self._demand)
        return sharers, refill + (1 - refill) * self._straggle ** math.log2(sharers)

    @cached_property
    def options(self) -> list[Option]:
        """The types to launch, by cost for each container that they would really hold."""
        menu, factor = self._situation.menu, self._situation.rules.max_price_factor
        eligible = menu.eligible(self._shape)
        choices = dict.fromkeys(
            [*eligible, *(menu.larger(self._shape) if self._demand > 1 else ())]
        )
        options = [self._option(choice) for choice in choices if choice.tenure is not Tenure.OWNED]
        options.sort(key=lambda option: round(option.cost, 9))
        if not options:
            return []
        # A larger type must be within `max_price_factor` of the best, as the eligible ones are.
        most = factor * next((option.cost for option in options if option.cost), 0)
        near = [option for option in options if option.cost <= most]
        pool = options[0].choice.pool
        places = max(1, pool.max_workers - self._fleet.staying[pool.name])
        if (wanted := -(-self.waiting // places)) > options[0].copies:
            near.sort(key=lambda option: -min(wanted, option.copies))  # Or work would be left.
        return near + [o for o in options if o.cost > most and o.choice in eligible]

    def _option(self, choice: Choice) -> Option:
        situation, pool = self._situation, choice.pool
        copies = choice.hardware.copies(self._shape)
        backlog = 1 - copies * max(1, pool.max_workers) / self.waiting
        sharers, stretch = self._sharing(copies, max(self._refill, backlog))
        overhead = situation.forecast.boot(pool.name) + (situation.rules.idle_timeout or 0)
        return Option(choice.price * (overhead + self._mean * stretch) / sharers, copies, choice)

    def of_room(self, room: Room, busy_for: float) -> float:
        """A container pays for the time by which it is expected to lengthen the worker's life."""
        if (
            room.offer.tenure is Tenure.OWNED
            or self._fleet.staying[room.pool.name] <= room.pool.min_workers
        ):
            return 0
        sharers, stretch = self._sharing(room.hardware.copies(self._shape), self._refill)
        return room.offer.price * self.run_time.beyond(busy_for) * stretch / sharers


def busy_for(situation: Situation, room: Room) -> float:
    """For how long the worker would live on in any case, at an even chance."""
    now, forecast, worker = situation.now, situation.forecast, room.worker
    if room.busy_until is None or now > room.busy_until[1]:
        attempts = list(worker.attempts.values()) if worker else []
        ages = [
            (a.shape, now - a.assigned_at) for a in attempts[:MEMORY] + attempts[MEMORY:][-MEMORY:]
        ]
        ages += {group.shape: 0.0 for group in room.bookings}.items()
        left = max((forecast.run_time(s, now).left(age, 0.5) for s, age in ages), default=0)
        room.busy_until = now + left, now + left / 4
    return room.busy_until[0] - now


def keep_for(situation: Situation, room: Room, spare: int) -> float:
    """How much longer to keep an empty worker, of whose type `spare` are empty.

    Keeping it costs its price, and having it ready saves one boot at that price. So it is kept
    while the work that its type gets should reach it within the time of a boot.
    """
    assert room.worker
    now, worker, timeout = situation.now, room.worker, situation.rules.idle_timeout
    if timeout is not None:
        return worker.idle_since + timeout - now
    boot = situation.forecast.boot(worker.pool)
    rate = situation.forecast.stream((worker.pool, worker.type_name)).rate(now)
    saving = boot * (1 + WAIT_WORTH * (not situation.rules.patience))
    likely = rate * saving >= spare and now < worker.idle_since + saving
    return max(worker.launched_at + BILLED_AT_LEAST - now, boot / 8 if likely else 0)
