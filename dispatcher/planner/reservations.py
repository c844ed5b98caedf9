"""The part of the transaction that records what is set aside for blocked groups."""

from collections.abc import Mapping

from dispatcher.planner.cluster.capacity import Group, Reservation, WorkerCapacity
from dispatcher.planner.policy import precedence
from dispatcher.planner.policy.view import View
from dispatcher.planner.state import PlannerState
from drivers.contract import Offer


class Reservations:
    """Keeps blocked groups' reservations on workers, and their claims on launches."""

    def __init__(self, state: PlannerState, view: View) -> None:
        self._cluster, self._blocked, self._wakeups = state.cluster, state.blocked, state.wakeups
        self._save = state.undo.save
        self._view = view

    def overtake(self, group: Group) -> None:
        """Count that a blocked group has let other work go ahead of it."""
        self._save(group)
        group.overtaken += 1

    def reserve(self, capacity: WorkerCapacity, reservation: Reservation) -> None:
        """Give a blocked group this reservation, in place of its own and of the worker's."""
        self._release_reservation(reservation.group)
        self._unreserve(capacity)
        self._save(capacity)
        self._save(reservation.group)
        reservation.group.reserved = capacity
        capacity.reservation = reservation

    def reserve_for_gang(
        self, group: Group, reservations: Mapping[WorkerCapacity, Reservation]
    ) -> None:
        """Give a blocked gang these reservations, in place of its own and of the workers'."""
        self._save(group)
        for capacity in [each for each in group.gang_reserved if each not in reservations]:
            self._unreserve(capacity)
        for capacity, reservation in reservations.items():
            if capacity not in group.gang_reserved:
                self._unreserve(capacity)
                group.gang_reserved.append(capacity)
            self._save(capacity)
            capacity.reservation = reservation

    def claim_launches(self, group: Group, claim: tuple[str, Offer] | None) -> None:
        """Keep places under the limits for all of a blocked gang's workers, or give them up."""
        if claim:
            self._blocked.launch_claims[group] = claim
        elif self._blocked.launch_claims.pop(group, None) and self._view.can_launch_anything():
            # The other blocked groups may now have the places that it had claimed.
            self._wakeups.woken_next.update(dict.fromkeys(precedence.blocked_groups(self._view)))

    def note_served(self, group: Group) -> None:
        """Drop what was set aside for a group that has got capacity, or needs none."""
        self._save(group)
        group.overtaken = 0
        self.claim_launches(group, None)
        self._release_reservation(group)

    def lose(self, capacity: WorkerCapacity) -> None:
        """Drop a gang's reservation on a worker that takes no more work, and wake the gang."""
        if capacity.reservation and capacity.reservation.group.gang_reserved:
            self._wakeups.woken_next[capacity.reservation.group] = None
            self._unreserve(capacity)

    def _release_reservation(self, group: Group) -> None:
        if group.reserved:
            self._unreserve(group.reserved)
        elif group.gang_reserved:
            self.reserve_for_gang(group, {})
            # The next gang reserves before any smaller job can take what is left.
            self._wakeups.wake(each for each in self._blocked.gangs if each is not group)

    def _unreserve(self, capacity: WorkerCapacity) -> None:
        if capacity.reservation:
            group = capacity.reservation.group
            self._save(group)
            self._save(capacity)
            group.reserved = capacity.reservation = None
            group.gang_reserved[:] = [each for each in group.gang_reserved if each is not capacity]
            if capacity in self._cluster.ready:
                self._wakeups.grown[capacity] = None
