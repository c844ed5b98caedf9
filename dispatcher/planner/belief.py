"""A normal distribution over named terms, of which only sums are ever seen: a Kalman filter."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

Term = tuple[str, ...]


@dataclass(eq=False)
class Belief:
    terms: list[Term] = field(default_factory=list)
    means: list[float] = field(default_factory=list)
    covariance: list[list[float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.places = {term: place for place, term in enumerate(self.terms)}

    def __contains__(self, term: Term) -> bool:
        return term in self.places

    def mean(self, terms: Iterable[Term]) -> float:
        """Of their sum. One that it does not have counts as zero."""
        return sum(self.means[self.places[term]] for term in terms if term in self.places)

    def between(self, one: Term, other: Term) -> float:
        return self.covariance[self.places[one]][self.places[other]]

    def variance(self, terms: Sequence[Term]) -> float:
        return sum(self.between(one, other) for one in terms for other in terms)

    def add(self, term: Term, mean: float, spread: float) -> None:
        for row in self.covariance:
            row.append(0)
        self.covariance.append([0.0] * len(self.terms) + [spread**2])
        self.places[term] = len(self.terms)
        self.terms.append(term)
        self.means.append(mean)

    def only(self, terms: Iterable[Term]) -> Belief:
        """A copy that has no others."""
        kept = [self.places[term] for term in terms]
        return Belief(
            [self.terms[place] for place in kept],
            [self.means[place] for place in kept],
            [[self.covariance[row][column] for column in kept] for row in kept],
        )

    def widen(self, term: Term, variance: float) -> None:
        place = self.places[term]
        self.covariance[place][place] += variance

    def observe(self, terms: Sequence[Term], surprise: float, variance: float) -> None:
        """Their sum was that far from its mean, and `variance` is that of such surprises."""
        used = [self.places[term] for term in terms]
        links = [sum(row[place] for place in used) for row in self.covariance]
        gains = [link / variance for link in links]
        self.means = [mean + gain * surprise for mean, gain in zip(self.means, gains, strict=True)]
        self.covariance = [
            [cell - gain * link for cell, link in zip(row, links, strict=True)]
            for row, gain in zip(self.covariance, gains, strict=True)
        ]
