"""The last pass: removes the workers that have no work, as scale-down and replacement decide."""

from collections.abc import Iterable
from itertools import islice

from dispatcher.planner.cluster.capacity import WorkerCapacity
from dispatcher.planner.policy import precedence, replacement, scale_down
from dispatcher.planner.transaction import Transaction


def review(transaction: Transaction, has_new_blocked: bool) -> None:
    """Look at the workers that have changed. After new blocked groups, offer them all idle ones."""
    view = transaction.view
    capacities = transaction.take_workers_to_review()
    for capacity in capacities:
        _update_idle(transaction, capacity)
    if view.blocked:
        for capacity in _dearest_first(view.idle.types if has_new_blocked else capacities):
            if capacity in view.idle:
                _offer_to_blocked_groups(transaction, capacity)
    for capacity in _dearest_first(capacities):
        _update_idle(transaction, capacity)
        match scale_down.decide(view, capacity):
            case scale_down.Remove(reason):
                transaction.remove(capacity, reason)
                _update_idle(transaction, capacity)
            case scale_down.KeepUntil(time):
                assert capacity.worker
                transaction.wakeups.worker_timers.set(capacity.worker, time)
            case scale_down.KeepForMinimum():
                transaction.keep_for_minimum(capacity)


def _offer_to_blocked_groups(transaction: Transaction, capacity: WorkerCapacity) -> None:
    """Remove an idle worker at once, if that lets any blocked group launch its type."""
    view = transaction.view
    for group in list(islice(precedence.blocked_groups(view), replacement.MOST_RIVALS)):
        decision = replacement.for_blocked_group(view, group, capacity, is_urgent=True)
        if isinstance(decision, replacement.Overtake):
            transaction.reservations.overtake(group)
        elif decision:
            transaction.make_way(capacity, decision)
            break
    if capacity.worker in view.pending.terminations:
        _update_idle(transaction, capacity)


def _update_idle(transaction: Transaction, capacity: WorkerCapacity) -> None:
    transaction.set_idle(capacity, scale_down.is_idle(transaction.view, capacity))


def _dearest_first(capacities: Iterable[WorkerCapacity]) -> list[WorkerCapacity]:
    return sorted(capacities, key=lambda capacity: -capacity.offer.price)
