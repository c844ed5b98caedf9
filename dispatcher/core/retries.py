"""What the end of an attempt means for its container: success, another try, or failure."""

from dataclasses import dataclass, replace

from dispatcher.core import jobs, publishing, replicas
from dispatcher.core.state import State
from dispatcher.model.records import Attempt, Container
from dispatcher.model.shape import Shape
from dispatcher.model.states import JobState, Outcome, Reason, WorkerMode, WorkerState


@dataclass(frozen=True, slots=True)
class Ending:
    """What is known of an attempt's end besides what is stored."""

    transfer_failed: bool = False
    blameless: bool = False
    """It never began, since someone else had taken its GPU."""


def conclude(state: State, container: Container, attempt: Attempt, ending: Ending) -> None:
    shape, outcome = container.shape, attempt.outcome
    assert outcome
    if container.vote:
        container.vote.running.remove(attempt)
    if (failure := publishing.verdict(attempt)[1]) is None:
        (replicas.cast if container.vote else publishing.begin)(state, container, attempt)
    elif ending.blameless:
        _again(state, container, shape)
    elif outcome.fault and may_survive_a_fault(state, container):
        container.faults += 1
        _again(state, container, shape.changed(avoid=_faulty_worker(state, attempt)))
    elif outcome.fault:
        allowed = state.rules.max_fault_retries
        message = (
            f"{failure.message} That is more faults than max_fault_retries ({allowed}) allows."
        )
        jobs.finish(state, container, JobState.FAILED, Reason(outcome, message), attempt.exit_code)
    elif container.retries:
        container.retries -= 1
        if outcome is Outcome.OUT_OF_MEMORY:
            shape = _with_more_memory(state, container, attempt.variant)
        elif outcome is not Outcome.TIMED_OUT:
            shape = shape.changed(
                avoid=attempt.worker if _has_other_worker(state, shape, attempt) else None
            )
        _again(state, container, shape)
    elif ending.transfer_failed:
        publishing.fail_lead(state, container, attempt, failure)
    else:
        jobs.dissolve_vote(state, container)
        publishing.begin(state, container, attempt)


def _again(state: State, container: Container, shape: Shape) -> None:
    (replicas.fill if container.vote else jobs.requeue)(state, container, shape)


def _faulty_worker(state: State, attempt: Attempt) -> str | None:
    """A device that is in quarantine is avoided anyway, and its neighbours may be sound."""
    return None if any(uuid in state.quarantine for uuid in attempt.gpus) else attempt.worker


def _has_other_worker(state: State, shape: Shape, attempt: Attempt) -> bool:
    """Its own failure is no reason to launch one."""
    types = state.menu.types_for(shape)
    return any(
        worker.id != attempt.worker
        and (worker.state, worker.mode) == (WorkerState.READY, WorkerMode.RUN)
        and state.menu.bit_of(worker) & types
        for worker in state.workers.values()
    )


def may_survive_a_fault(state: State, container: Container) -> bool:
    """The allowance is bounded, since the job itself may be what kills its workers."""
    return container.faults < state.rules.max_fault_retries


def _with_more_memory(state: State, container: Container, variant: str) -> Shape:
    """Twice as much, within `max_memory_growth` and what the largest type has."""
    shape = next(form for form in container.shape.forms if form.variant == variant)
    types = state.menu.types_for(shape)
    largest = max(
        (c.hardware.usable_memory for c in state.menu.choices if c.bit & types), default=0
    )
    bound = int(container.asked_memory * state.rules.max_memory_growth)
    memory = max(shape.memory, min(2 * shape.memory, bound, largest))
    return container.shape.having(replace(shape, memory=memory))
