"""The one way to stop an attempt, and the table of what each reason for a stop means.

The reason is stored with the attempt. So a restart repeats the order, and the attempt's end is
understood the same way whenever it is reported.
"""

from dataclasses import dataclass

from dispatcher.core.effects import StopAttempt
from dispatcher.core.state import State
from dispatcher.model.records import Attempt
from dispatcher.model.states import Outcome, StopReason


@dataclass(frozen=True, slots=True, kw_only=True)
class StopPolicy:
    """What follows from stopping an attempt for one reason."""

    saves_checkpoint: bool
    """Whether the attempt may save its checkpoint while it stops."""
    requeues: bool
    """Whether its container goes back to the queue. If not, that ends with or before it."""
    is_fault: bool
    """Whether the stop counts against `max_fault_retries`."""
    keeps_outputs: bool = False
    """Whether the attempt stays wanted until it has uploaded its outputs, which are published."""
    message: str | None = None
    """What the attempt's record says, in place of the worker's message."""


_CARRIES_ON = StopPolicy(saves_checkpoint=True, requeues=True, is_fault=False)

POLICIES = {
    StopReason.CANCELLED: StopPolicy(saves_checkpoint=True, requeues=False, is_fault=False),
    StopReason.CLOSED: StopPolicy(
        saves_checkpoint=True, requeues=False, is_fault=False, keeps_outputs=True
    ),
    StopReason.SUPERSEDED: StopPolicy(
        saves_checkpoint=False,
        requeues=False,
        is_fault=False,
        message="The attempt was stopped, since its job had ended without it.",
    ),
    StopReason.BUDGET: StopPolicy(
        saves_checkpoint=True,
        requeues=True,
        is_fault=False,
        message="The attempt was stopped, since its user's budget was spent.",
    ),
    StopReason.REQUEUED: _CARRIES_ON,
    StopReason.MOVED: _CARRIES_ON,
    StopReason.YIELDED: _CARRIES_ON,
    StopReason.PEER_FAILED: StopPolicy(
        saves_checkpoint=True, requeues=True, is_fault=False, keeps_outputs=True
    ),
    StopReason.PEER_STOPPED: _CARRIES_ON,
    StopReason.UNKNOWN: StopPolicy(
        saves_checkpoint=True,
        requeues=True,
        is_fault=True,
        message="The worker stopped the attempt on an order of which the store has no record.",
    ),
}

_MAY_END_AS_IDLE = (
    StopReason.CANCELLED,
    StopReason.CLOSED,
    StopReason.PEER_FAILED,
    StopReason.PEER_STOPPED,
)
"""The stops for a cancel or for a peer. Each keeps outputs, or may follow one that did."""


def stop(state: State, attempt: Attempt, reason: StopReason, message: str | None = None) -> None:
    """Order a running attempt to stop. It keeps its capacity until its worker reports its end.

    `message` tells its user who has stopped it and why. It stays in the attempt's record.
    """
    if reason is not attempt.stop_reason:
        attempt.stop_reason, attempt.message = reason, message
    if message:
        state.log("attempt stopping", attempt=attempt.id, job=attempt.job, reason=message)
    state.changes.attempts[attempt.id] = attempt
    state.effects.append(StopAttempt(attempt.worker, attempt.id, POLICIES[reason].keeps_outputs))


def stop_stray(state: State, worker: str, attempt: str) -> None:
    """Order a worker to stop an attempt that the core does not know, and so cannot record."""
    state.effects.append(StopAttempt(worker, attempt))


def policy_of(attempt: Attempt) -> StopPolicy:
    """Return the policy for the attempt's stop. An attempt with no recorded stop gets `UNKNOWN`."""
    return POLICIES[attempt.stop_reason or StopReason.UNKNOWN]


def outcome_of(attempt: Attempt, reported: Outcome) -> Outcome:
    """Return the attempt's outcome. A worker reports any stop that keeps outputs as `idle`."""
    was_stopped = attempt.stop_reason in _MAY_END_AS_IDLE
    return Outcome.CANCELLED if was_stopped and reported is Outcome.IDLE else reported
