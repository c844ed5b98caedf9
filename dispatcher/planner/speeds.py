"""How fast one app runs, by variant and hardware, as learned from its finished jobs.

The logarithm of a job's run time is taken to be a sum: the size of the app's jobs of late, a term
for the variant, one for the model of GPU or CPU, one for the instance type, and noise. A Kalman
filter keeps their estimates. So a type that has not been tried starts from its model, and that from
the declared speed; and since size may drift, only jobs that ran near in time are compared.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from dispatcher.model.hardware import Host
from dispatcher.model.shape import DEFAULT_VARIANT, Shape
from dispatcher.planner.belief import Belief, Term

SPREADS = {"level": 3.0, "size": 1.0, "variant": 1.0, "gpu": 0.55, "cpu": 0.3, "type": 0.05}
"""Before any job has run: the standard deviation of each term."""
WORKER_SPREAD = 0.1

HOPE = 0.9
"""A dearer GPU is usually faster, by about its price to this power. Learning starts there."""

CONVINCING = 2.5
"""CPUs differ little, so what is learned of them is used only once it is this many errors large."""
CONVINCING_IF_SCATTERED = 1.5
"""There a surprise is plain chance, not a change of inputs, and to be surer would take too long."""

DRIFT = 0.0002
"""From one job to the next the size may wander by at least this share of the noise's variance."""

_NO_ECHO = 0.1
_CHANCE_ECHO = 0.2
_SURE_ECHO = 0.4
_SCATTERED_NOISE = 0.4
MOST_TERMS = 48
_MOST_WORKERS = 256
_FEARED = 0.8, 5
"""A noise, and as how many jobs it counts."""
_NOISE_MEMORY = 50
_ECHO_MEMORY = 200
OUTLIER = 2.5
_JUMP = 4
"""A surprise of so many errors means that the app's inputs have changed, and sizes with them."""
_REFITS = 4, 8, 16, 32, 64


def model_term(shape: Shape, host: Host) -> Term:
    return "gpu" if shape.gpu else "cpu", shape.variant, host.model(shape)


def terms_of(shape: Shape, host: Host) -> list[Term]:
    variant = shape.variant
    hardware: list[Term] = [model_term(shape, host), ("type", variant, host.type)]
    return hardware if variant == DEFAULT_VARIANT else [("variant", variant), *hardware]


def sizing(shape: Shape) -> list[Term]:
    level = "level", "declared" if shape.expected_runtime else ""
    return [level, ("size", str(shape.size))] if shape.variant == DEFAULT_VARIANT else [level]


def _worker_key(shape: Shape, host: Host) -> str:
    return f"{host.worker} {shape.variant}"


def _tamed(surprise: float, variance: float) -> float:
    """One job that hangs, or ends at once, must not overturn the rest."""
    bound = OUTLIER * math.sqrt(variance)
    return max(-bound, min(bound, surprise))


