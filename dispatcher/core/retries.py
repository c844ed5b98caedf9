"""What the end of an attempt means for its container: success, another try, or failure."""

from dataclasses import replace

from dispatcher.core import jobs, publishing
from dispatcher.core.state import State
from dispatcher.model.records import Attempt, Container
from dispatcher.model.states import JobState, Outcome, Reason
from dispatcher.planner.fit import fits


def conclude(state: State, container: Container, attempt: Attempt, transfer_failed: bool) -> None:
    shape, outcome = container.shape, attempt.outcome
    assert outcome
    if (failure := publishing.verdict(attempt)[1]) is None:
        publishing.begin(state, container, attempt)
    elif outcome.fault and may_survive_a_fault(state, container):
        container.faults += 1
        jobs.requeue(state, container, replace(shape, avoid=attempt.worker))
    elif outcome.fault:
        allowed = state.rules.max_fault_retries
        message = (
            f"{failure.message} That is more faults than max_fault_retries ({allowed}) allows."
        )
        jobs.finish(state, container, JobState.FAILED, Reason(outcome, message), attempt.exit_code)
    elif container.retries:
        container.retries -= 1
        starved = outcome is Outcome.OUT_OF_MEMORY
        memory = _more_memory(state, container) if starved else shape.memory
        jobs.requeue(state, container, replace(shape, memory=memory))
    elif transfer_failed:
        publishing.fail_lead(state, container, attempt, failure)
    else:
        publishing.begin(state, container, attempt)


def may_survive_a_fault(state: State, container: Container) -> bool:
    """The allowance is bounded, since the job itself may be what kills its workers."""
    return container.faults < state.rules.max_fault_retries


def _more_memory(state: State, container: Container) -> int:
    """Twice as much, within `max_memory_growth` and what the largest type has."""
    shape = container.shape
    largest = max(
        (
            choice.hardware.usable_memory
            for choice in state.menu.choices
            if fits(shape, choice.hardware, choice.pool, choice.offers[0])
        ),
        default=0,
    )
    bound = int(container.asked_memory * state.rules.max_memory_growth)
    return max(shape.memory, min(2 * shape.memory, bound, largest))
