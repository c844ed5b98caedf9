"""The lives of jobs and their containers."""

from dispatcher.core.changes import JobStatus
from dispatcher.core.effects import StopAttempt
from dispatcher.core.state import State
from dispatcher.model.records import Container
from dispatcher.model.shape import Shape
from dispatcher.model.states import JobState, Reason


class Refused(Exception):
    """The event was not taken, and nothing has changed."""


CANCELLED = Reason("cancelled", "It was cancelled.")


def bind(state: State, job: str, shape: Shape, priority: int, retries: int) -> str:
    """Gives a job that is ready to run a container."""
    container = Container(state.new_id("c"), shape, priority, state.now, (job,), retries=retries)
    admit(state, container)
    container.asked_memory = container.shape.memory
    state.forecast.arrived(shape, state.now)
    state.changes.containers[container.id] = container
    return container.id


def admit(state: State, container: Container) -> None:
    state.containers[container.id] = container
    for job in container.jobs:
        state.container_of[job] = container
    if container.state is JobState.QUEUED:
        state.queue.add(container)


def cancel(state: State, job: str) -> None:
    """A running attempt keeps its room until it stops."""
    container = state.container_of[job]
    if attempt := container.attempt:
        state.effects.append(StopAttempt(attempt.worker, attempt.id))
    finish(state, container, JobState.CANCELLED, CANCELLED)


def reprioritise(state: State, job: str, priority: int) -> None:
    container = state.container_of.get(job)
    if container is None:
        raise Refused(f"job {job} has ended, so its priority cannot change")
    if queued := container.in_queue:
        state.queue.discard(container)
    container.priority = priority
    if queued:
        state.queue.add(container)
    _record(state, container, JobStatus(container.state, priority))


def mark_running(state: State, container: Container) -> None:
    state.queue.discard(container)
    _record(state, container, JobStatus(JobState.RUNNING, container.priority))


def displace(state: State, container: Container) -> None:
    if not container.in_queue:
        container.displaced = True
        state.queue.add(container)


def _leave_queue(state: State, container: Container) -> None:
    if container.in_queue:
        state.queue.discard(container)
        container.displaced = False


def requeue(state: State, container: Container, shape: Shape) -> None:
    """It keeps its age, and so its place."""
    _leave_queue(state, container)
    container.shape, container.attempt = shape, None
    container.queued_at = state.now
    state.queue.add(container)
    _record(state, container, JobStatus(JobState.QUEUED, container.priority))


def finish(
    state: State,
    container: Container,
    final: JobState,
    reason: Reason | None,
    exit_code: int | None = None,
) -> None:
    _leave_queue(state, container)
    _record(state, container, JobStatus(final, container.priority, state.now, exit_code, reason))
    del state.containers[container.id]
    for job in container.jobs:
        del state.container_of[job]
        if job in state.gates_after:
            state.ended_jobs.append((job, final))
        if final is JobState.FAILED and container.attempts:
            state.notice("job failed", job=job, reason=reason and reason.message)


def _record(state: State, container: Container, status: JobStatus) -> None:
    container.state = status.state
    state.changes.containers[container.id] = container
    for job in container.jobs:
        state.changes.jobs[job] = status
