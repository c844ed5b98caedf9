"""Exploration: when to run a container on what is not thought best, in order to learn.

A trial is made if what it may teach is expected to save more than it costs, over as many jobs as
the app has run and has waiting. That falls as samples grow. No chance is involved, so a replay
makes the same trials.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

from dispatcher.model.shape import Shape
from dispatcher.planner.choosing import Choosing
from dispatcher.planner.costs import Option
from dispatcher.planner.forecast import MEMORY
from dispatcher.planner.menu import Choice
from dispatcher.planner.room import Group, Room
from dispatcher.planner.situation import Situation
from dispatcher.planner.speeds import Speeds, terms_of
from drivers.contract import Tenure

ALLOWANCE = 20, 0.05
"""The most that an app's trials may cost, in jobs' worth: to begin with, and for each job."""
CPU_ALLOWANCE = 1, 0.005
"""The same where only the model of CPU is in question, since far less is to be gained."""
STEADY_CPU_ALLOWANCE = 1, 0.04
"""And there, for an app whose sizes do not wander, so that small differences can be told."""

AT_ONCE = 5
"""For each app."""

FUTURE = 10
"""An app is taken to have this many times as many jobs to come as it has run."""

DOUBT = 1.3
"""Estimates are doubted by this factor, or one unlucky job could bury the best choice."""

_NORMAL = NormalDist()
_BATCHES = 1, 4, 16


@dataclass(frozen=True, slots=True)
class _Trial:
    option: Option
    best: Option
    room: Room
    samples: int
    charged: float


class Trials:
    def __init__(self) -> None:
        self._under_way: dict[str, list[_Trial]] = {}
        self._pointless: dict[tuple[str, object], int] = {}
        """By app and kind of job: the horizon at which none was worth it."""

    def pick(self, situation: Situation, shape: Shape, choosing: Choosing) -> Option | None:
        if not (speeds := situation.forecast.speeds.get(app := shape.app or "")):
            return None
        if shape.due is not None or shape.avoid or shape.like:
            return None
        under_way = self._review(app, speeds)
        only_cpus = not (shape.gpu or shape.variants)
        if only_cpus and speeds.count < MEMORY:
            return None  # Most apps that have run so few will never run many.
        cpus = STEADY_CPU_ALLOWANCE if speeds.is_steady else CPU_ALLOWANCE
        first, each = cpus if only_cpus else ALLOWANCE
        left = first + each * speeds.count - speeds.explored
        key, horizon = (
            (app, (shape.traits, shape.size)),
            FUTURE * (speeds.count + MEMORY) + choosing.waiting,
        )
        if len(under_way) >= AT_ONCE or horizon <= 1.1 * self._pointless.get(key, 0):
            return None
        if left <= 0 or not choosing.options:
            return None
        best, busy = choosing.options[0], [_arm(trial.option) for trial in under_way]
        values = [
            (_value(speeds, option, best, horizon), option)
            for option in _candidates(situation, shape, choosing)
            if _arm(option) not in (_arm(best), *busy)
            and _excess(option, best) <= left
            and choosing.works(option.shape, option.choice.host)
            and not _wastes_a_place(option, best, choosing.waiting)
        ]
        value, option = max(values, key=lambda each: each[0], default=(0, None))
        if value <= 0 and not under_way:
            self._pointless[key] = horizon
        return option if value > 0 else None

    def begin(self, situation: Situation, option: Option, best: Option, room: Room) -> None:
        speeds = situation.forecast.speeds[app := option.shape.app or ""]
        speeds.explored += (charged := _excess(option, best))
        room.trial = option.shape
        trial = _Trial(option, best, room, _samples(speeds, option), charged)
        self._under_way.setdefault(app, []).append(trial)

    def awaited(self, group: Group) -> int:
        trials = self._under_way.get(group.shape.app or "", ())
        return sum(any(booked is group for booked, _ in trial.room.bookings) for trial in trials)

    def _review(self, app: str, speeds: Speeds) -> list[_Trial]:
        """One that has ended is charged for what it turned out to cost."""
        going_on = []
        for trial in self._under_way.pop(app, ()):
            option, worker = trial.option, trial.room.worker
            if _samples(speeds, option) > trial.samples:
                shape, best = option.shape, trial.best
                gap = speeds.estimate(shape, option.choice.host) - speeds.estimate(
                    best.shape, best.choice.host
                )
                thought = (
                    option.run_time.mu - best.run_time.mu + math.log(shape.speed / best.shape.speed)
                )
                found = option._replace(work=option.work * math.exp(gap - thought))
                speeds.explored += _excess(found, best) - trial.charged
            elif not (worker and worker.state.leaving):
                going_on.append(trial)
        if going_on:
            self._under_way[app] = going_on
        return going_on


def _wastes_a_place(option: Option, best: Option, waiting: int) -> bool:
    return option.copies < best.copies and waiting > option.copies * option.choice.pool.max_workers


def _arm(option: Option) -> tuple[str, str]:
    return option.shape.variant, option.choice.host.model(option.shape)


def _samples(speeds: Speeds, option: Option) -> int:
    basis = speeds.basis(option.shape, option.choice.host)
    return basis[1] if basis and basis[0] == "type" else 0


def _excess(option: Option, best: Option) -> float:
    """A trial needs a worker of its own, where the best choice may well have had one."""
    extra = max(0, option.cost - best.cost) + option.overhead * option.copies
    return DOUBT * extra / best.cost if best.cost else math.inf


def _candidates(situation: Situation, shape: Shape, choosing: Choosing) -> Iterator[Option]:
    """For each variant, the cheapest type of each model. Without GPUs, only near the best price."""
    menu = situation.menu
    for form in shape.forms:
        lists = [menu.eligible(form, bits) for bits in menu.models(form).values() if form.gpu]
        firsts: dict[str, Choice] = {}
        for choice in (choice for each in lists or [menu.eligible(form)] for choice in each):
            if choice.tenure is not Tenure.OWNED:
                firsts.setdefault(choice.host.model(form), choice)
        yield from map(choosing.costs[form.variant].option, firsts.values())


def _hunch(speeds: Speeds, option: Option) -> float:
    """What is suspected of its slowness, and is not certain enough for the planner to go by."""
    where = option.shape, option.choice.host
    return speeds.estimate(*where) + speeds.hope(*where) - speeds.slowness(*where)


def _value(speeds: Speeds, option: Option, best: Option, horizon: int) -> float:
    """What a few trials are expected to save, less what they are expected to cost."""
    rival = terms_of(best.shape, best.choice.host)
    bearing, variance = speeds.lesson(option.shape, option.choice.host, rival)
    hurried = option.shape.hurried
    ours, to_beat = (
        (option.run_time.mean, best.run_time.mean)
        if hurried
        else (option.work, best.cost - option.overhead)
    )
    if to_beat <= 0 or bearing < 1e-6 or not ours:
        return 0
    ours *= math.exp(_hunch(speeds, option) - _hunch(speeds, best))
    price = max(0, ours - to_beat) + (option.boot if hurried else option.overhead * option.copies)

    def saving(trials: int) -> float:
        spread = DOUBT * bearing / math.sqrt(variance + speeds.noise / trials)
        z = math.log(to_beat / ours) / spread
        return to_beat * _NORMAL.cdf(z) - ours * math.exp(spread**2 / 2) * _NORMAL.cdf(z - spread)

    return max(horizon * saving(trials) - trials * price for trials in _BATCHES)
