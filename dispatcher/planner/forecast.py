"""What the planner expects: how long jobs run, how soon more come, and how long a boot takes.

All of it is learned as the daemon runs. Run times are taken to be log-normal, which needs only two
numbers for each kind of job and has the long tail that real ones have. They are kept with the
job's *pace* taken out: what it declared, and how fast its variant is on its hardware.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import NormalDist

from dispatcher.model.hardware import Host
from dispatcher.model.records import Attempt
from dispatcher.model.shape import DEFAULT_VARIANT, Shape, Size
from dispatcher.model.states import Outcome
from dispatcher.planner.duds import Duds
from dispatcher.planner.speeds import Speeds
from dispatcher.planner.unfinished import Unfinished

FIRST_BOOT = 60.0
"""Until a pool has booted a worker. It is about what clouds take."""

MEMORY = 8
"""How many of the latest jobs, arrivals or boots an estimate rests on. Inputs change by the run."""

_SHORTEST = 0.001
_KINDS_KEPT = 20_000
_NORMAL = NormalDist()


def _above(z: float) -> float:
    """The chance that a standard normal value is above z."""
    return max(1e-12, 0.5 * math.erfc(z / math.sqrt(2)))


@dataclass(frozen=True, slots=True)
class RunTime:
    """The mean and the standard deviation of the logarithm of the seconds."""

    mu: float
    sigma: float
    known: bool = False
    """Jobs of this very kind have finished."""

    @property
    def median(self) -> float:
        return math.exp(self.mu)

    @property
    def mean(self) -> float:
        return math.exp(self.mu + self.sigma**2 / 2)

    def paced(self, pace: float) -> RunTime:
        return RunTime(self.mu + pace, self.sigma, self.known) if pace else self

    def _z(self, seconds: float) -> float:
        return (math.log(max(seconds, _SHORTEST)) - self.mu) / self.sigma

    def left(self, age: float, chance: float) -> float:
        """The time within which one that has run for `age` ends, with this chance."""
        z = -_NORMAL.inv_cdf(_above(self._z(age)) * (1 - chance))
        # One that is far overdue is not about to end: as likely as not, it is only halfway there.
        overdue = (age - self.median) * chance / (1 - chance)
        return max(math.exp(self.mu + self.sigma * z) - age, overdue, _SHORTEST)

    def beyond(self, seconds: float) -> float:
        """For how long it runs past that time, on average."""
        if seconds <= 0:
            return self.mean
        z = self._z(seconds)
        return max(0, self.mean * _above(z - self.sigma) - seconds * _above(z))

    @property
    def straggle(self) -> float:
        """How much longer than one the slower of two takes. Each doubling is taken to add that."""
        return 2 * _above(-self.sigma / math.sqrt(2))

    def log_given(self, age: float) -> float:
        """The expected logarithm for one that is still running."""
        z = min(self._z(age), 6)
        ratio = math.exp(-z * z / 2) / math.sqrt(2 * math.pi) / _above(z)
        return max(math.log(max(age, _SHORTEST)), self.mu + self.sigma * ratio)


UNKNOWN = RunTime(math.log(300), 2)
"""With no history: minutes, but anything from seconds to hours, so that packing looks risky."""

DECLARED = RunTime(-(0.5**2) / 2, 0.5)
"""As a multiple of `expected_runtime`: right on average, give or take a factor of 1.6."""


@dataclass(slots=True)
class _Moments:
    count: float = 0
    mean: float = 0
    squares: float = 0

    def add(self, value: float, weight: float = 1, spread: float = 0) -> None:
        self.count += weight
        step = value - self.mean
        self.mean += step * weight / self.count
        self.squares += weight * (step * (value - self.mean) + spread**2)

    def learn(self, value: float) -> None:
        self.add(value)
        if self.count > MEMORY:
            self.squares *= MEMORY / self.count
            self.count = MEMORY

    def after(self, prior: RunTime) -> _Moments:
        """The prior counts as one job, whose weight fades as real ones come."""
        blend = _Moments(self.count, self.mean, self.squares)
        blend.add(prior.mu, 1 / (1 + self.count), prior.sigma)
        return blend

    def run_time(self, known: bool) -> RunTime:
        return RunTime(self.mean, max(0.05, math.sqrt(self.squares / self.count)), known)


@dataclass(slots=True, eq=False)
class Kind:
    """Jobs of one app and about one size."""

    app: _Moments
    """Of all sizes."""
    declared: bool
    finished: _Moments = field(default_factory=_Moments)
    running: dict[Attempt, None] = field(default_factory=dict)
    """Oldest first."""
    remembered: RunTime | None = None
    """From before a restart."""
    estimate: RunTime = UNKNOWN
    stale_at: float = 0


class Stream:
    """Moments at which work has come. A burst is one moment, since it promises no second one."""

    __slots__ = ("_latest", "since")

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=MEMORY)
        self.since = 0.0
        """It has not paused since then."""

    def add(self, now: float, pause: float) -> None:
        if not self._latest or now > self._latest[-1] + pause:
            self.since = now
        if not self.has(now):
            self._latest.append(now)

    def has(self, now: float) -> bool:
        return bool(self._latest) and now <= self._latest[-1] + 1

    def rate(self, now: float) -> float:
        latest = self._latest
        return (len(latest) - 1) / (now - latest[0]) if latest and now > latest[0] else 0


class Forecast:
    def __init__(self, speeds: Mapping[str, Speeds] | None = None) -> None:
        self.busy: dict[Kind, None] = {}
        """The kinds that have attempts running."""
        self.speeds = dict(speeds or {})
        """By app. Of all that is learned, these alone are stored."""
        self.unfinished: dict[str, Unfinished] = {}
        self.duds = Duds()
        self._stored = set(self.speeds)
        self._kinds: dict[tuple[str | None, bool, Size | None], Kind] = {}
        self._apps: dict[tuple[str | None, bool], _Moments] = {}
        self._all = _Moments()
        self._streams: dict[object, Stream] = {}
        self._boots: dict[str, _Moments] = {}

    def kind(self, shape: Shape) -> Kind:
        """A job's variants are of one kind, so that they differ only by their pace."""
        app = shape.app, shape.expected_runtime is not None
        key = *app, shape.size if shape.variant == DEFAULT_VARIANT else None
        if (kind := self._kinds.get(key)) is None:
            if len(self._kinds) > _KINDS_KEPT + len(self.busy):
                self._kinds = {key: each for key, each in self._kinds.items() if each.running}
                self._streams, self._apps = {}, {}
            kind = self._kinds[key] = Kind(self._apps.setdefault(app, _Moments()), app[1])
            if usual := shape.app in self._stored and self.speeds[shape.app or ""].usual(shape):
                kind.remembered = RunTime(*usual, known=True)
        return kind

    def pace(self, shape: Shape, host: Host | None) -> float:
        """The logarithm of the factor by which it takes longer than its kind."""
        speeds = self.speeds.get(shape.app or "")
        learned = speeds.slowness(shape, host) if speeds and host else 0
        return shape.declared_pace + learned

    def weigh_unfinished(self, app: str, now: float) -> None:
        if app in self.unfinished:
            self.unfinished[app].inform(self.speeds[app], now)

    def run_time(self, shape: Shape, now: float, host: Host | None = None) -> RunTime:
        return self.estimate(self.kind(shape), now).paced(self.pace(shape, host))

    def of_attempt(self, attempt: Attempt, now: float) -> RunTime:
        return self.estimate(self.kind(attempt.shape), now).paced(attempt.pace)

    def projection(self, shape: Shape, now: float, host: Host) -> float | None:
        """The mean seconds, unless that would be a mere guess."""
        run_time = self.run_time(shape, now, host)
        return run_time.mean if run_time.known or shape.expected_runtime else None

    def estimate(self, kind: Kind, now: float) -> RunTime:
        """Finished jobs alone would be too hopeful, since the quick ones finish first."""
        if now >= kind.stale_at:
            known = kind.finished.count > 0 or kind.remembered is not None
            prior = DECLARED if kind.declared else self._all.after(UNKNOWN).run_time(False)
            moments = kind.finished.after(kind.remembered or kind.app.after(prior).run_time(False))
            first = moments.run_time(known)
            running = list(kind.running)
            sample = running[:: 1 + len(running) // MEMORY]
            weight = min(len(running), MEMORY) / max(1, len(sample))
            for attempt in sample:
                if (age := (now - attempt.assigned_at) / math.exp(attempt.pace)) > first.median:
                    moments.add(first.log_given(age), weight)
            kind.estimate = moments.run_time(known)
            kind.stale_at = now + kind.estimate.paced(running[0].pace if running else 0).median / 8
        return kind.estimate

    def stream(self, key: object) -> Stream:
        """Of a size of container, or of the need for an empty worker of some type."""
        if (stream := self._streams.get(key)) is None:
            stream = self._streams[key] = Stream()
        return stream

    def boot(self, pool: str) -> float:
        return max(0.1, self._boots[pool].mean) if pool in self._boots else FIRST_BOOT

    def arrived(self, shape: Shape, now: float) -> None:
        has_choice = shape.gpu or shape.variant != DEFAULT_VARIANT
        if shape.app and shape.app not in self.speeds and has_choice:
            self.speeds[shape.app] = Speeds()  # Trials need not wait for a first result.
        if not (stream := self.stream(shape.size)).has(now):
            stream.add(now, pause=self.run_time(shape, now).mean)

    def began(self, attempt: Attempt, host: Host) -> None:
        kind = self.kind(attempt.shape)
        attempt.pace = self.pace(attempt.shape, host)
        kind.running[attempt] = self.busy[kind] = None
        if app := attempt.shape.app:
            self.unfinished.setdefault(app, Unfinished()).add(attempt, host)

    def ended(self, attempt: Attempt, host: Host, seconds: float | None) -> None:
        """`seconds` is None if it was cut short, which says nothing of its kind."""
        shape, kind = attempt.shape, self.kind(attempt.shape)
        del kind.running[attempt]
        if not kind.running:
            del self.busy[kind]
        if shape.app:
            self._forget(shape.app, attempt)
        if seconds is None:
            return
        taken = math.log(max(seconds, _SHORTEST))
        # A job that fails may do so at any point, which says nothing of the hardware.
        if shape.app and attempt.outcome is Outcome.SUCCEEDED:
            if shape.app not in self.speeds:
                self.speeds[shape.app] = Speeds()
            self.speeds[shape.app].learn(shape, host, taken - shape.declared_pace)
        for moments in (kind.finished, kind.app, *([] if kind.declared else [self._all])):
            moments.learn(taken - self.pace(shape, host))
        kind.stale_at = 0

    def _forget(self, app: str, attempt: Attempt) -> None:
        self.unfinished[app].remove(attempt)
        if not self.unfinished[app]:
            del self.unfinished[app]
            if app in self.speeds:
                self.speeds[app].shifts = {}

    def booted(self, pool: str, seconds: float) -> None:
        self._boots.setdefault(pool, _Moments()).learn(seconds)
