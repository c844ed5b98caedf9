"""Decides what the end of an attempt means for its container: success, another try, or failure."""

from dataclasses import replace

from dispatcher.core import completion, expiry, gangs, jobs, publishing, sizing, stopping, traffic
from dispatcher.core.state import State
from dispatcher.model.records import Attempt, Container, EndDetails
from dispatcher.model.shape import Shape
from dispatcher.model.states import JobState, Outcome, Reason, StopReason, WorkerMode, WorkerState
from dispatcher.model.waste import has_failed_with_less

_MOST_AVOIDED = 8
"""How many of the workers that have failed a container it remembers."""

_MOST_ATTEMPTS = 1000
"""The limit on tries that use up no retry because the worker says that the job is not to blame."""


def conclude(state: State, container: Container, attempt: Attempt) -> None:
    """Act on the end of one of the container's wanted attempts."""
    container.wanted = tuple(each for each in container.wanted if each is not attempt)
    if deciding := completion.rule_of(container).deciding_attempt(state, container, attempt):
        _decide(state, container, deciding)


def _decide(state: State, container: Container, attempt: Attempt) -> None:
    rule, outcome, details = completion.rule_of(container), attempt.outcome, attempt.details
    shape = traffic.with_saved_checkpoint(container.shape, attempt)
    assert outcome and attempt.ended_at is not None
    if kind := sizing.learn(state, container, attempt):
        state.deferred.append(jobs.resize(state, sizing.outdated(state, kind)))
    if (failure := publishing.job_result(attempt)[1]) is None:
        rule.attempt_succeeded(state, container, attempt)
        return
    is_cut_short = has_failed_with_less(attempt, outcome)
    # One replica's worker may neither end the job nor have its outputs published.
    ends_as_idle = outcome.is_idle and not (attempt.shape.replicas or is_cut_short)
    if ends_as_idle or attempt.stop_reason is StopReason.CLOSED:
        publishing.begin(state, container, attempt)
        return
    has_progressed = _keep_progress(container, attempt, details)
    is_stop = outcome is Outcome.CANCELLED
    is_fault = stopping.policy_of(attempt).is_fault if is_stop else outcome.fault
    is_excused = (details.blameless or attempt.resume_failed) and attempt.run <= _MOST_ATTEMPTS
    shape = sizing.after_failure(state, shape, attempt)
    if has_progressed and shape.outlasted:
        shape = shape.with_changes(outlasted=0)
    if carries_on := expiry.shape_after(attempt, shape, has_progressed):
        rule.try_again(state, container, carries_on)
    elif is_excused or (is_stop and not is_fault) or is_cut_short:
        rule.try_again(state, container, shape)
    elif attempt.trial and not is_fault:
        # The planner chose this hardware as an experiment, so the job does not pay for it.
        rule.try_again(state, container, shape.with_changes(avoid=(attempt.worker,)))
    elif outcome is Outcome.PREEMPTED and has_progressed:
        # A job that gets further each time cannot be preempted for ever.
        container.faults = 0
        rule.try_again(
            state, container, _avoiding(state, shape.with_changes(interruptions=0), attempt)
        )
    elif outcome is Outcome.PREEMPTED and shape.spot == "prefer" and attempt.run <= _MOST_ATTEMPTS:
        # The planner has put it on spot, and takes it off after too many of these.
        shape = shape.with_changes(interruptions=shape.interruptions + 1)
        rule.try_again(state, container, _avoiding(state, shape, attempt))
    elif is_fault and may_survive_a_fault(state, container):
        container.faults += 1
        rule.try_again(state, container, _avoiding(state, shape, attempt))
    elif is_fault:
        allowed = state.rules.max_fault_retries
        message = (
            f"{failure.message} That is more faults than max_fault_retries ({allowed}) allows."
        )
        jobs.finish(state, container, JobState.FAILED, Reason(outcome, message), attempt.exit_code)
    elif container.retries and not outcome.is_idle:
        container.retries -= 1
        rule.try_again(state, container, _shape_for_retry(state, container, shape, attempt))
    elif rule.tolerates_failure(container):
        rule.try_again(state, container, _avoiding(state, shape, attempt))
    elif details.transfer_failed and (len(container.jobs) > 1 or not attempt.uploaded):
        publishing.fail_primary_job(state, container, attempt, failure)
    else:
        if attempt.shape.replicas:
            attempt.uploaded = 0  # No other replica agrees with what this one left.
            jobs.abandon_attempts(state, container)
        publishing.begin(state, container, attempt)