@dataclass(eq=False)
class Speeds:
    belief: Belief = field(default_factory=Belief)
    seen: list[tuple[int, int]] = field(default_factory=list)
    """For each of its terms: how many jobs have had it, and the number of the last."""
    noise: float = 0.3
    count: int = 0
    last_surprise: float = 0
    echo: float = 0
    """How far each job's surprise repeats the one before: their correlation."""
    in_runs: bool = False
    """Its jobs come in runs of like size. Slow to be undone, since drift damps the echo."""
    explored: float = 0
    """What trials have cost beyond the best choice, in jobs' worth."""
    early: list[tuple[list[Term], float, float]] = field(default_factory=list)
    """The first jobs' terms, hope and time, to be weighed again as the noise gets known."""
    convinced: set[str] = field(default_factory=set)
    """The variants whose CPUs have been seen to differ."""
    first_prices: dict[str, float] = field(default_factory=dict)
    """By variant, of the first GPU that it was thought of for."""
    workers: dict[str, tuple[float, int]] = field(default_factory=dict)
    """By worker and variant: by how much its jobs took longer than projected, and how many ran."""

    def __post_init__(self) -> None:
        self.shifts: dict[Term, float] = {}
        """Not stored: what the jobs that are still running add to the means."""

    def slowness(self, shape: Shape, host: Host) -> float:
        """The logarithm of the factor by which it takes longer there than was declared."""
        if shape.gpu or shape.variant in self.convinced:
            excess, count = self.workers.get(_worker_key(shape, host), (0, 0))
            return self.estimate(shape, host) + excess / (count + self.noise / WORKER_SPREAD**2)
        if shape.variant == DEFAULT_VARIANT:
            return 0
        return self._sum(terms_of(shape, host)[:-2]) + self._sum(self._commonest(shape.variant))

    def bears_on(self, shape: Shape) -> bool:
        return bool(shape.gpu or self.convinced or shape.variant != DEFAULT_VARIANT)

    def estimate(self, shape: Shape, host: Host) -> float:
        """The same for its type, however weak the evidence."""
        return self._sum(terms_of(shape, host))

    def _sum(self, terms: list[Term]) -> float:
        return self.belief.mean(terms) + sum(self.shifts.get(term, 0) for term in terms)

    def _samples(self, term: Term) -> int:
        return self.seen[self.belief.places[term]][0]

    def _model_terms(self, variant: str, *kinds: str) -> list[Term]:
        return [term for term in self.belief.terms if term[0] in kinds and term[1] == variant]

    def _commonest(self, variant: str) -> list[Term]:
        own = self._model_terms(variant, "cpu")
        return [max(own, key=self._samples)] if own else []

    def _weigh_evidence(self, variant: str) -> None:
        self.convinced.discard(variant)
        errors = CONVINCING_IF_SCATTERED if self.sizes == "scattered" else CONVINCING
        for usual in self._commonest(variant):
            for other in self._model_terms(variant, "cpu"):
                pair = (usual, usual, 1), (other, other, 1), (usual, other, -2)
                variance = sum(times * self._between(a, b) for a, b, times in pair)
                gap = self.belief.mean([other]) - self.belief.mean([usual])
                if other != usual and gap**2 > errors**2 * variance:
                    self.convinced.add(variant)

    def hope(self, shape: Shape, host: Host) -> float:
        """For a model that it has not run on, the slowness that its price suggests."""
        first, price = self.first_prices.get(shape.variant), host.gpu_price
        tried = model_term(shape, host) in self.belief
        return -HOPE * math.log(price / first) if shape.gpu and first and price and not tried else 0

    def note_price(self, shape: Shape, host: Host) -> None:
        if shape.gpu and (price := host.gpu_price):
            self.first_prices.setdefault(shape.variant, price)

    def usual(self, shape: Shape) -> tuple[float, float] | None:
        """The mean and the spread of the logarithm for such a job, with its pace taken out."""
        if not self.belief.places.keys() >= set(terms := sizing(shape)):
            return None
        folded = shape.variant == DEFAULT_VARIANT and not (shape.gpu or self.convinced)
        return self._sum(terms + self._commonest(shape.variant) * folded), math.sqrt(self.noise)

    def basis(self, shape: Shape, host: Host) -> tuple[str, int] | None:
        """The most particular thing that it has run on, and how often."""
        if own := self.workers.get(_worker_key(shape, host)):
            return "worker", own[1]
        known = [term for term in terms_of(shape, host) if term in self.belief]
        return (known[-1][0], self._samples(known[-1])) if known else None

    def has_heard_from(self, shape: Shape, host: Host) -> bool:
        return _worker_key(shape, host) in self.workers

    def worked_on(self, variant: str) -> list[str]:
        return [
            term[2]
            for term in self.belief.terms
            if term[0] in ("gpu", "cpu") and term[1] == variant
        ]

    def models(self, variant: str) -> list[str]:
        """Those whose speeds count."""
        kinds = ("gpu", "cpu") if variant in self.convinced else ("gpu",)
        return [term[2] for term in self._model_terms(variant, *kinds)]

    def _between(self, one: Term, other: Term) -> float:
        if one in self.belief and other in self.belief:
            return self.belief.between(one, other)
        return SPREADS[one[0]] ** 2 if one == other else 0

    def doubt(self, shape: Shape, host: Host, rival: list[Term]) -> float:
        """The variance of its lead over the rival, as far as jobs run there could remove it."""
        own = terms_of(shape, host)
        seen = [*sizing(shape), *own]
        ours, theirs = (
            sum(self._between(a, b) for a in each for b in seen) for each in (own, rival)
        )
        return max(0, ours - theirs)

    def learn(self, shape: Shape, host: Host, log_seconds: float) -> None:
        """`log_seconds` has had all that the job declared taken out."""
        terms = [*sizing(shape), *terms_of(shape, host)]
        self.note_price(shape, host)
        sample = terms, self.hope(shape, host), log_seconds
        surprise, doubt = self._update(*sample, self.feared_noise)
        variance = doubt + self.noise
        # A job on something new says little about the noise, since it was a surprise in any case.
        share = self.noise / variance
        weight = share / min(_NOISE_MEMORY, self.count + 1)
        self.noise = max(0.05**2, self.noise * (1 + weight * (min(surprise**2 / variance, 25) - 1)))
        feared = doubt + self.feared_noise  # Or chance would pass for an echo.
        self._note_surprise(_tamed(surprise, feared) / math.sqrt(feared))
        self._note_worker(_worker_key(shape, host), _tamed(surprise, variance) * share)
        self.early = [*self.early, sample] if self.count <= _REFITS[-1] else []
        if self.count in _REFITS:
            noise = self.feared_noise
            self.belief, self.seen, self.count = Belief(), [], 0
            for sample in self.early:
                self._update(*sample, noise)
        if not shape.gpu:
            self._weigh_evidence(shape.variant)

    @property
    def feared_noise(self) -> float:
        """The first to finish are the quick ones, and alike. Trusting that buries good hardware."""
        noise, weight = _FEARED
        return max(self.noise, (self.count * self.noise + weight * noise) / (self.count + weight))

    @property
    def sizes(self) -> str:
        if self.in_runs:
            return "in runs"
        return "scattered" if self.noise > _SCATTERED_NOISE else "alike"

    @property
    def _drift(self) -> float:
        """More for an app whose jobs come in runs of like size."""
        return DRIFT + 3 * max(0, self.echo - _CHANCE_ECHO) ** 2

    def _update(
        self, terms: list[Term], hope: float, log_seconds: float, noise: float
    ) -> tuple[float, float]:
        """Returns by how much it differs from what was expected, and the variance of what was."""
        self.count += 1
        self._admit(terms, {"level": log_seconds, "gpu": hope})
        belief, level = self.belief, terms[0]
        belief.widen(level, self._drift * noise)
        variance = (doubt := belief.variance(terms)) + noise
        surprise = log_seconds - belief.mean(terms)
        if surprise**2 > _JUMP**2 * variance:  # The hardware must not get the blame.
            belief.widen(level, surprise**2)
            variance += surprise**2
        belief.observe(terms, _tamed(surprise, variance), variance)
        return surprise, doubt

    def _note_surprise(self, z: float) -> None:
        self.echo += (z * self.last_surprise - self.echo) / min(_ECHO_MEMORY, self.count + 10)
        self.in_runs = self.echo > (_NO_ECHO if self.in_runs else _SURE_ECHO)
        self.last_surprise = z

    def _note_worker(self, key: str, excess: float) -> None:
        total, count = self.workers.pop(key, (0, 0))
        self.workers[key] = total + excess, count + 1
        if len(self.workers) > _MOST_WORKERS:
            del self.workers[next(iter(self.workers))]

    def _admit(self, terms: list[Term], starts: dict[str, float]) -> None:
        for term in terms:
            if term not in self.belief:
                self.belief.add(term, starts.get(term[0], 0), SPREADS[term[0]])
                self.seen.append((0, 0))
            place = self.belief.places[term]
            self.seen[place] = self.seen[place][0] + 1, self.count
        while len(known := self.belief.terms) > MOST_TERMS:
            # Types go before models, which keep most of what those have taught.
            ages = [
                (term[0] != "type" or last == self.count, last)
                for term, (_, last) in zip(known, self.seen, strict=True)
            ]
            del self.seen[oldest := ages.index(min(ages))]
            self.belief = self.belief.only(known[:oldest] + known[oldest + 1 :])
