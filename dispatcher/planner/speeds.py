"""How fast one app runs, by variant and hardware, as learned from its finished jobs.

The logarithm of a job's run time is taken to be a sum: the size of the app's jobs of late, a term
for the variant, one for the model of GPU or CPU, one for the instance type, and noise. A Kalman
filter keeps their estimates. So a type that has not been tried starts from its model, and that from
the declared speed; and since size may drift, only jobs that ran near in time are compared.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from dispatcher.model.hardware import Host
from dispatcher.model.shape import DEFAULT_VARIANT, Shape

SPREADS = {"level": 3.0, "size": 1.0, "variant": 1.0, "gpu": 0.7, "cpu": 0.2, "type": 0.05}
"""Before any job has run: the standard deviation of each term."""
WORKER_SPREAD = 0.1

HOPE = 0.75
"""A dearer GPU is usually faster, by about its price to this power. Learning starts there."""

CONVINCING = 2.5
"""CPUs differ little, so what is learned of them is used only once it is this many errors large."""

DRIFT = 0.001
"""From one job to the next the size may wander by at least this share of the noise's variance."""

_CHANCE_ECHO = 0.2
_MOST_TERMS = 48
_MOST_WORKERS = 256
_NOISE_MEMORY = 50
_OUTLIER = 2.5
_JUMP = 4
"""A surprise of so many errors means that the app's inputs have changed, and sizes with them."""
_REFITS = 4, 8, 16, 32, 64

Term = tuple[str, ...]


def terms_of(shape: Shape, host: Host) -> list[Term]:
    variant = shape.variant
    hardware: list[Term] = [
        ("gpu" if shape.gpu else "cpu", variant, host.model(shape)),
        ("type", variant, host.type),
    ]
    return hardware if variant == DEFAULT_VARIANT else [("variant", variant), *hardware]


def _sizing(shape: Shape) -> list[Term]:
    level = "level", "declared" if shape.expected_runtime else ""
    return [level, ("size", str(shape.size))] if shape.variant == DEFAULT_VARIANT else [level]


def _tamed(surprise: float, variance: float) -> float:
    """One job that hangs, or ends at once, must not overturn the rest."""
    bound = _OUTLIER * math.sqrt(variance)
    return max(-bound, min(bound, surprise))


