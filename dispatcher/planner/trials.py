"""Exploration: when to run a container on what is not thought best, in order to learn.

Each variant and model is judged by what it may cost at best, given how little is known of it and
how many jobs stand to gain. If another beats the planner's choice at that, it gets a trial. Jobs
that are under way count as lessons to come, so a burst is spread rather than staked on one guess.
No chance is involved, so a replay makes the same trials.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dispatcher.model.hardware import Host
from dispatcher.model.shape import Shape
from dispatcher.planner.belief import Term
from dispatcher.planner.choosing import Choosing
from dispatcher.planner.costs import Option
from dispatcher.planner.forecast import MEMORY
from dispatcher.planner.menu import Choice
from dispatcher.planner.room import Group, Room
from dispatcher.planner.situation import Situation
from dispatcher.planner.speeds import Speeds, model_term, terms_of
from drivers.contract import Tenure

ALLOWANCE = 20, 0.05
"""The most that an app's trials may cost, in jobs' worth: to begin with, and for each job run."""

CPU_SHARES = {"scattered": 0.15, "alike": 0.015, "in runs": 0.005}
"""Nor more than all its jobs so far or, where only the CPU is in question, this share of them.

It goes by their sizes. Scatter takes many jobs to average out, and runs never do.
"""

AT_ONCE = 12
"""For each app."""

FUTURE = 2
"""An app is taken to have this many times as many jobs to come as it has run."""

BOLDNESS = 0.75
"""At 1 the bound would be Lai's (1987), which is best in the long run and too bold in the short."""

LEAST_GAIN = 1.05
"""Near ties take the most jobs to settle, and matter least."""

MARGIN = 1.3
"""A trial is charged this many times what it is thought to cost."""

_NEWS = 1.01
"""Where no trial was worth it, it looks again once its `progress` has grown by this factor."""
_SETBACK = 0.5
"""Or has shrunk by this one, as when a burst fails or is cancelled."""

_Test = Callable[[Option], bool]


@dataclass(frozen=True, slots=True)
class _Trial:
    option: Option
    best: Option
    room: Room
    charged: float


class Trials:
    def __init__(self) -> None:
        self._under_way: dict[str, list[_Trial]] = {}
        self._pointless: dict[tuple[str, object], float] = {}
        """By app and kind of job: the `progress` at which none was worth it."""

    def pick(
        self, situation: Situation, group: Group, choosing: Choosing, to_be_had: _Test
    ) -> Option | None:
        shape, forecast = group.shape, situation.forecast
        if not (speeds := forecast.speeds.get(app := shape.app or "")):
            return None
        if shape.due is not None or shape.avoid or shape.like:
            return None
        under_way, running = self._review(app, speeds), forecast.unfinished.get(app, ())
        given = speeds.count + len(running) + len(group.bookings)
        # A job is news twice: when it is placed, and when it ends.
        key, progress = (app, (shape.traits, shape.size)), given + speeds.count
        left = _allowance(shape, speeds, given + group.uncovered) - speeds.explored
        last = self._pointless.get(key, 1)
        if len(under_way) >= AT_ONCE or progress <= 1 or _SETBACK * last < progress <= _NEWS * last:
            return None
        option = _most_hopeful(situation, group, choosing, left, to_be_had) if left > 0 else None
        if not option:
            self._pointless[key] = progress
        return option

    def begin(self, situation: Situation, option: Option, best: Option, room: Room) -> None:
        speeds = situation.forecast.speeds[app := option.shape.app or ""]
        speeds.explored += (charged := _excess(option, best))
        room.trial = option.shape
        trial = _Trial(option, best, room, charged)
        self._under_way.setdefault(app, []).append(trial)

    def awaited(self, group: Group) -> int:
        trials = self._under_way.get(group.shape.app or "", ())
        return sum(any(booked is group for booked, _ in trial.room.bookings) for trial in trials)

    def _review(self, app: str, speeds: Speeds) -> list[_Trial]:
        """One that has ended is charged for what it turned out to cost."""
        going_on = []
        for trial in self._under_way.pop(app, ()):
            option, worker = trial.option, trial.room.worker
            if worker and speeds.has_heard_from(option.shape, worker.host):
                shape, best = option.shape, trial.best
                gap = speeds.estimate(*_where(option)) - speeds.estimate(*_where(best))
                if shape.gpu:  # After few jobs, the estimate still rests on hope.
                    gap += math.sqrt(speeds.doubt(*_where(option), terms_of(*_where(best)))) / 2
                thought = (
                    option.run_time.mu - best.run_time.mu + math.log(shape.speed / best.shape.speed)
                )
                found = option._replace(work=option.work * math.exp(gap - thought))
                speeds.explored += _excess(found, best) - trial.charged
            elif not (worker and worker.state.leaving):
                going_on.append(trial)
            elif not worker.instance:  # The cloud refused it, for nothing.
                speeds.explored -= trial.charged
        if going_on:
            self._under_way[app] = going_on
        return going_on