def may_survive_a_fault(state: State, container: Container) -> bool:
    """Return whether the container has a fault retry left.

    These are limited, since the job itself may be what kills its workers.
    """
    return container.faults < state.rules.max_fault_retries


def is_due_to_have_saved(attempt: Attempt, now: float) -> bool:
    """Return whether the attempt has run for long enough to have saved a checkpoint."""
    interval = attempt.shape.checkpoint_interval
    if interval is None or attempt.started_at is None:
        return False
    return now - attempt.started_at >= interval


def has_saved(attempt: Attempt, details: EndDetails) -> bool:
    """Return whether an ended attempt has saved a checkpoint, as far as can be told."""
    if details.checkpoint_saved is None:
        return is_due_to_have_saved(attempt, _worked_until(attempt))
    return details.checkpoint_saved


def _worked_until(attempt: Attempt) -> float:
    """Return when an ended attempt stopped working. An expiry may be seen only long after it."""
    assert attempt.ended_at is not None
    return min(attempt.ended_at, attempt.details.notice_at or attempt.ended_at)


def _keep_progress(container: Container, attempt: Attempt, details: EndDetails) -> bool:
    """Add the attempt's work to its container's progress, and return True, if it was saved."""
    if not has_saved(attempt, details):
        return False
    if attempt.head_start or not attempt.resumed:
        # A worker that has vanished made no last save.
        unsaved = attempt.shape.checkpoint_interval if details.checkpoint_saved is None else 0
        # A gang gets no further once any of its ranks has ended.
        ranks = gangs.ranks_of(container) if attempt.shape.nodes > 1 else [attempt]
        container.progress = attempt.progress(min(map(_worked_until, ranks)) - (unsaved or 0))
    return True


def _shape_for_retry(state: State, container: Container, shape: Shape, attempt: Attempt) -> Shape:
    if attempt.outcome is Outcome.OUT_OF_MEMORY:
        return _with_more_memory(state, shape, attempt.variant, container.asked_memory)
    if attempt.outcome is Outcome.TIMED_OUT:
        return shape
    return _avoiding(state, shape, attempt)


def _avoiding(state: State, shape: Shape, attempt: Attempt) -> Shape:
    return shape.with_changes(avoid=_workers_to_avoid(state, shape, attempt))


def _workers_to_avoid(state: State, shape: Shape, attempt: Attempt) -> tuple[str, ...]:
    """Return the workers that have failed the container, as far as that leaves it another.

    A job's own failure is no reason to launch a worker, but a worker's fault is.
    """
    if any(uuid in state.health.quarantine for uuid in attempt.gpus):
        return ()  # That device is avoided in any case, and the worker's others may be sound.
    types = state.catalog.types_for(shape)

    def leaves_one(avoid: tuple[str, ...]) -> bool:
        return any(
            worker.id not in avoid
            and (worker.state, worker.mode) == (WorkerState.READY, WorkerMode.RUN)
            and not worker.health.barred
            and state.catalog.bit_of(worker) & types
            for worker in state.workers.values()
        )

    latest = (attempt.worker,)
    every = (*shape.avoid[-_MOST_AVOIDED:], attempt.worker)
    if shape.avoid and leaves_one(every):
        return every
    return latest if (attempt.outcome and attempt.outcome.fault) or leaves_one(latest) else ()


def _with_more_memory(state: State, whole: Shape, variant: str, asked: int) -> Shape:
    """Double the variant's memory, within `max_memory_growth` and what the largest type has."""
    shape = next(each for each in whole.runnable_variants if each.variant == variant)
    types = state.catalog.types_for(shape)
    largest = max(
        (c.hardware.usable_memory for c in state.catalog.entries if c.bit & types), default=0
    )
    bound = int(asked * state.rules.max_memory_growth)
    memory = max(shape.memory, min(2 * shape.memory, bound, largest))
    return whole.with_variant(replace(shape, memory=memory))
