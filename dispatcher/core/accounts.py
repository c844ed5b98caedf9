"""Cost accounting: what attempts and workers cost each user, price changes, and budget holds."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from dispatcher.core import stopping
from dispatcher.core.state import State
from dispatcher.model.money import SECONDS_PER_DAY, Charge, by_day, cost_of, day_of
from dispatcher.model.records import Attempt, Delivery
from dispatcher.model.states import StopReason, WorkerMode, WorkerState
from dispatcher.model.users import Account
from dispatcher.model.worker import Worker
from dispatcher.planner import cost_still_to_come, counts_for_minimum
from drivers.contract import Offer

REVIEW_INTERVAL = 5.0
"""The seconds between two reviews of the budgets."""


def attempt_began(state: State, attempt: Attempt, worker: Worker) -> None:
    """Add the attempt to its worker and to its user's usage, and update the budget hold."""
    charge_overhead(state, worker)
    worker.attempts[attempt.id] = attempt
    _updated_account(state, attempt.shape.user)
    state.accounting.usage.add(attempt.shape)
    update_budget_holds(state, worker, [attempt.shape.user])


def attempt_ended(state: State, attempt: Attempt, worker: Worker) -> None:
    """Remove an ended attempt from its worker and its user's usage, and charge for it."""
    charge_overhead(state, worker)
    del worker.attempts[attempt.id]
    user = attempt.shape.user
    _updated_account(state, user)
    state.accounting.usage.add(attempt.shape, -1)
    attempt.cost += _charge(state, worker.charges_for(attempt, state.now))
    _charge(state, worker.overhead_after(attempt, state.now))
    worker.work_cost += attempt.cost
    worker.idle_since = state.now
    if not worker.kept:
        worker.sponsor = user
    update_budget_holds(state, worker, [user])


def record_spot_saving(state: State, attempt: Attempt, worker: Worker, is_lost: bool) -> None:
    """Record what an ended attempt has saved by running on spot. Work that `is_lost` is a loss."""
    if not worker.offer.spot:
        return
    entries = state.catalog.named(worker.pool, worker.type_name)
    if (on_demand := next((each for each in entries if not each.spot), None)) is None:
        return
    price = 0 if is_lost else attempt.share * (on_demand.price + worker.offer.disk_cost)
    user, app = attempt.shape.user, attempt.shape.app
    for day, start, end in by_day(attempt.assigned_at, attempt.ended_at or state.now):
        if saving := cost_of(price, start, end) - attempt.share * worker.bill(start, end):
            charge = Charge(attempt.job, day, worker.pool, "spot_saving", user, app, saving)
            state.changes.charges.append(charge)


def record_reuse_saving(state: State, job: str, delivery: Delivery) -> None:
    """Record what a job has saved by taking another job's result."""
    if delivery.saved:
        shape, day = delivery.need.shape, day_of(state.now)
        charge = Charge(job, day, "", "reuse_saving", shape.user, shape.app, delivery.saved)
        state.changes.charges.append(charge)


def charge_traffic(state: State, attempt: Attempt, worker: Worker, dollars: float) -> None:
    """Charge the attempt's job for data that it has moved."""
    user, app = attempt.shape.user, attempt.shape.app
    day = day_of(state.now)
    _charge(state, [Charge(attempt.job, day, worker.pool, "traffic", user, app, dollars)])
    state.accounting.billed[day] += dollars


def worker_gone(state: State, worker: Worker) -> None:
    """Record the final bill of a worker that is gone, and release its budget holds."""
    charge_overhead(state, worker)
    update_budget_holds(state, worker)
    for charge in worker.charges(state.now):
        state.changes.charges.append(charge)
        state.accounting.billed[charge.day] += charge.dollars
    for use, cost in worker.costs(state.now).items():
        state.accounting.spent[worker.pool, use] += cost


def charge_overhead(state: State, worker: Worker) -> None:
    """Charge users for the worker's boot, unused capacity and idle time up to now.

    Call this before any change in who pays for those.
    """
    if worker.offer.price and not worker.owned:
        _charge(state, worker.overhead(state.now))
        worker.charged_until = state.now
        state.changes.workers[worker.id] = worker


def _charge(state: State, charges: Iterable[Charge]) -> float:
    total = 0.0
    for charge in charges:
        assert charge.user
        state.changes.charges.append(charge)
        _updated_account(state, charge.user).charge(charge.day, charge.dollars)
        total += charge.dollars
    return total


def _updated_account(state: State, user: str) -> Account:
    """Return the user's account, with its fair-share average advanced to now."""
    accounts = state.accounting.accounts
    if user not in accounts:
        accounts[user] = Account()
    account = accounts[user]
    weight = state.accounting.usage.of(("users", user)).weight
    account.average = account.recent_use(state.now, weight, state.rules.fair_share_half_life)
    account.at = state.now
    state.changes.accounts[user] = account
    return account


