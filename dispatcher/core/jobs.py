"""The lives of jobs and their containers."""

from dispatcher.core.changes import JobStatus, Submission
from dispatcher.core.effects import StopAttempt
from dispatcher.core.events import NewJob, Submitted
from dispatcher.core.state import State
from dispatcher.model.records import Container
from dispatcher.model.shape import Shape
from dispatcher.model.states import JobState, Reason


class Refused(Exception):
    """The event was not taken, and nothing has changed."""


class Impossible(Refused):
    """No pool could run the job at `index` of a submission."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


def submit(state: State, request: Submitted) -> Submission:
    for index, job in enumerate(request.jobs):
        if not state.menu.eligible(job.shape) and _menu_is_known(state, job.shape):
            raise Impossible(index, state.menu.refusal(job.shape))
    jobs = [state.new_id("j") for _ in request.jobs]
    containers = [_bind(state, id, job) for id, job in zip(jobs, request.jobs, strict=True)]
    submission = Submission(state.new_id("s"), request, jobs, containers, state.now)
    state.changes.submissions.append(submission)
    state.notice("jobs submitted", submission=submission.id, jobs=len(jobs), user=request.user)
    return submission


def _menu_is_known(state: State, shape: Shape) -> bool:
    """Until a pool has listed its offers, its config speaks for it, but not for the spot market."""
    return all(
        state.pools[name].offers is not None or (pool.instance_types and shape.spot != "only")
        for name, pool in state.rules.pools.items()
    )


def _bind(state: State, id: str, job: NewJob) -> str:
    """Gives a job that is ready to run a container."""
    container = Container(state.new_id("c"), job.shape, job.priority, state.now, (id,))
    container.retries, container.asked_memory = job.retries, job.shape.memory
    admit(state, container)
    state.changes.containers[container.id] = container
    return container.id


def admit(state: State, container: Container) -> None:
    state.containers[container.id] = container
    state.container_of.update(dict.fromkeys(container.jobs, container))
    if container.state is JobState.QUEUED:
        state.queue.add(container)


def cancel(state: State, job: str) -> bool:
    """Whether there was anything to cancel. A running attempt keeps its room until it stops."""
    container = state.container_of.get(job)
    if container is None:
        return False
    if attempt := container.attempt:
        state.effects.append(StopAttempt(attempt.worker, attempt.id))
    finish(state, container, JobState.CANCELLED, Reason("cancelled", "It was cancelled."))
    return True


def reprioritise(state: State, job: str, priority: int) -> None:
    container = state.container_of.get(job)
    if container is None:
        raise Refused(f"job {job} has ended, so its priority cannot change")
    if queued := container.in_queue:
        state.queue.remove(container)
    container.priority = priority
    if queued:
        state.queue.add(container)
    _record(state, container, JobStatus(container.state, priority))


def mark_running(state: State, container: Container) -> None:
    state.queue.remove(container)
    _record(state, container, JobStatus(JobState.RUNNING, container.priority))


def displace(state: State, container: Container) -> None:
    if not container.in_queue:
        container.displaced = True
        state.queue.add(container)


def _leave_queue(state: State, container: Container) -> None:
    if container.in_queue:
        state.queue.remove(container)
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
        state.notice("job ended", job=job, state=final, reason=reason and reason.message)


def _record(state: State, container: Container, status: JobStatus) -> None:
    container.state = status.state
    state.changes.containers[container.id] = container
    state.changes.jobs.update(dict.fromkeys(container.jobs, status))
