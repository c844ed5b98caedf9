"""Weighs a job's variants against each other: by cost, or by time where it is in a hurry."""

import math
from collections.abc import Iterable
from functools import cached_property

from dispatcher.model.hardware import Host
from dispatcher.model.shape import Shape
from dispatcher.planner.costs import Costs, Option
from dispatcher.planner.fleet import Fleet
from dispatcher.planner.forecast import RunTime
from dispatcher.planner.room import Room
from dispatcher.planner.situation import Situation
from dispatcher.planner.turnover import CONFIDENCE

Merit = tuple[float, float]
"""Lower is better: the seconds until it ends if those count, and then the cost."""


class Choosing:
    """For one shape, of which `waiting` containers need room."""

    def __init__(self, situation: Situation, fleet: Fleet, shape: Shape, waiting: int) -> None:
        self._situation, self._shape, self.waiting = situation, shape, max(1, waiting)
        self.costs = {form.variant: Costs(situation, fleet, form, waiting) for form in shape.forms}
        self._has_duds = situation.forecast.duds.has_any(shape.app)
        self.picky = self._has_duds or shape.due is not None
        """Not all that fits will do."""

    @cached_property
    def _fitting(self) -> list[Option]:
        return [option for costs in self.costs.values() for option in costs.singles]

    def _dud_until(self, shape: Shape, host: Host) -> float:
        return (
            self._situation.forecast.duds.until(shape, host.model(shape)) if self._has_duds else 0
        )

    @cached_property
    def _sound(self) -> list[Option]:
        now = self._situation.now
        return [o for o in self._fitting if self._dud_until(o.shape, o.choice.host) <= now]

    def works(self, shape: Shape, host: Host) -> bool:
        """If it has failed everywhere, it may as well go anywhere."""
        return self._dud_until(shape, host) <= self._situation.now or not self._sound

    @cached_property
    def late(self) -> bool:
        """Nothing is projected to meet its deadline, so it takes what is fastest."""
        if self._shape.due is None:
            return False
        latest = (self._latest_start(o.run_time) - o.boot for o in self._sound or self._fitting)
        return max(latest, default=0) < self._situation.now

    @property
    def hurried(self) -> bool:
        return self._shape.hurried or self.late

    def _latest_start(self, run_time: RunTime) -> float:
        if self._shape.due is None:
            return math.inf
        if run_time.known:
            return self._shape.due - max(run_time.mean, run_time.left(0, CONFIDENCE))
        return self._shape.due - (
            run_time.mean if self._shape.expected_runtime else run_time.median
        )

    def will_do(self, shape: Shape, host: Host, wait: float) -> bool:
        if not self.picky:
            return True
        latest = self._latest_start(self.costs[shape.variant].run_time(host))
        return self.works(shape, host) and (self._situation.now + wait <= latest or self.late)

    @property
    def changes_at(self) -> float:
        """When something that will not do now may begin to, by the mere passing of time."""
        now = self._situation.now
        times = [self._dud_until(option.shape, option.choice.host) for option in self._fitting]
        times.append(
            max((self._latest_start(o.run_time) - o.boot for o in self._sound), default=0) + 1
        )
        return min((time for time in times if time > now), default=math.inf)

    def _merit(self, run_time: RunTime, wait: float, cost: float) -> Merit:
        return round(wait + run_time.mean, 3) if self.hurried else 0, round(cost, 9)

    def merit(self, option: Option) -> Merit:
        return self._merit(option.run_time, option.boot, option.cost)

    def merit_of_room(self, shape: Shape, room: Room, busy_for: float, wait: float = 0) -> Merit:
        costs = self.costs[shape.variant]
        return self._merit(costs.run_time(room.host), wait, costs.of_room(room, busy_for))

    @cached_property
    def options(self) -> list[Option]:
        """The types to launch, best first. Among equals, variants keep the job's order."""
        each = [costs.options for costs in self.costs.values()]
        if len(each) == 1 and not (self._shape.hurried or self.picky):
            return each[0]
        return self._ranked(option for options in each for option in options)

    @cached_property
    def singles(self) -> list[Option]:
        """The same for one container, with the lab's own machines."""
        return self._ranked(self._fitting)

    def _ranked(self, options: Iterable[Option]) -> list[Option]:
        return sorted(
            (o for o in options if self.will_do(o.shape, o.choice.host, o.boot)), key=self.merit
        )