def update_prices(state: State, pool: str) -> None:
    """Give the pool's workers the prices of its latest offers.

    A cloud bills a running instance at the current price, not at that of its launch.
    """

    def market(offer: Offer) -> tuple[object, ...]:
        return offer.instance_type.name, offer.spot, offer.zone, offer.prepaid_id

    prices = {market(offer): offer.price for offer in state.pools[pool].offers or ()}
    for worker in (worker for worker in state.workers.values() if worker.pool == pool):
        listed = prices.get(market(worker.offer))
        if listed is None:
            continue
        price = listed + worker.offer.disk_cost
        if price != worker.offer.price:
            worker.earlier_prices += ((worker.offer.price, state.now),)
            worker.offer = replace(worker.offer, price=price)
            state.changes.workers[worker.id] = worker
    review_budgets(state)


def review_if_new_day(state: State) -> None:
    """Review the budgets if midnight has passed, so that no plan overlooks a new period."""
    reviewed_at = state.accounting.review_at - REVIEW_INTERVAL
    if state.accounting.budget_periods and (
        state.now // SECONDS_PER_DAY > reviewed_at // SECONDS_PER_DAY
    ):
        review_budgets(state)


def review_budgets(state: State) -> None:
    """Recompute all budget holds, and stop the work of users whose `stop_running` budget is spent.

    Holds drift, since attempts take time to prepare, prices move, and budget periods end.
    """
    state.accounting.review_at = state.now + REVIEW_INTERVAL
    _update_kept_workers(state)
    budgets = {name: user.budget for name, user in state.rules.users.items() if user.budget}
    uncharged = Counter[str]()
    if budgets or state.accounting.usage.budget_holds:
        for worker in state.workers.values():
            users = {attempt.shape.user for attempt in worker.attempts.values()}
            uncharged.update(update_budget_holds(state, worker, users))
    for name, budget in budgets.items():
        days = budget.days(state.now)
        if days != state.accounting.budget_periods.get(name):
            state.accounting.usage.released.add(("users", name))
        state.accounting.budget_periods[name] = days
        spent = state.accounting.accounts.get(name, Account()).spent_in(days)
        if budget.stop_running and spent + uncharged[name] >= budget.amount:
            _stop(state, [each for each in state.attempts.values() if each.shape.user == name])


def _update_kept_workers(state: State) -> None:
    """Work out which rented workers an admin keeps, by a hold or by `min_workers`."""
    vacancies = {name: pool.min_workers for name, pool in state.rules.pools.items()}
    rented = (worker for worker in state.workers.values() if not worker.owned)
    for worker in sorted(rented, key=lambda worker: not worker.kept):
        kept = worker.mode is WorkerMode.HOLD or (worker.kept and worker.state.leaving)
        stays = worker.mode is WorkerMode.RUN and not worker.state.leaving
        if (
            stays
            and vacancies.get(worker.pool)
            and counts_for_minimum(state.catalog, state.rules, worker)
        ):
            vacancies[worker.pool] -= 1
            kept = True
        if kept != worker.kept:
            charge_overhead(state, worker)
            worker.kept = kept
            state.changes.workers[worker.id] = worker


def update_budget_holds(
    state: State, worker: Worker, new_users: Iterable[str] = ()
) -> dict[str, float]:
    """Recompute how much of each user's budget is held for the worker.

    `new_users` are users who may have no hold on it yet. Return, by user, the part of the hold that
    the worker has already cost in this budget period.
    """
    rules, now = state.rules, state.now
    uncharged: dict[str, float] = {}
    users = {*worker.budget_holds, *new_users}
    if worker.sponsor:
        users.add(worker.sponsor)
    for user in users:
        hold = 0.0
        budget = rules.user(user).budget
        if budget and worker.offer.price and worker.state is not WorkerState.GONE:
            uncharged[user] = _uncharged(worker, user, budget.days(now), now)
            hold = uncharged[user] + cost_still_to_come(rules, state.estimates, worker, user, now)
        if hold or user in worker.budget_holds:
            state.accounting.usage.add_budget_hold(user, hold - worker.budget_holds.pop(user, 0))
        if hold:
            worker.budget_holds[user] = hold
    return uncharged


def uncharged_by_user(state: State, now: float) -> dict[str, float]:
    """Return what workers have cost users with budgets that is not yet in the ledger."""
    totals: dict[str, float] = {}
    for worker in state.workers.values():
        for user in worker.budget_holds:
            if budget := state.rules.user(user).budget:
                totals[user] = totals.get(user, 0) + _uncharged(worker, user, budget.days(now), now)
    return totals


def _uncharged(worker: Worker, user: str, days: range, now: float) -> float:
    """Return what the worker has cost the user in those days that is not yet in the ledger."""
    own = (attempt for attempt in worker.attempts.values() if attempt.shape.user == user)
    first = days.start * SECONDS_PER_DAY
    work = sum(each.share * worker.bill(max(each.assigned_at, first), now) for each in own)
    return work + sum(c.dollars for c in worker.overhead(now) if c.user == user and c.day in days)


def _stop(state: State, attempts: list[Attempt]) -> None:
    """Stop those of the attempts that cost money and are not stopping already."""
    for attempt in attempts:
        if state.workers[attempt.worker].offer.price and not attempt.stop_reason:
            stopping.stop(state, attempt, StopReason.BUDGET)
