"""Reconciles a worker's attempts with the store, after a lost link, a restart or a restore."""

from collections.abc import Mapping
from dataclasses import replace

from dispatcher.core import attempts, sizing, stopping
from dispatcher.core.effects import FollowAttempt, ForgetAttempt
from dispatcher.core.events import Claim
from dispatcher.core.state import State
from dispatcher.model.records import Attempt
from dispatcher.model.states import JobState, Outcome, Phase, StopReason
from dispatcher.model.worker import Worker
from dispatcher.planner import fits, gpus_claimed


def reconcile(state: State, worker: Worker, present: Mapping[str, Claim | None]) -> None:
    """Compare the attempts that a newly connected worker has with those that it should have.

    Starts that were lost are sent again, and unwanted attempts are stopped.
    """
    worker.strays = present.keys() - worker.attempts.keys()
    for attempt in list(worker.attempts.values()):
        _reconcile_known(state, worker, attempt, attempt.id in present)
    for id in sorted(worker.strays):
        claim = present[id] if state.backup.has_missed(id) else None
        if claim and _adopt(state, worker, id, claim):
            worker.strays.remove(id)
            state.effects.append(FollowAttempt(worker.id, id))
            continue
        state.effects.append(FollowAttempt(worker.id, id, logs=False))
        # A job that the restored store never heard of may finish on an adopted worker, which
        # only drains. Any other stray's job is, or will be, run by another attempt.
        if not (claim and worker.adopted and state.backup.has_missed(claim.container)):
            stopping.stop_stray(state, worker.id, id)


def _reconcile_known(state: State, worker: Worker, attempt: Attempt, present: bool) -> None:
    wanted = attempts.wanted_by(state, attempt)
    if present:
        state.effects.append(FollowAttempt(worker.id, attempt.id))
        if attempt.stop_reason or not wanted:  # The stop may have been lost with the link.
            stopping.stop(state, attempt, attempt.stop_reason or StopReason.CANCELLED)
    elif (
        wanted
        and not attempt.stop_reason
        and attempt.phase is Phase.PREPARE
        and _still_fits(state, worker, attempt)
    ):
        attempts.send(state, worker, attempt, again=True)
    else:
        if wanted and not attempt.stop_reason:
            attempts.end(state, attempt, Outcome.LOST, f"Worker {worker.id} no longer has it.")
        else:
            attempts.end(state, attempt, Outcome.CANCELLED, "It was cancelled.")
        state.effects.append(ForgetAttempt(worker.id, attempt.id))  # Its start may be on its way.


def _still_fits(state: State, worker: Worker, attempt: Attempt) -> bool:
    """Return whether a start that never reached its worker may be sent again."""
    if attempt.job in state.jobs.restore_holds:
        return False  # It may have run, or been cancelled, since the backup.
    if state.backup.is_after(attempt.id) and any(map(state.backup.has_missed, worker.strays)):
        return False  # Its capacity has since gone to an attempt that the backup lacks.
    deadline = attempt.shape.deadline
    if deadline and not attempt.late and state.now + (attempt.projected or 0) > deadline:
        return False  # Faster hardware may still meet the deadline.
    healthy = {gpu.uuid for gpu in worker.hardware.healthy_gpus}
    pool = state.rules.pools[worker.pool]
    return healthy.issuperset(attempt.gpus) and fits(
        attempt.shape, worker.hardware, pool, worker.offer
    )


def _adopt(state: State, worker: Worker, id: str, claim: Claim) -> bool:
    """Record an attempt from after the backup, and return True, if its container is queued."""
    container = state.containers.get(claim.container)
    if container is None or container.state is not JobState.QUEUED or container.shape.nodes > 1:
        return False
    variants = sizing.as_asked(container.shape).runnable_variants  # It may have been given all.
    shape = next((v for v in variants if v.variant == claim.variant), None)
    pool = state.rules.pools[worker.pool]
    if shape is None:
        return False
    gpus = gpus_claimed(pool, worker, shape, claim.gpus)
    if gpus is None:
        return False
    if sizing.applies_to(state, shape) and not shape.failed_with:
        shape = replace(shape, asked=shape.request)  # It may have been given less, and fail for it.
    attempts.record(state, id, container, worker, shape, gpus)
    return True
