"""The transaction's bookkeeping of bookings. Only the transaction may import this module."""

from dispatcher.model.shape import Shape
from dispatcher.planner.cluster.capacity import Booking, Group, WorkerCapacity
from dispatcher.planner.policy import budget_holds, limits
from dispatcher.planner.policy.view import View
from dispatcher.planner.state import PlannerState


class Bookings:
    """Keeps a booking's worker, its group and its user's totals in step.

    The transaction recomputes a worker's free capacity after it has removed one.
    """

    def __init__(self, state: PlannerState, view: View) -> None:
        self._cluster, self._wakeups = state.cluster, state.wakeups
        self._save = state.undo.save
        self._view = view

    def add(self, group: Group, capacity: WorkerCapacity, variant: Shape) -> None:
        """Book that variant on the worker for one of the group's containers."""
        self._save(capacity)
        self._save(group)
        capacity.take(variant)
        group.bookings.append(capacity)
        capacity.bookings.append(Booking(group, variant))
        self._cluster.booked.add(variant)
        self.update_budget_hold(capacity, variant.user)

    def has_surplus(self, group: Group) -> bool:
        """Return whether the group has more bookings than its containers or `max_running` need."""
        if len(group.bookings) > len(group) * group.shape.nodes:
            return True
        return bool(group.bookings) and limits.room_in_array(self._view, group.shape) < 0

    def lose(self, capacity: WorkerCapacity, booking: Booking) -> None:
        """Remove a booking that its worker can no longer honour, and wake its group."""
        self.remove(capacity, booking)
        self._wakeups.woken_next[booking.group] = None

    def remove(self, capacity: WorkerCapacity, booking: Booking) -> None:
        """Remove the booking."""
        group = booking.group
        self._save(capacity)
        self._save(group)
        if group.bookings[-1] is capacity:
            group.bookings.pop()
        else:
            group.bookings.remove(capacity)
        capacity.bookings.remove(booking)
        self._cluster.booked.add(booking.variant, -1)
        self.update_budget_hold(capacity, booking.variant.user)

    def update_budget_hold(self, capacity: WorkerCapacity, user: str) -> None:
        """Work out anew what the user's bookings on the worker add to their budget hold."""
        if user not in capacity.budget_holds and not self._view.inputs.rules.user(user).budget:
            return
        own = [each.variant for each in capacity.bookings if each.variant.user == user]
        hold = budget_holds.for_containers(self._view.inputs, capacity, own)
        self._cluster.booked.add_budget_hold(user, hold - capacity.budget_holds.pop(user, 0))
        if own:
            capacity.budget_holds[user] = hold