def _allowance(shape: Shape, speeds: Speeds, jobs: int) -> float:
    """`jobs` includes those that run and wait."""
    if shape.gpu or shape.variants:
        share = 1.0
    elif speeds.count < MEMORY:
        share = 0  # Most apps that have run so few will never run many.
    else:
        share = CPU_SHARES[speeds.sizes]
    first, each = ALLOWANCE
    return min(first + each * speeds.count, share * jobs)


def _most_hopeful(
    situation: Situation, group: Group, choosing: Choosing, left: float, to_be_had: _Test
) -> Option | None:
    """One that costs under a job's worth is saved up for, or cheaper ones would use up all."""
    if not choosing.options:
        return None
    forecast, app, best = situation.forecast, group.shape.app or "", choosing.options[0]
    speeds, candidates = forecast.speeds[app], list(_candidates(situation, group.shape, choosing))
    forecast.weigh_unfinished(app, situation.now)
    for option in candidates:
        speeds.note_price(option.shape, option.choice.host)
    horizon = FUTURE * (speeds.count + MEMORY) + choosing.waiting
    pending = Counter(
        model_term(shape, room.host)
        for room in dict.fromkeys(group.bookings)
        for booked, shape in room.bookings
        if booked is group
    )
    if app in forecast.unfinished:
        pending += forecast.unfinished[app].by_model

    def at_best(option: Option, rival: Option) -> float:
        doubt = speeds.doubt(*_where(option), terms_of(*_where(rival)))
        doubt /= 1 + pending[_arm(option)] * doubt / speeds.feared_noise
        errors = BOLDNESS * math.sqrt(2 * math.log(1 + horizon * doubt / speeds.feared_noise))
        factor = math.exp(_hunch(speeds, option) - errors * math.sqrt(doubt))
        if option.shape.hurried:
            return option.boot + factor * option.run_time.mean
        return option.overhead + factor * option.work

    hopes = {
        option: at_best(option, best) + (0 if option.shape.hurried else _own_worker(option))
        for option in candidates
        if _arm(option) != _arm(best)
        and _excess(option, best) <= max(1, left)
        and choosing.works(*_where(option))
        and not _wastes_a_place(option, best, choosing.waiting)
        and to_be_had(option)
    }
    if not hopes:
        return None
    option = min(hopes, key=hopes.__getitem__)
    worth_it = LEAST_GAIN * hopes[option] < at_best(best, option) and _excess(option, best) <= left
    return option if worth_it else None


def _wastes_a_place(option: Option, best: Option, waiting: int) -> bool:
    return option.copies < best.copies and waiting > option.copies * option.choice.pool.max_workers


def _where(option: Option) -> tuple[Shape, Host]:
    return option.shape, option.choice.host


def _arm(option: Option) -> Term:
    return model_term(*_where(option))


def _own_worker(option: Option) -> float:
    """A trial needs one, where the best choice may well have had one."""
    return option.overhead * option.copies


def _excess(option: Option, best: Option) -> float:
    extra = max(0, option.cost - best.cost) + _own_worker(option)
    return MARGIN * extra / best.cost if best.cost else math.inf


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
    where = _where(option)
    return speeds.estimate(*where) + speeds.hope(*where) - speeds.slowness(*where)
