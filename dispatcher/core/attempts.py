"""The lives of attempts, and what each ending means for the container."""

from collections.abc import Collection

from dispatcher.core import jobs
from dispatcher.core.effects import FollowAttempt, ForgetAttempt, StartAttempt, StopAttempt
from dispatcher.core.events import AttemptEnded, AttemptStarted
from dispatcher.core.state import State
from dispatcher.model.hardware import Hardware
from dispatcher.model.records import Attempt, Container, Worker
from dispatcher.model.shape import Shape
from dispatcher.model.states import JobState, Outcome, Phase, Reason
from dispatcher.planner.fit import fits
from dispatcher.planner.plan import Start

MAX_LOST_ATTEMPTS = 3
"""A container is run again this often when its worker is lost. It may be what kills them."""


def begin(state: State, start: Start) -> None:
    container, worker = start.container, start.worker
    container.attempts += 1
    container.attempt = attempt = Attempt(
        id=state.new_id("a"),
        container=container.id,
        number=container.attempts,
        worker=worker.id,
        instance_type=worker.type_name,
        shape=container.shape,
        gpus=start.gpus,
        price=worker.offer.price * _share(container.shape, worker.hardware),
        assigned_at=state.now,
    )
    state.attempts[attempt.id] = worker.attempts[attempt.id] = attempt
    state.changes.attempts[attempt.id] = attempt
    worker.launched_for = None
    jobs.mark_running(state, container)
    _send(state, worker, attempt)
    state.notice(
        "attempt placed",
        attempt=attempt.id,
        job=container.jobs[0],
        worker=worker.id,
        gpus=list(start.gpus),
        waited=state.now - container.queued_at,
    )


def _share(shape: Shape, hardware: Hardware) -> float:
    """The mean of its shares of CPUs, memory and GPUs, so that shares never add up to over one."""
    shares = [shape.millicpus / hardware.millicpus, shape.memory / hardware.usable_memory]
    if hardware.gpus:
        shares.append(shape.gpu_count / len(hardware.gpus))
    return sum(shares) / len(shares)


def _send(state: State, worker: Worker, attempt: Attempt) -> None:
    engine = worker.hardware.engine(state.rules.pools[worker.pool].engine)
    state.effects.append(
        StartAttempt(
            worker.id,
            attempt.id,
            attempt.container,
            attempt.number,
            attempt.gpus,
            engine,
            state.rules.default_max_runtime,
        )
    )


def started(state: State, event: AttemptStarted) -> None:
    attempt = state.attempts.get(event.attempt)
    if attempt and attempt.worker == event.worker and attempt.phase is Phase.PREPARE:
        attempt.phase = Phase.RUN
        attempt.started_at = max(attempt.assigned_at, state.now - event.ago)
        state.changes.attempts[attempt.id] = attempt


def ended(state: State, event: AttemptEnded) -> None:
    attempt = state.attempts.get(event.attempt)
    if attempt and attempt.worker == event.worker:
        end(state, attempt, event.outcome, event.message, event.exit_code, event.ago)
    state.effects.append(ForgetAttempt(event.worker, event.attempt))


def end(
    state: State,
    attempt: Attempt,
    outcome: Outcome,
    message: str | None,
    exit_code: int | None = None,
    ago: float = 0,
) -> None:
    attempt.phase = Phase.ENDED
    attempt.outcome, attempt.exit_code, attempt.message = outcome, exit_code, message
    attempt.ended_at = max(attempt.started_at or attempt.assigned_at, state.now - ago)
    worker = state.workers[attempt.worker]
    del state.attempts[attempt.id], worker.attempts[attempt.id]
    worker.work_cost += attempt.cost(state.now)
    worker.idle_since = state.now
    state.changes.attempts[attempt.id] = attempt
    state.changes.workers[worker.id] = worker
    state.notice(
        "attempt ended", attempt=attempt.id, worker=worker.id, outcome=outcome, exit_code=exit_code
    )
    if container := _wanted_by(state, attempt):
        _conclude(state, container, attempt, outcome)


def _wanted_by(state: State, attempt: Attempt) -> Container | None:
    container = state.containers.get(attempt.container)
    return container if container and container.attempt is attempt else None


def _conclude(state: State, container: Container, attempt: Attempt, outcome: Outcome) -> None:
    message = attempt.message or f"It exited with code {attempt.exit_code}."
    if outcome is Outcome.SUCCEEDED:
        jobs.finish(state, container, JobState.SUCCEEDED, None, attempt.exit_code)
    elif outcome is Outcome.LOST and container.attempts <= MAX_LOST_ATTEMPTS:
        jobs.requeue(state, container)
    else:
        if outcome is Outcome.LOST:
            message = f"All {container.attempts} attempts were lost. The last: {message}"
        jobs.finish(state, container, JobState.FAILED, Reason(outcome, message), attempt.exit_code)


def reconcile(state: State, worker: Worker, present: Collection[str]) -> None:
    """On each connection, brings what the worker has into line with what is wanted of it."""
    for stray in sorted(set(present) - worker.attempts.keys()):
        state.effects.append(ForgetAttempt(worker.id, stray))
    for attempt in list(worker.attempts.values()):
        wanted = _wanted_by(state, attempt)
        if attempt.id in present:
            state.effects.append(FollowAttempt(worker.id, attempt.id))
            if not wanted:
                state.effects.append(StopAttempt(worker.id, attempt.id))
        elif not wanted:
            end(state, attempt, Outcome.CANCELLED, "It was cancelled before it started.")
            state.effects.append(ForgetAttempt(worker.id, attempt.id))  # Its start may be en route.
        elif attempt.phase is Phase.PREPARE and _still_fits(state, worker, attempt):
            _send(state, worker, attempt)
        else:
            end(state, attempt, Outcome.LOST, f"Worker {worker.id} no longer has the attempt.")


def _still_fits(state: State, worker: Worker, attempt: Attempt) -> bool:
    healthy = {gpu.uuid for gpu in worker.hardware.healthy_gpus}
    pool = state.rules.pools[worker.pool]
    return healthy.issuperset(attempt.gpus) and fits(
        attempt.shape, worker.hardware, pool, worker.offer.tenure
    )