@dataclass(eq=False)
class Speeds:
    terms: list[Term] = field(default_factory=list)
    means: list[float] = field(default_factory=list)
    covariance: list[list[float]] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)
    last_seen: list[int] = field(default_factory=list)
    noise: float = 0.5
    count: int = 0
    last_surprise: float = 0
    echo: float = 0
    """How far each job's surprise repeats the one before: their correlation."""
    explored: float = 0
    """What trials have cost beyond the best choice, in jobs' worth."""
    early: list[tuple[list[Term], float, float]] = field(default_factory=list)
    """The first jobs' terms, hope and time, to be weighed again as the noise gets known."""
    convinced: set[str] = field(default_factory=set)
    """The variants whose CPUs have been seen to differ."""
    first_prices: dict[str, float] = field(default_factory=dict)
    """By variant, of the first GPU that it ran on."""
    workers: dict[str, tuple[float, int]] = field(default_factory=dict)
    """By worker and variant: by how much its jobs took longer than projected, and how many ran."""

    def __post_init__(self) -> None:
        self._reindex()

    def _reindex(self) -> None:
        self._index = {term: index for index, term in enumerate(self.terms)}

    def slowness(self, shape: Shape, host: Host) -> float:
        """The logarithm of the factor by which it takes longer there than was declared."""
        if shape.gpu or shape.variant in self.convinced:
            excess, count = self.workers.get(f"{host.worker} {shape.variant}", (0, 0))
            return self.estimate(shape, host) + excess / (count + self.noise / WORKER_SPREAD**2)
        if shape.variant == DEFAULT_VARIANT:
            return 0
        return self._sum(terms_of(shape, host)[:-2]) + self._sum(self._commonest(shape.variant))

    def bears_on(self, shape: Shape) -> bool:
        return bool(shape.gpu or self.convinced or shape.variant != DEFAULT_VARIANT)

    def estimate(self, shape: Shape, host: Host) -> float:
        """The same for its type, however weak the evidence."""
        return self._sum(terms_of(shape, host))

    def _sum(self, terms: Iterable[Term]) -> float:
        return sum(self.means[self._index[term]] for term in terms if term in self._index)

    def _commonest(self, variant: str) -> list[Term]:
        own = [term for term in self.terms if term[:2] == ("cpu", variant)]
        return [max(own, key=lambda term: self.samples[self._index[term]])] if own else []

    def _weigh_evidence(self, variant: str) -> None:
        self.convinced.discard(variant)
        for usual in self._commonest(variant):
            for other in (term for term in self.terms if term[:2] == usual[:2] and term != usual):
                pair = (usual, usual, 1), (other, other, 1), (usual, other, -2)
                variance = sum(times * self._between(a, b) for a, b, times in pair)
                if (self._sum([other]) - self._sum([usual])) ** 2 > CONVINCING**2 * variance:
                    self.convinced.add(variant)

    def hope(self, shape: Shape, host: Host) -> float:
        """For a model that it has not run on, the slowness that its price suggests."""
        first, price = self.first_prices.get(shape.variant), host.gpu_price
        tried = terms_of(shape, host)[-2] in self._index
        return -HOPE * math.log(price / first) if shape.gpu and first and price and not tried else 0

    def usual(self, shape: Shape) -> tuple[float, float] | None:
        """The mean and the spread of the logarithm for such a job, with its pace taken out."""
        if not self._index.keys() >= set(terms := _sizing(shape)):
            return None
        folded = shape.variant == DEFAULT_VARIANT and not (shape.gpu or self.convinced)
        return self._sum(terms + self._commonest(shape.variant) * folded), math.sqrt(self.noise)

    def basis(self, shape: Shape, host: Host) -> tuple[str, int] | None:
        """The most particular thing that it has run on, and how often."""
        if own := self.workers.get(f"{host.worker} {shape.variant}"):
            return "worker", own[1]
        index = self._index
        known = [term for term in terms_of(shape, host) if term in index]
        return (known[-1][0], self.samples[index[known[-1]]]) if known else None

    def worked_on(self, variant: str) -> list[str]:
        return [term[2] for term in self.terms if term[0] in ("gpu", "cpu") and term[1] == variant]

    def models(self, variant: str) -> list[str]:
        """Those whose speeds count."""
        kinds = ("gpu", "cpu") if variant in self.convinced else ("gpu",)
        return [term[2] for term in self.terms if term[0] in kinds and term[1] == variant]

    def _between(self, one: Term, other: Term) -> float:
        if one in self._index and other in self._index:
            return self.covariance[self._index[one]][self._index[other]]
        return SPREADS[one[0]] ** 2 if one == other else 0

    def lesson(self, shape: Shape, host: Host, rival: list[Term]) -> tuple[float, float]:
        """For a job there: how its time varies with its lead over the rival, and by itself."""
        own = terms_of(shape, host)
        seen = [*_sizing(shape), *own]
        ours, theirs = (
            sum(self._between(a, b) for a in each for b in seen) for each in (own, rival)
        )
        return max(0, ours - theirs), sum(self._between(a, b) for a in seen for b in seen)

    def learn(self, shape: Shape, host: Host, log_seconds: float) -> None:
        """`log_seconds` has had all that the job declared taken out."""
        terms = [*_sizing(shape), *terms_of(shape, host)]
        if shape.gpu and host.gpu_price:
            self.first_prices.setdefault(shape.variant, host.gpu_price)
        sample = terms, self.hope(shape, host), log_seconds
        surprise, variance = self._update(*sample)
        # A job on something new says little about the noise, since it was a surprise in any case.
        share = self.noise / variance
        weight = share / min(_NOISE_MEMORY, self.count + 1)
        self.noise = max(0.05**2, self.noise * (1 + weight * (min(surprise**2 / variance, 25) - 1)))
        self._note_surprise(_tamed(surprise, variance) / math.sqrt(variance))
        self._note_worker(f"{host.worker} {shape.variant}", _tamed(surprise, variance) * share)
        self.early = [*self.early, sample] if self.count <= _REFITS[-1] else []
        if self.count in _REFITS:
            for column in (self.terms, self.means, self.covariance, self.samples, self.last_seen):
                column.clear()
            self.count = 0
            for sample in self.early:
                self._update(*sample)
        if not shape.gpu:
            self._weigh_evidence(shape.variant)

    @property
    def is_steady(self) -> bool:
        return self.echo < _CHANCE_ECHO

    @property
    def _drift(self) -> float:
        """More for an app whose jobs come in runs of like size."""
        return DRIFT + 3 * max(0, self.echo - _CHANCE_ECHO) ** 2

    def _update(self, terms: list[Term], hope: float, log_seconds: float) -> tuple[float, float]:
        """Returns by how much it differs from what was expected, and the variance of that."""
        self.count += 1
        used = self._places(terms, {"level": log_seconds, "gpu": hope})
        level = used[0]
        self.covariance[level][level] += self._drift * self.noise
        links = [sum(row[index] for index in used) for row in self.covariance]
        variance = expected = sum(links[index] for index in used) + self.noise
        surprise = log_seconds - sum(self.means[index] for index in used)
        if surprise**2 > _JUMP**2 * variance:  # The hardware must not get the blame.
            self.covariance[level][level] += surprise**2
            links[level] += surprise**2
            variance += surprise**2
        gains, step = [link / variance for link in links], _tamed(surprise, variance)
        self.means = [mean + gain * step for mean, gain in zip(self.means, gains, strict=True)]
        self.covariance = [
            [cell - gain * link for cell, link in zip(row, links, strict=True)]
            for row, gain in zip(self.covariance, gains, strict=True)
        ]
        return surprise, expected

    def _note_surprise(self, z: float) -> None:
        self.echo += (z * self.last_surprise - self.echo) / min(_NOISE_MEMORY, self.count + 10)
        self.last_surprise = z

    def _note_worker(self, key: str, excess: float) -> None:
        total, count = self.workers.pop(key, (0, 0))
        self.workers[key] = total + excess, count + 1
        if len(self.workers) > _MOST_WORKERS:
            del self.workers[next(iter(self.workers))]

    def _places(self, terms: list[Term], starts: dict[str, float]) -> list[int]:
        for term in terms:
            if term not in self.terms:
                self._add(term, starts.get(term[0], 0))
            index = self.terms.index(term)
            self.samples[index] += 1
            self.last_seen[index] = self.count
        while len(self.terms) > _MOST_TERMS:
            # Types go before models, which keep most of what those have taught.
            ages = [
                (t[0] != "type" or at == self.count, at)
                for t, at in zip(self.terms, self.last_seen, strict=True)
            ]
            oldest = ages.index(min(ages))
            del (
                self.terms[oldest],
                self.samples[oldest],
                self.last_seen[oldest],
                self.covariance[oldest],
            )
            for row in (self.means, *self.covariance):
                del row[oldest]
        self._reindex()
        return [self._index[term] for term in terms]

    def _add(self, term: Term, mean: float) -> None:
        for row in self.covariance:
            row.append(0)
        self.covariance.append([0.0] * len(self.terms) + [SPREADS[term[0]] ** 2])
        self.terms.append(term)
        self.means.append(mean)
        self.samples.append(0)
        self.last_seen.append(0)
