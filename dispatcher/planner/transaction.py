"""The transaction: the one writer of the planner's state during a plan.

Policies decide, and the passes hand each decision to the transaction, which keeps the capacities,
the groups, the indexes and the plan consistent. Anything that it does can be tried and taken back:

    with transaction.savepoint() as savepoint:
        ...  # Start, book, launch or remove.
        if not worked_out:
            savepoint.rollback()

Outside a savepoint no undo log is kept.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence

from dispatcher.estimate.arrivals import NO_ARRIVALS
from dispatcher.model.records import Container, Rank
from dispatcher.model.shape import Shape
from dispatcher.model.states import Reason, WorkerState
from dispatcher.model.worker import Trial, Worker
from dispatcher.model.worker_health import PROVEN_AFTER
from dispatcher.planner.bookings import Bookings
from dispatcher.planner.cluster.capacity import (
    Booking,
    Group,
    Nomination,
    WorkerCapacity,
)
from dispatcher.planner.cluster.pending import Pending, Slot
from dispatcher.planner.inputs import Inputs
from dispatcher.planner.nominations import Nominations
from dispatcher.planner.offers.catalog import CatalogEntry
from dispatcher.planner.offers.disks import hardware_at_launch
from dispatcher.planner.plan import Drain, Launch, Plan, Start, Stop, Terminate
from dispatcher.planner.policy import budget_holds
from dispatcher.planner.policy.availability import availability_of
from dispatcher.planner.policy.cost import LaunchOption
from dispatcher.planner.policy.lookahead import SlotUse
from dispatcher.planner.policy.replacement import MakeWay
from dispatcher.planner.policy.view import View
from dispatcher.planner.reservations import Reservations
from dispatcher.planner.state import PlannerState
from dispatcher.planner.usage import Owner, limited_owners
from drivers.contract import Offer


class Savepoint:
    """A point to which a transaction can return."""

    is_rolled_back = False

    def rollback(self) -> None:
        """Have every change since the savepoint undone when its `with` block ends."""
        self.is_rolled_back = True


class Transaction:
    """Applies decisions to the planner's state, and collects them into a plan."""

    def __init__(self, state: PlannerState, inputs: Inputs) -> None:
        self._state, self._inputs = state, inputs
        self._cluster = state.cluster
        self._pending = Pending()
        self._nominations = Nominations(state)
        self._save = state.undo.save
        self.wakeups = state.wakeups
        """What to look at again. Savepoints cover it like the rest."""
        self.view = View(inputs, state, self._pending)
        self._bookings = Bookings(state, self.view)
        self.reservations = Reservations(state, self.view)

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[Savepoint]:
        """Keep the changes in the block, unless it raises or asks for a rollback. Blocks nest."""
        undo, savepoint = self._state.undo, Savepoint()
        undo.begin()
        for part in (*self._state.parts(), self._pending, self._pending.usage):
            undo.save(part)
        try:
            yield savepoint
        except BaseException:
            undo.roll_back()
            raise
        if savepoint.is_rolled_back:
            undo.roll_back()
        else:
            undo.keep()

    def plan(self) -> Plan:
        """Return the decisions so far, for the core to carry out."""
        pending = self._pending
        launches = [
            Launch(capacity.pool, capacity.offer, capacity.hardware, shape, capacity.trial)
            for capacity, shape in pending.launches
        ]
        drains = [Drain(*each) for each in pending.drains.items()]
        terminations = [Terminate(*each) for each in pending.terminations.items()]
        return Plan(
            pending.starts.copy(), launches, drains, terminations, [*pending.stops.values()]
        )

    # What the core has changed

    def sync_worker(self, worker: Worker) -> None:
        """Bring the worker's capacity, and all that is counted of it, up to date."""
        cluster = self._cluster
        cluster.uncount(worker)
        if worker.state is WorkerState.GONE:
            self._forget(worker)
            return
        pool = self._inputs.rules.pools[worker.pool]
        if (capacity := cluster.capacities.get(worker)) is None:
            capacity = WorkerCapacity(pool, worker.offer, worker.hardware, worker)
            cluster.capacities[worker] = capacity
        self._save(capacity)
        if capacity.hardware is not worker.hardware or capacity.pool is not pool:
            capacity.describe(pool, worker.hardware)
        capacity.bit = self._inputs.catalog.bit_of(worker)
        capacity.offer = worker.offer
        self._index_cache(capacity, worker)
        cluster.set_trial(capacity, worker.trial)
        if any(attempt.shape.interruptible for attempt in worker.attempts.values()):
            cluster.stoppable[capacity] = None
        else:
            cluster.stoppable.pop(capacity, None)
        availability = availability_of(self._inputs, worker)
        capacity.ready = availability.can_start
        capacity.probation_quota = availability.probation_quota
        self.wakeups.worker_timers.set(worker, availability.review_at)
        if availability.can_book:
            (cluster.coming if capacity.ready else cluster.ready).remove(capacity)
            self._recompute(capacity)
        else:
            self._close(capacity)
        cluster.count(worker, capacity.bit)

    def take_changed_groups(self, everything: bool) -> Iterable[Group]:
        """Return the groups that the core has changed, or all groups, and forget the changes."""
        queue = self._state.queue
        changed, queue.changed = queue.changed, {}
        if everything:
            changed.update(dict.fromkeys(queue.groups.values()))
        return changed

    def sync_group(self, group: Group) -> None:
        """Bring a changed group's feasible types and bookings up to date."""
        self._save(group)
        group.types = self._inputs.catalog.types_for(group.shape)
        self._drop_surplus_bookings(group, has_started=False)

    def take_released_bookings(self) -> set[Owner]:
        """Return the owners that have given up bookings since this was last called."""
        return self._cluster.booked.take_released()

    def attach_workers(self, launched: Iterable[WorkerCapacity], workers: Iterable[Worker]) -> None:
        """Give the capacities of the last plan's launches the workers that the core has made."""
        for capacity, worker in zip(launched, workers, strict=True):
            self._save(capacity)
            capacity.worker = worker
            self._cluster.capacities[worker] = capacity
            self._cluster.count_launch(capacity, -1)
            self._cluster.count(worker, capacity.bit)

    # Containers

    def start(
        self,
        group: Group,
        capacity: WorkerCapacity,
        variant: Shape,
        container: Container | None = None,
    ) -> None:
        """Start that container, or else the group's first, on a ready worker."""
        container = container or group[0]
        self._add_start(group, capacity, variant, container)
        self._leave_queue(group, container)

    def start_gang(self, group: Group, capacities: list[WorkerCapacity], variant: Shape) -> None:
        """Start the group's first container, with one rank on each of these ready workers."""
        container = group[0]
        for capacity in capacities:
            self._add_start(group, capacity, variant, container)
        self._leave_queue(group, container)

    def _add_start(
        self, group: Group, capacity: WorkerCapacity, variant: Shape, container: Container
    ) -> None:
        view, pending, worker = self.view, self._pending, capacity.worker
        assert worker
        self._save(capacity)
        if view.is_empty(capacity) and worker.idle_since < view.now:
            self._record_demand(capacity)
        gpus = capacity.take(variant)
        assert gpus is not None
        beside = (each.shape for each in view.starts_on(capacity))
        if hold := budget_holds.for_one_more(self._inputs, capacity, variant, beside):
            pending.usage.add_budget_hold(variant.user, hold)
        pending.usage.add(variant)
        start = Start(container, worker, variant, gpus)
        pending.starts.append(start)
        pending.starts_on.setdefault(capacity, []).append(start)
        self._use_probation_quota(capacity, worker)
        self._note_taken(group, capacity, variant)
        if variant.interruptible:
            self._cluster.stoppable[capacity] = None

    def _leave_queue(self, group: Group, container: Container) -> None:
        self._state.queue.take(group, container)
        self.withdraw_nomination(container)
        self._drop_surplus_bookings(group, has_started=True)
        if group.blocked_rank:
            self._set_blocked(group, group.first_uncovered.rank() if group.uncovered > 0 else None)

    def book(self, group: Group, capacity: WorkerCapacity, variant: Shape) -> None:
        """Set capacity aside for one of the group's containers, which cannot start there yet."""
        self._bookings.add(group, capacity, variant)
        self._note_taken(group, capacity, variant)

    def release_bookings(self, group: Group, capacities: Iterable[WorkerCapacity]) -> None:
        """Free the group's bookings on these workers, during its own turn."""
        for capacity in capacities:
            self._bookings.remove(
                capacity, next(each for each in capacity.bookings if each.group is group)
            )
            self._recompute(capacity)

    def cancel_bookings(self, capacity: WorkerCapacity, bookings: Iterable[Booking]) -> None:
        """Free these bookings on the worker, and wake their groups."""
        for booking in bookings:
            self._bookings.remove(capacity, booking)
            self.wakeups.woken[booking.group] = None
        self._recompute(capacity)

    def nominate(self, capacity: WorkerCapacity, nomination: Nomination) -> None:
        """Keep capacity for a container until the attempts that it awaits have ended."""
        self._nominations.add(capacity, nomination)
        self._recompute(capacity)

    def withdraw_nomination(self, container: Container) -> None:
        """Free the capacity that is kept for the container, if any is."""
        if capacity := self._nominations.withdraw(container):
            self._recompute(capacity)
            self.review_later([capacity])

    def stop(self, stop: Stop) -> None:
        """Stop an attempt. It holds its capacity until its worker has reported its end."""
        self._pending.stops[stop.attempt] = stop

    def add_slots(self, slots: Sequence[Slot]) -> None:
        """Add the slots that lookahead has newly found to the plan's."""
        pending = self._pending
        pending.slots = [] if pending.slots is None else pending.slots
        pending.slots += slots
        pending.taken = []

    def await_slots(self, group: Group, uses: Iterable[SlotUse]) -> None:
        """Let containers of the group wait for these slots. It has now seen all the plan's."""
        slots = self._pending.slots or []
        self._save(group)
        self._pending.slots_seen[group] = len(slots)
        for use in uses:
            slot = slots[use.slot]
            slots[use.slot] = slot._replace(free_in=slot.free_in + use.seconds)
            group.awaiting_slots += use.containers

    # Groups

    def begin_turn(self, group: Group) -> None:
        """Drop what an earlier plan concluded about the group, since it is looked at anew."""
        self._save(group)
        group.parked = False
        group.waits_until = None
        if group not in self._pending.slots_seen:
            group.awaiting_slots = 0

    def set_limited(self, group: Group, limited: bool, parked: bool) -> None:
        """Record whether the group's uncovered containers, or all, wait for a limit or a budget."""
        self._save(group)
        group.limited, group.parked = limited, parked

    def set_waiting(self, group: Group, until: float, fallback: LaunchOption) -> None:
        """Record until when the group waits for capacity that is cheaper than its fallback."""
        self._save(group)
        group.waits_until, group.has_waited = until, True
        self.wakeups.with_slack[group] = fallback.entry.pool.name, fallback.price

    def end_turn(self, group: Group) -> None:
        """Put the group into the blocked queue or take it out, and record what it waits for."""
        inputs, waits = self._inputs, group.uncovered > 0
        is_blocked = waits and not (group.limited and group.types)
        self._set_blocked(group, group.first_uncovered.rank() if is_blocked else None)
        if not is_blocked:
            self.reservations.note_served(group)
        owners = limited_owners(group.shape, inputs.rules) if waits else ()
        is_unplaceable = is_blocked and not group.types and not inputs.unknown_offers
        self.wakeups.put_to_sleep(group, owners, inputs.now if is_unplaceable else None)

    # Workers

    def launch(
        self, entry: CatalogEntry, offer: Offer, variant: Shape | None, trial: Trial | None = None
    ) -> WorkerCapacity:
        """Launch a worker for that variant, and return its capacity, which can be booked."""
        capacity = WorkerCapacity(entry.pool, offer, hardware_at_launch(entry, offer, variant))
        capacity.bit = entry.bit
        self._pending.launches.append((capacity, variant))
        self._record_demand(capacity)
        self._cluster.count_launch(capacity, 1)
        self._cluster.set_trial(capacity, trial)
        if entry.pool.name not in self._inputs.launch_limits.paused:  # A lab machine may be.
            self._cluster.coming.put(capacity)
            self.wakeups.grown[capacity] = None
        return capacity

    def remove(self, capacity: WorkerCapacity, reason: Reason) -> None:
        """Terminate the worker if it is empty, or else drain it."""
        assert capacity.worker
        pending = self._pending
        decisions = pending.terminations if self.view.is_empty(capacity) else pending.drains
        decisions[capacity.worker] = reason
        pending.removed.append(capacity)
        self._cluster.count_as_going(capacity.worker)
        self._close(capacity)

    def make_way(self, capacity: WorkerCapacity, decision: MakeWay) -> None:
        """Remove the worker, and keep its place under the limit for a blocked group's launch."""
        self._state.blocked.launch_claims[decision.group] = decision.pool, decision.offer
        self.remove(capacity, decision.reason)

    def review_later(self, capacities: Iterable[WorkerCapacity]) -> None:
        """Have scale-down look at these workers when it next runs."""
        self._state.idle.to_review.update(dict.fromkeys(capacities))

    def take_workers_to_review(self) -> list[WorkerCapacity]:
        """Return the workers that have changed, and those that `min_workers` no longer needs."""
        idle = self._state.idle
        for name, pool in self._inputs.rules.pools.items():
            if self._cluster.staying[name] > pool.min_workers:
                idle.to_review.update(idle.kept_for_minimum.pop(name, {}))
        capacities, idle.to_review = list(idle.to_review), {}
        return capacities

    def set_idle(self, capacity: WorkerCapacity, is_idle: bool) -> None:
        """Record whether the worker is one that scale-down may terminate."""
        self._state.idle.put(capacity, is_idle)

    def keep_for_minimum(self, capacity: WorkerCapacity) -> None:
        """Record that an idle worker stays until its pool has more than `min_workers`."""
        self._state.idle.kept_for_minimum.setdefault(capacity.pool.name, {})[capacity] = None

    # The steps that those have in common

    def _forget(self, worker: Worker) -> None:
        self.wakeups.worker_timers.clear(worker)
        if capacity := self._cluster.capacities.pop(worker, None):
            self._close(capacity)
            self._cluster.set_trial(capacity, None)
            self._cluster.stoppable.pop(capacity, None)
            self._index_cache(capacity, worker)

    def _index_cache(self, capacity: WorkerCapacity, worker: Worker) -> None:
        cached = {} if worker.state is WorkerState.GONE else worker.cached
        if not self._cluster.cache.is_current(capacity, cached):
            self._save(self._cluster.cache)
            self._cluster.cache.put(capacity, cached)

    def _close(self, capacity: WorkerCapacity) -> None:
        """Take the worker out of the indexes, and drop its bookings and nominations."""
        self._save(capacity)
        self._cluster.ready.remove(capacity)
        self._cluster.coming.remove(capacity)
        self.wakeups.grown.pop(capacity, None)
        for booking in capacity.bookings.copy():
            self._bookings.lose(capacity, booking)
        self._nominations.lose_all(capacity)
        self.reservations.lose(capacity)
        capacity.ready = False
        capacity.reset(capacity.worker.attempts.values() if capacity.worker else ())

    def _recompute(self, capacity: WorkerCapacity) -> None:
        """Work out the free capacity anew, and drop the bookings that no longer fit."""
        self._save(capacity)
        capacity.reset(capacity.worker.attempts.values() if capacity.worker else ())
        for start in self.view.starts_on(capacity):
            capacity.deduct(start.shape, start.gpus)
        if capacity.nominations:
            self._nominations.deduct(capacity, self.view.starts_on(capacity))
        for booking in capacity.bookings.copy():
            if capacity.take(booking.variant) is None:
                self._bookings.lose(capacity, booking)
        for user in list(capacity.budget_holds):
            self._bookings.update_budget_hold(capacity, user)
        self._cluster.index_of(capacity).put(capacity)
        self.wakeups.grown[capacity] = None

    def _use_probation_quota(self, capacity: WorkerCapacity, worker: Worker) -> None:
        """Once the quota is used up, work waits for the worker as it would for a boot."""
        capacity.probation_quota -= 1
        if capacity.probation_quota < math.inf:
            self.wakeups.worker_timers.set(worker, self.view.now + PROVEN_AFTER)
        if capacity.probation_quota <= 0:
            self._cluster.ready.remove(capacity)
            capacity.ready = False
            self.wakeups.grown[capacity] = None

    def _record_demand(self, capacity: WorkerCapacity) -> None:
        """Record that work has come which no busy worker could take."""
        demand, key = self._cluster.demand, (capacity.pool.name, capacity.offer.instance_type.name)
        demand[key] = demand.get(key, NO_ARRIVALS).plus(self.view.now)

    def _note_taken(self, group: Group, capacity: WorkerCapacity, variant: Shape) -> None:
        self._cluster.index_of(capacity).put(capacity)
        self.reservations.note_served(group)
        self._pending.taken.append((capacity, variant))

    def _set_blocked(self, group: Group, rank: Rank | None) -> None:
        if rank != group.blocked_rank:
            self._save(group)
            self._state.blocked.move(group, rank)

    def _drop_surplus_bookings(self, group: Group, has_started: bool) -> None:
        """Free the bookings that the group no longer needs, the latest first."""
        while self._bookings.has_surplus(group):
            capacity = group.bookings[-1]
            self._bookings.remove(
                capacity, next(each for each in capacity.bookings if each.group is group)
            )
            capacity.lost_booking_to_start = has_started
            self._recompute(capacity)
