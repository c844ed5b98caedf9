"""An independent ledger, kept from the committed prices and charges alone."""

import math

import pytest

DAY = 86400


class Ledger:
    """The charges and prices so far.

    Values are replaced and never changed, so a shallow copy is a backup.
    """

    def __init__(self):
        self._charges = ()
        self._prices = {}
        """Each worker's prices, each with the time from which it held."""

    def record(self, changes, now):
        """Take in the charges and the price changes of one commit."""
        self._charges += tuple(each for each in changes.charges if "saving" not in each.use)
        for id, worker in changes.workers.items():
            known = self._prices.get(id, ())
            if not known or known[-1][1] != worker.offer.price:
                since = now if known else worker.launched_at
                self._prices = {**self._prices, id: (*known, (since, worker.offer.price))}

    def bill(self, worker, start, end):
        """Return the worker's cost from `start` to `end`."""
        prices = self._prices[worker]
        ends = [*(since for since, _ in prices[1:]), math.inf]
        return sum(
            price * max(0, min(end, until) - max(start, since)) / 3600
            for (since, price), until in zip(prices, ends, strict=True)
        )

    def check_start(self, attempt, state):
        """Assert that the user's budget covers all their running attempts to their time limits."""
        user = attempt.shape.user
        if not (budget := state.rules.user(user).budget) or not self._prices[attempt.worker][-1][1]:
            return
        days, longest = budget.days(state.now), state.rules.default_max_runtime
        spent = sum(
            each.dollars for each in self._charges if each.user == user and each.day in days
        )
        on_hold = sum(
            a.share
            * self.bill(a.worker, max(a.assigned_at, days[0] * DAY), a.assigned_at + longest)
            for a in state.attempts.values()
            if a.shape.user == user
        )
        assert spent + on_hold <= budget.amount + 1e-6, "a start passes the budget"

    def check_charges(self, worker, attempts):
        """Assert that the charges for a worker that is gone add up to its bill."""
        own = sum(each.dollars for each in self._charges if each.subject == worker.id)
        bill = self.bill(worker.id, worker.launched_at, worker.since)
        assert own == pytest.approx(bill, abs=1e-9), "8: the charges are not the bill"
        used = [
            a.share * self.bill(a.worker, a.assigned_at, a.ended_at) for a in attempts if a.ended_at
        ]
        work = sum(each.dollars for each in self._charges if each.use == "work")
        caused = sum(e.dollars for e in self._charges if e.subject.startswith(f"{worker.id} "))
        assert caused <= bill - worker.work_cost + 1e-9, "8: users are charged more than the bill"
        assert work == pytest.approx(sum(used), abs=1e-9), (
            "8: jobs are not charged for their shares"
        )
