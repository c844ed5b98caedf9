"""The turn of a group of gangs: each starts whole, or has all its workers booked, or has none."""

from collections.abc import Iterator

from dispatcher.model.records import Rank
from dispatcher.planner.cluster.capacity import Group, WorkerCapacity
from dispatcher.planner.policy import gangs
from dispatcher.planner.transaction import Transaction


def steps(transaction: Transaction, group: Group) -> Iterator[Rank]:
    """Yield the rank of the container that the next step is for, and then take that step.

    A gang that has lost a worker is completed if it can be, and otherwise gives back the rest.
    """
    transaction.begin_turn(group)
    yield group[0].rank()
    ready, partial = gangs.review_bookings(group)
    transaction.release_bookings(group, ready)
    for surplus in partial[1:]:
        transaction.release_bookings(group, surplus)
    begun = partial[0] if partial else []
    # Those that had workers get them back before any other group has a step.
    without_pause = len(ready) // group.shape.nodes + len(partial)
    while group.uncovered > 0:
        if without_pause <= 0:
            yield group.first_uncovered.rank()
        without_pause -= 1
        if not _place_next(transaction, group, begun):
            review_at = transaction.view.now + gangs.GANG_REVIEW_INTERVAL
            transaction.wakeups.group_timers.set(group, review_at)
            return
        begun = []
    transaction.release_bookings(group, begun)
    transaction.set_limited(group, limited=False, parked=False)


def _place_next(transaction: Transaction, group: Group, begun: list[WorkerCapacity]) -> bool:
    """Start or book the first gang that lacks workers, and return whether it now has them all.

    `begun` are the workers that it has booked already.
    """
    placer = gangs.GangPlacer(transaction.view, group, group.first_uncovered.rank(), begun)
    arrangement = placer.arrangement()
    transaction.set_limited(group, placer.is_limited, parked=False)
    if arrangement is None:
        transaction.release_bookings(group, begun)
        may_claim = not placer.is_limited
        transaction.reservations.reserve_for_gang(group, placer.reservations() if may_claim else {})
        transaction.reservations.claim_launches(group, placer.launch_claim() if may_claim else None)
        return False
    variant, workers, launches = arrangement
    if arrangement.can_start:
        transaction.release_bookings(group, begun)
        transaction.start_gang(group, workers, variant)
        return True
    kept = [each for each in begun if each in workers and each.bookings[0].variant == variant]
    transaction.release_bookings(group, [each for each in begun if each not in kept])
    launched = [transaction.launch(entry, offer, variant) for entry, offer in launches]
    for capacity in (*workers, *launched):
        if capacity not in kept:
            transaction.book(group, capacity, variant)
    return arrangement.is_whole
