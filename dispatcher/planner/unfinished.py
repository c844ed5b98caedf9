"""What an app's running jobs say of its speeds.

The quick ones finish first, so whatever has just been given many jobs would look fast, and would be
given more. That a job is still running is therefore taken as evidence too, until its time is known.
"""

import math
from collections import Counter, defaultdict
from statistics import NormalDist

from dispatcher.model.hardware import Host
from dispatcher.model.records import Attempt
from dispatcher.planner.belief import Belief, Term
from dispatcher.planner.speeds import (
    MOST_TERMS,
    OUTLIER,
    SPREADS,
    Speeds,
    model_term,
    sizing,
    terms_of,
)

_STALE = 1 / 16
"""It looks again when this share of them has ended, or the oldest has aged by as much."""

_NORMAL = NormalDist()


class Unfinished:
    def __init__(self) -> None:
        self._hosts: dict[Attempt, Host] = {}
        """Oldest first."""
        self.by_model = Counter[Term]()
        self._stale_at, self._learned = 0.0, 0

    def __len__(self) -> int:
        return len(self._hosts)

    def add(self, attempt: Attempt, host: Host) -> None:
        self._hosts[attempt] = host
        self.by_model[model_term(attempt.shape, host)] += 1

    def remove(self, attempt: Attempt) -> None:
        self.by_model[model_term(attempt.shape, self._hosts.pop(attempt))] -= 1

    def inform(self, speeds: Speeds, now: float) -> None:
        if now < self._stale_at and speeds.count - self._learned <= _STALE * len(self):
            return
        self._learned = speeds.count
        self._stale_at = now + _STALE * (now - next(iter(self._hosts)).assigned_at)
        belief = speeds.belief.only(term for term in speeds.belief.terms if term[0] != "type")
        ages = defaultdict[tuple[Term, ...], list[float]](list)
        for attempt, host in self._hosts.items():
            shape = attempt.shape
            terms = *sizing(shape), *terms_of(shape, host)[:-1]
            if len(belief.terms) >= MOST_TERMS and not all(t in belief for t in sizing(shape)):
                continue  # The work grows with the cube of their number.
            if now > attempt.assigned_at and terms[0] in belief:
                ages[terms].append(math.log(now - attempt.assigned_at) - shape.declared_pace)
                for term in (term for term in terms if term not in belief):
                    hope = speeds.hope(shape, host) if term == terms[-1] else 0
                    belief.add(term, hope, SPREADS[term[0]])
        before = belief.means
        for terms, each in ages.items():
            _weigh(belief, terms, each, speeds.feared_noise)
        speeds.shifts = {
            term: new - old
            for term, new, old in zip(belief.terms, belief.means, before, strict=True)
        }


def _weigh(belief: Belief, terms: tuple[Term, ...], ages: list[float], noise: float) -> None:
    """Each age cuts off the lower part of the bell curve, and the rest is fitted with a new one."""
    mean, variance = first_mean, first_variance = belief.mean(terms), belief.variance(terms)
    for age in ages:
        spread = math.sqrt(variance + noise)
        z = min((age - mean) / spread, OUTLIER)
        rise = _NORMAL.pdf(z) / _NORMAL.cdf(-z)
        mean += variance / spread * rise
        variance -= (variance / spread) ** 2 * rise * (rise - z)
    if (settled := first_variance - variance) > 1e-9 * first_variance:
        # The one observation that would have the same effect.
        belief.observe(
            terms, (mean - first_mean) * first_variance / settled, first_variance**2 / settled
        )
