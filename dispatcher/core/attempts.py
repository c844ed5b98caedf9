"""The lifecycle of attempts: placement, the worker's reports, and the end."""

from dataclasses import replace
from functools import lru_cache

from dispatcher.core import (
    accounts,
    completion,
    expiry,
    gangs,
    gpu_quarantine,
    jobs,
    retries,
    sizing,
    stopping,
    trials,
    worker_health,
)
from dispatcher.core.effects import DiscardUploads, ForgetAttempt, StartAttempt
from dispatcher.core.events import (
    AttemptEnded,
    AttemptOrigins,
    AttemptStarted,
    AttemptUploading,
    AttemptUsage,
)
from dispatcher.core.state import State
from dispatcher.model.records import Attempt, Container, EndDetails
from dispatcher.model.shape import Shape
from dispatcher.model.states import Outcome, Phase
from dispatcher.model.waste import has_failed_with_less
from dispatcher.model.worker import Worker
from dispatcher.planner import Start


def begin(state: State, start: Start) -> bool:
    """Carry out one of the planner's starts. Return False if the attempt ended at once."""
    attempt = record(
        state, state.new_id("a"), start.container, start.worker, start.shape, start.gpus
    )
    if not wanted_by(state, attempt):
        end(state, attempt, Outcome.CANCELLED, "Its container could never have reached a quorum.")
        return False
    if start.shape.nodes == 1:
        send(state, start.worker, attempt)
    elif attempt.rank == start.shape.nodes - 1:  # Each rank is told where all the others are.
        for rank in start.container.wanted:
            send(state, state.workers[rank.worker], rank)
    return True


def record(
    state: State, id: str, container: Container, worker: Worker, shape: Shape, gpus: tuple[str, ...]
) -> Attempt:
    """Create an attempt of the container on the worker, and account for it. Nothing is sent."""
    container.attempts += 1
    host = worker.host
    attempt = Attempt(
        id=id,
        container=container.id,
        number=container.attempts,
        worker=worker.id,
        instance_type=worker.type_name,
        arch=worker.hardware.arch,
        shape=_with_max_runtime(shape, state.rules.max_runtime(shape)),
        variant=shape.variant,
        model=host.model(shape),
        gpus=gpus,
        job=container.primary_job,
        share=worker.hardware.share_of(shape),
        assigned_at=state.now,
    )
    state.attempts[id] = state.changes.attempts[id] = attempt
    worker.launched_for = None
    state.estimates.attempt_began(attempt, host, container.progress)
    if whole_runtime := state.estimates.projection(shape, host):
        attempt.projected = max(0, whole_runtime - attempt.head_start)
    trials.attempt_began(state, worker, attempt)
    accounts.attempt_began(state, attempt, worker)
    jobs.mark_running(state, container)
    state.log(
        "attempt placed",
        attempt=id,
        job=container.primary_job,
        worker=worker.id,
        gpus=list(gpus),
        waited=max(0, state.now - container.queued_at),
    )
    container.wanted += (attempt,)
    completion.rule_of(container).attempt_began(state, container, worker, attempt)
    return attempt


@lru_cache(1024)
def _with_max_runtime(shape: Shape, max_runtime: float | None) -> Shape:
    """Return the shape with the `max_runtime` that its worker is sent.

    The worker keeps to that value even if a reload changes the default.
    """
    return shape if shape.max_runtime == max_runtime else replace(shape, max_runtime=max_runtime)


def send(state: State, worker: Worker, attempt: Attempt, again: bool = False) -> None:
    """Ask the worker to start the attempt, which it may have been asked before (`again`)."""
    state.effects.append(
        StartAttempt(
            worker=worker.id,
            attempt=attempt.id,
            container=attempt.container,
            number=attempt.run,
            variant=attempt.variant,
            millicpus=attempt.shape.millicpus,
            memory=attempt.shape.memory,
            disk=attempt.shape.disk,
            gpus=attempt.gpus,
            engine=state.rules.pools[worker.pool].engine_on(worker.hardware),
            max_runtime=state.rules.max_runtime(attempt.shape),
            log_size=state.rules.retention.log_size,
            gang=gangs.place_in(state.containers[attempt.container], attempt),
            again=again,
        )
    )


def started(state: State, event: AttemptStarted) -> None:
    """Record that the attempt has finished preparing, and that its program runs."""
    attempt = state.attempts.get(event.attempt)
    if attempt and attempt.worker == event.worker and attempt.phase is Phase.PREPARE:
        attempt.phase = Phase.RUN
        attempt.started_at = max(attempt.assigned_at, state.now - event.ago)
        state.changes.attempts[attempt.id] = attempt


def record_origins(state: State, worker: Worker, event: AttemptOrigins) -> None:
    """Store which images, inputs and checkpoint the attempt was given."""
    if attempt := worker.attempts.get(event.attempt):
        for position, origin in enumerate(event.origins, event.first):
            state.changes.origins[attempt.id, position] = origin
            if origin.kind == "checkpoint":
                attempt.resumed = True
                state.changes.attempts[attempt.id] = attempt


