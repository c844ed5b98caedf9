"""The lives of attempts."""

from dispatcher.core import jobs, measurements, retries
from dispatcher.core.effects import DiscardUploads, ForgetAttempt, StartAttempt
from dispatcher.core.events import AttemptEnded, AttemptStarted, AttemptUploading
from dispatcher.core.state import State
from dispatcher.model.records import Attempt, Container, Worker
from dispatcher.model.states import Outcome, Phase
from dispatcher.planner.draft import Start


def begin(state: State, start: Start) -> None:
    attempt = record(state, state.new_id("a"), start.container, start.worker, start.gpus)
    send(state, start.worker, attempt)


def record(
    state: State, id: str, container: Container, worker: Worker, gpus: tuple[str, ...]
) -> Attempt:
    container.attempts += 1
    container.attempt = attempt = Attempt(
        id=id,
        container=container.id,
        number=container.attempts,
        worker=worker.id,
        instance_type=worker.type_name,
        arch=worker.hardware.arch,
        shape=container.shape,
        gpus=gpus,
        price=worker.offer.price * worker.hardware.share_of(container.shape),
        assigned_at=state.now,
    )
    state.attempts[id] = worker.attempts[id] = state.changes.attempts[id] = attempt
    worker.launched_for = None
    state.forecast.began(attempt)
    jobs.mark_running(state, container)
    state.notice(
        "attempt placed",
        attempt=id,
        job=container.lead,
        worker=worker.id,
        gpus=list(gpus),
        waited=state.now - container.queued_at,
    )
    return attempt


def send(state: State, worker: Worker, attempt: Attempt) -> None:
    state.effects.append(
        StartAttempt(
            worker=worker.id,
            attempt=attempt.id,
            container=attempt.container,
            number=attempt.number,
            memory=attempt.shape.memory,
            disk=attempt.shape.disk,
            gpus=attempt.gpus,
            engine=worker.hardware.engine(state.rules.pools[worker.pool].engine),
            default_max_runtime=state.rules.default_max_runtime,
            log_size=state.rules.retention.log_size,
        )
    )


def started(state: State, event: AttemptStarted) -> None:
    attempt = state.attempts.get(event.attempt)
    if attempt and attempt.worker == event.worker and attempt.phase is Phase.PREPARE:
        attempt.phase = Phase.RUN
        attempt.started_at = max(attempt.assigned_at, state.now - event.ago)
        state.changes.attempts[attempt.id] = attempt


def uploading(state: State, event: AttemptUploading) -> None:
    attempt = state.attempts.get(event.attempt)
    if attempt and attempt.worker == event.worker and attempt.phase is Phase.RUN:
        attempt.phase = Phase.UPLOAD
        state.changes.attempts[attempt.id] = attempt


def ended(state: State, worker: Worker, event: AttemptEnded) -> None:
    if attempt := worker.attempts.get(event.attempt):
        if event.outcome is Outcome.GPU_FAULT:
            measurements.condemn(state, worker, attempt.gpus, event.message or "it failed")
        attempt.uploaded = event.uploaded
        ending = event.message, event.exit_code, event.ago, event.transfer_failed
        end(state, attempt, event.outcome, *ending)
    worker.strays.discard(event.attempt)
    state.changes.workers[worker.id] = worker
    state.effects.append(ForgetAttempt(worker.id, event.attempt))


def end(
    state: State,
    attempt: Attempt,
    outcome: Outcome,
    message: str | None,
    exit_code: int | None = None,
    ago: float = 0,
    transfer_failed: bool = False,
) -> None:
    attempt.phase = Phase.ENDED
    attempt.outcome, attempt.exit_code, attempt.message = outcome, exit_code, message
    attempt.ended_at = max(attempt.started_at or attempt.assigned_at, state.now - ago)
    worker, container = state.workers[attempt.worker], wanted_by(state, attempt)
    del state.attempts[attempt.id], worker.attempts[attempt.id]
    whole = not outcome.fault and outcome not in (Outcome.CANCELLED, Outcome.SETUP_FAILED)
    state.forecast.ended(attempt, attempt.ended_at - attempt.assigned_at if whole else None)
    worker.work_cost += attempt.cost(state.now)
    worker.idle_since = state.now
    state.changes.attempts[attempt.id] = attempt
    state.changes.workers[worker.id] = worker
    state.notice(
        "attempt ended",
        attempt=attempt.id,
        job=container and container.lead,
        worker=worker.id,
        outcome=outcome,
        exit_code=exit_code,
    )
    if outcome is not Outcome.SUCCEEDED or not container:
        state.effects.append(DiscardUploads())
    if container:
        retries.conclude(state, container, attempt, transfer_failed)


def wanted_by(state: State, attempt: Attempt) -> Container | None:
    container = state.containers.get(attempt.container)
    return container if container and container.attempt is attempt else None
