"""What has been spent up to this moment, with work under way. It agrees with the cost report."""

from collections import defaultdict

from dispatcher.core.state import State
from dispatcher.model.money import day_of
from dispatcher.model.users import Account


def bill_today(state: State, now: float) -> float:
    """Return the dollars that all workers and all traffic have cost since midnight UTC."""
    today = day_of(now)
    charges = (charge for worker in state.workers.values() for charge in worker.charges(now))
    present = sum(charge.dollars for charge in charges if charge.day == today)
    return state.accounting.billed.get(today, 0.0) + present


def accruing(state: State, now: float) -> defaultdict[str | None, Account]:
    """Return, by user, what present workers have cost that has not been charged yet."""
    accounts: defaultdict[str | None, Account] = defaultdict(Account)
    for worker in state.workers.values():
        if not (worker.offer.price or worker.earlier_prices):
            continue
        charges = list(worker.overhead(now))
        for attempt in worker.attempts.values():
            charges += worker.charges_for(attempt, now)
        for charge in charges:
            accounts[charge.user].charge(charge.day, charge.dollars)
    return accounts
