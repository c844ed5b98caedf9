"""One group's turn: finds capacity for its containers, or launches workers for them."""

import math
from collections.abc import Iterator

from dispatcher.model.records import Container, Rank
from dispatcher.planner.cluster.capacity import Group, WorkerCapacity
from dispatcher.planner.cluster.capacity_index import CapacityIndex
from dispatcher.planner.policy import backfill, exploration, limits, lookahead
from dispatcher.planner.policy.cost import LaunchOption
from dispatcher.planner.policy.placement import Placement, Placer
from dispatcher.planner.policy.provisioning import Provisioner
from dispatcher.planner.policy.replacement import HardwareUpgrade
from dispatcher.planner.transaction import Transaction


class GroupTurn:
    """Places one group's containers a step at a time, so that groups can take turns by rank."""

    def __init__(self, transaction: Transaction, group: Group) -> None:
        self._transaction, self._group = transaction, group
        self._view = view = transaction.view
        self._provisioner = Provisioner(view, group)
        self._placer = Placer(view, group, self._provisioner)
        self._upgrade = HardwareUpgrade(view, group, self._provisioner, self._placer)
        self._may_explore = view.estimates.apps.of(group.shape) is not None
        self._has_passed_up_capacity = False

    def steps(self) -> Iterator[Rank]:
        """Yield the rank of the container that the next step is for, and then take that step.

        A container takes ready capacity, else capacity that is on its way, else a slot that is
        about to be free, else a new worker. Capacity that would cost more than a new worker is used
        only if no worker can be launched.
        """
        group = self._group
        self._transaction.begin_turn(group)
        if self._may_explore and group.uncovered > 0:
            yield group.first_uncovered.rank()
            if self._view.can_launch_anything() and not self._placer.has_free_lab_machine():
                self._launch_trial()
        yield from self._use_existing_capacity()
        while group.uncovered > 0:
            yield group.first_uncovered.rank()
            if not self._wait_or_launch():
                break
        if group.uncovered > 0 and self._has_passed_up_capacity:
            self._provisioner.give_up()
            yield from self._use_existing_capacity()
        if group.uncovered > 0 and group.shape.avoid:
            self._use_last_resort()
        self._record_what_it_waits_for()

    def _use_existing_capacity(self) -> Iterator[Rank]:
        cluster = self._view.cluster
        if self._group.displaced:
            yield from self._book_in(cluster.ready)
        else:
            yield from self._start_in(cluster.ready)
        yield from self._book_in(cluster.coming)

    def _start_in(self, index: CapacityIndex) -> Iterator[Rank]:
        group = self._group
        while len(group) > exploration.awaiting_trials(self._view, group):
            container = group[0]
            yield container.rank()
            if (placement := self._choose(index, container, bool(group.bookings))) is None:
                return
            self._transaction.start(group, placement.capacity, placement.variant)

    def _book_in(self, index: CapacityIndex) -> Iterator[Rank]:
        group = self._group
        while group.uncovered > 0:
            container = group.first_uncovered
            yield container.rank()
            if (placement := self._choose(index, container, has_booking=False)) is None:
                return
            self._transaction.book(group, placement.capacity, placement.variant)

    def _choose(
        self, index: CapacityIndex, container: Container, has_booking: bool
    ) -> Placement | None:
        """Return the best placement that the container may have.

        On the way, blocked groups ahead of it may get reservations, and workers may be replaced.
        """
        placer = self._placer
        refused: set[Placement] = set()
        self._provisioner.consider(container)
        while candidates := placer.candidates(index, container.cache_keys, refused, has_booking):
            for placement in candidates:
                capacity, variant = placement
                if capacity not in index:
                    continue
                if not placer.beats_new_worker(variant, capacity):
                    self._has_passed_up_capacity = True
                    return None
                if not capacity.ready and self._is_kept_for_a_gang(capacity, container.rank()):
                    refused.add(placement)
                    continue
                if not capacity.ready:
                    # A worker that other hardware would beat is replaced once it is ready.
                    return None if self._upgrade.better_option(variant, capacity) else placement
                if reason := self._upgrade.reason_to_replace(variant, capacity):
                    self._transaction.remove(capacity, reason)
                    break
                if self._wins_contest(placement, container.rank()):
                    return placement
                refused.add(placement)
        return None

    def _is_kept_for_a_gang(self, capacity: WorkerCapacity, rank: Rank) -> bool:
        held = backfill.binding_reservation(self._view, self._group, rank, capacity)
        return held is not None and held.variant.nodes > 1

    def _wins_contest(self, placement: Placement, rank: Rank) -> bool:
        """Give the blocked groups ahead their due, and return whether the container may go."""
        view, (capacity, variant) = self._view, placement
        if not view.blocked:
            return True
        reservation = backfill.binding_reservation(view, self._group, rank, capacity)
        if reservation is None:
            contest = backfill.contest(view, self._group, rank, capacity)
            self._apply(contest, capacity)
            if contest.make_way:
                return False
            reservation = contest.reservation
        return reservation is None or backfill.may_backfill(view, variant, capacity, reservation)

    def _apply(self, contest: backfill.Contest, capacity: WorkerCapacity) -> None:
        transaction = self._transaction
        for rival in contest.overtaken:
            transaction.reservations.overtake(rival)
        if contest.make_way:
            transaction.make_way(capacity, contest.make_way)
        if reservation := contest.reservation:
            transaction.reservations.reserve(capacity, reservation)
            is_other_users = reservation.group.shape.lane != self._group.shape.lane
            if is_other_users and not reservation.blockers:
                # That group fits now, but its user's turn came only after it last looked.
                transaction.wakeups.woken_next[reservation.group] = None

    def _wait_or_launch(self) -> bool:
        """Cover more containers by slots or by a new worker. Return False if neither can be had."""
        view, group, provisioner = self._view, self._group, self._provisioner
        provisioner.reconsider()  # Each launch may bring a limit nearer.
        if not view.can_launch_anything():
            return False
        if 2 * provisioner.demand <= provisioner.ranking.waiting:
            provisioner.reconsider(rerank=True)  # The rest may call for a smaller type.
        if (best := provisioner.best) is None:
            return False
        option = best.option
        if provisioner.demand < min(option.copies, provisioner.ranking.waiting):
            provisioner.reconsider(rerank=True)  # The rest would not fill this type.
            return True
        if self._await_slots(option) or self._launch_trial():
            return True
        capacity = self._transaction.launch(option.entry, best.offer, option.shape)
        while group.uncovered > 0 and limits.admits(view, option.shape, capacity):
            self._transaction.book(group, capacity, option.shape)
        return True

    def _await_slots(self, option: LaunchOption) -> bool:
        """Let containers wait for slots that beat that launch, and return whether any do."""
        view, group, placer, variant = self._view, self._group, self._placer, option.shape
        if (within := lookahead.longest_wait(view, group, option)) is None:
            return False

        def is_acceptable(capacity: WorkerCapacity) -> bool:
            is_cheap = placer.beats_new_worker(variant, capacity, busy_for=0)
            return is_cheap and placer.accepts(variant, capacity, within)

        policy = lookahead.Lookahead(view)
        self._transaction.add_slots(policy.new_slots())
        uses = policy.use_slots(group, variant, within, is_acceptable)
        self._transaction.await_slots(group, uses)
        return bool(uses)

    def _launch_trial(self) -> bool:
        """Launch a trial for one container if exploration wants one, and return whether it did."""
        if not self._may_explore:
            return False
        provisioner, group = self._provisioner, self._group
        choice = exploration.choose_trial(
            self._view, group, provisioner.ranking, lambda each: bool(provisioner.offer_for(each))
        )
        if choice is None:
            return False
        option, offer = choice.option, provisioner.offer_for(choice.option)
        assert offer
        capacity = self._transaction.launch(option.entry, offer, option.shape, choice.trial)
        self._transaction.book(group, capacity, option.shape)
        return True

    def _use_last_resort(self) -> None:
        view, group = self._view, self._group
        for capacity, variant in self._placer.last_resort():
            while (
                len(group)
                and capacity in view.cluster.ready
                and limits.admits(view, variant, capacity)
            ):
                self._transaction.start(group, capacity, variant)

    def _record_what_it_waits_for(self) -> None:
        group, provisioner = self._group, self._provisioner
        is_at_limit = provisioner.is_limited and not self._placer.variants_within_limits()
        limited = is_at_limit or (provisioner.is_limited and not provisioner.can_pay())
        parked = is_at_limit and not (group.covered or group.shape.avoid)
        self._transaction.set_limited(group, limited, parked)
        if self._placer.has_constraints and group.uncovered > 0:
            until, slack = provisioner.waits_until, provisioner.ranking.slack
            if until and slack:
                self._transaction.set_waiting(group, until, slack.fallback)
            changes_at = min(provisioner.ranking.changes_at, until or math.inf)
            self._transaction.wakeups.group_timers.set(group, changes_at)
