"""Weighs a job's variants against each other: by cost, or by time where it is in a hurry."""

from collections.abc import Iterable
from functools import cached_property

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

    @cached_property
    def late(self) -> bool:
        """Nothing is projected to meet its deadline, so it takes what is fastest."""
        found = (option for costs in self.costs.values() for option in costs.singles)
        return self._shape.due is not None and not any(
            self._meets(o.run_time, o.boot) for o in found
        )

    @property
    def hurried(self) -> bool:
        return self._shape.hurried or self.late

    def _meets(self, run_time: RunTime, wait: float) -> bool:
        if self._shape.due is None:
            return True
        seconds = (
            run_time.mean if run_time.known or self._shape.expected_runtime else run_time.median
        )
        if run_time.known:
            seconds = max(seconds, run_time.left(0, CONFIDENCE))
        return self._situation.now + wait + seconds <= self._shape.due

    def in_time(self, run_time: RunTime, wait: float) -> bool:
        return self._meets(run_time, wait) or self.late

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
        if len(each) == 1 and not self._shape.hurried and self._shape.due is None:
            return each[0]
        return self._ranked(option for options in each for option in options)

    @cached_property
    def singles(self) -> list[Option]:
        """The same for one container, with the lab's own machines."""
        return self._ranked(option for costs in self.costs.values() for option in costs.singles)

    def _ranked(self, options: Iterable[Option]) -> list[Option]:
        return sorted((o for o in options if self.in_time(o.run_time, o.boot)), key=self.merit)