def record_usage(state: State, worker: Worker, event: AttemptUsage) -> None:
    """Store what the attempt has used so far, which it keeps if its worker is lost."""
    if attempt := worker.attempts.get(event.attempt):
        if event.usage:
            attempt.usage = event.usage
            state.changes.attempts[attempt.id] = attempt
            if kind := sizing.note_running(state, attempt):
                outdated = sizing.outdated(state, kind, at_once=True)
                state.deferred.append(jobs.resize(state, outdated))
        if event.series:
            state.changes.usage_series[attempt.id] = event.series


def uploading(state: State, event: AttemptUploading) -> None:
    """Record that the attempt's program has exited, and that its outputs are being uploaded."""
    attempt = state.attempts.get(event.attempt)
    if attempt and attempt.worker == event.worker and attempt.phase is Phase.RUN:
        attempt.phase = Phase.UPLOAD
        attempt.exited_at = max(attempt.started_at or attempt.assigned_at, state.now - event.ago)
        state.changes.attempts[attempt.id] = attempt


def ended(state: State, worker: Worker, event: AttemptEnded) -> None:
    """Act on a worker's report that an attempt has ended, and let the worker delete the attempt."""
    if attempt := worker.attempts.get(event.attempt):
        gpus_were_busy = False
        if event.outcome is Outcome.GPU_FAULT:
            fault = event.message or "it failed"
            gpus_were_busy = gpu_quarantine.record_fault(state, worker, attempt.gpus, fault)
        attempt.uploaded = event.uploaded
        attempt.digest = event.digest
        attempt.usage = event.usage or attempt.usage
        attempt.steps = event.steps
        # With less than it asked for, a failure says nothing of its checkpoint or its worker.
        is_cut_short = has_failed_with_less(attempt, event.outcome)
        attempt.resume_failed = event.resume_failed and not is_cut_short
        blameless = event.blameless or (gpus_were_busy and attempt.started_at is None)
        details = EndDetails(
            event.transfer_failed,
            blameless,
            event.checkpoint_saved,
            event.own_setup_failed,
            after_exit=event.after_exit,
        )
        is_jobs_own = event.transfer_failed or event.resume_failed or event.own_setup_failed
        may_be_a_peers = attempt.shape.nodes > 1 and event.outcome is Outcome.FAILED
        if not (is_jobs_own or event.blameless or is_cut_short or may_be_a_peers):
            worker_health.record_result(state, worker, attempt, event.outcome)
        end(state, attempt, event.outcome, event.message, event.exit_code, event.ago, details)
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
    details: EndDetails | None = None,
) -> None:
    """End the attempt `ago` seconds in the past, charge for it, and pass it on to its container."""
    attempt.phase = Phase.ENDED
    attempt.outcome = outcome = stopping.outcome_of(attempt, outcome)
    attempt.exit_code = exit_code
    attempt.gpu_idle = None
    why_stopped, attempt.message = attempt.message, message
    attempt.ended_at = max(attempt.started_at or attempt.assigned_at, state.now - ago)
    worker = state.workers[attempt.worker]
    container = wanted_by(state, attempt)
    del state.attempts[attempt.id]
    sizing.forget_running(state, attempt)
    if outcome is Outcome.CANCELLED and (container or attempt.stop_reason):
        attempt.message = why_stopped or stopping.policy_of(attempt).message or message
    is_cut_short = has_failed_with_less(attempt, outcome)
    if is_cut_short and container and not attempt.stop_reason:
        attempt.message = sizing.explanation(attempt)
    accounts.attempt_ended(state, attempt, worker)
    attempt.details = details = details or EndDetails()
    expiry.note_end(worker, attempt)
    is_lost = outcome is Outcome.PREEMPTED and not retries.has_saved(attempt, details)
    accounts.record_spot_saving(state, attempt, worker, is_lost)
    state.estimates.attempt_ended(attempt, worker.host, worker.since)
    trials.attempt_ended(state, worker, attempt)
    is_jobs_own = attempt.resume_failed or details.transfer_failed or details.own_setup_failed
    if not (is_jobs_own or is_cut_short or attempt.shape.nodes > 1):
        state.estimates.judge_hardware(attempt, state.now)
    if attempt.shape.app:
        state.unsaved_apps[attempt.shape.app] = None
    state.changes.attempts[attempt.id] = attempt
    state.changes.workers[worker.id] = worker
    state.log(
        "attempt ended",
        attempt=attempt.id,
        job=container and container.primary_job,
        worker=worker.id,
        outcome=outcome,
        exit_code=exit_code,
        stop_reason=attempt.stop_reason,
    )
    if outcome is not Outcome.SUCCEEDED or not container:
        state.effects.append(DiscardUploads())
    if container:
        retries.conclude(state, container, attempt)


def wanted_by(state: State, attempt: Attempt) -> Container | None:
    """Return the attempt's container, if that still wants the attempt's result."""
    container = state.containers.get(attempt.container)
    return container if container and attempt in container.wanted else None
