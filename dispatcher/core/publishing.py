"""The end of a container's last attempt: its outputs are published, and then its jobs end."""

from dispatcher.core import idle, jobs, reuse
from dispatcher.core.changes import JobStatus
from dispatcher.core.effects import DiscardUploads, Publish
from dispatcher.core.events import Published, StorageFailed
from dispatcher.core.state import State
from dispatcher.model.records import Attempt, Container, Delivery
from dispatcher.model.states import JobState, Outcome, Phase, Reason, StopReason
from dispatcher.model.steps import REPORTED_FAILURE

_SIGNALS = {
    132: "an instruction that this CPU lacks (SIGILL)",
    134: "that it aborted (SIGABRT)",
    135: "a bus error (SIGBUS)",
    137: "that it was killed (SIGKILL)",
    139: "a segmentation fault (SIGSEGV)",
    143: "that it was told to stop (SIGTERM)",
}


def job_result(attempt: Attempt) -> tuple[JobState, Reason | None]:
    """Return the final state and the reason that this ended attempt would give its job."""
    assert attempt.outcome
    if attempt.outcome is Outcome.SUCCEEDED:
        return JobState.SUCCEEDED, None
    if attempt.stop_reason is StopReason.CLOSED:
        is_as_asked = attempt.outcome is Outcome.CANCELLED
        why = attempt.message or ""
        message = why if is_as_asked and why else f"{jobs.CANCELLED.message} {why}".strip()
        return JobState.CANCELLED, Reason(jobs.CANCELLED.code, message)
    signal = _SIGNALS.get(attempt.exit_code or 0)
    meaning = f", which usually means {signal}" if signal else ""
    message = attempt.message or f"It exited with code {attempt.exit_code}{meaning}."
    if attempt.shape.nodes > 1:
        message = f"Rank {attempt.rank}: {message}"
    code = REPORTED_FAILURE if _only_reported_failure(attempt) else attempt.outcome
    final = JobState.CANCELLED if attempt.outcome.is_idle else JobState.FAILED
    return final, Reason(code, message)


def _only_reported_failure(attempt: Attempt) -> bool:
    """Return whether the attempt failed by a step's `exit_code_file`, and by nothing else."""
    exited_well = attempt.steps and attempt.steps[-1].exit_code == 0
    by_its_code = attempt.exit_code and attempt.outcome in (Outcome.FAILED, Outcome.OUT_OF_MEMORY)
    # A worker gives a digest only if it has uploaded all the outputs that the job must produce.
    return bool(exited_well and by_its_code and attempt.digest and attempt.uploaded)


def begin(state: State, container: Container, attempt: Attempt) -> None:
    """Make the attempt its container's winner, and publish its uploads if it has any.

    Once that is committed, no other attempt's uploads are ever published.
    """
    idle.note_winner(state, attempt)
    if not (attempt.uploaded or _uploads_of_peers(container, attempt)):
        _finish(state, container, attempt, container.primary_job)
        return
    attempt.phase = Phase.PUBLISH
    container.wanted = (attempt,)
    state.jobs.publishing[container.id] = attempt
    jobs.leave_queue(state, container)
    publish_unless_held(state, container)


def is_held(state: State, container: Container) -> bool:
    """Return whether the container's outputs wait for an admin's release after a restore.

    They may be older than those that are now at their destinations.
    """
    return (
        container.id in state.jobs.publishing and container.primary_job in state.jobs.restore_holds
    )


def publish_unless_held(state: State, container: Container) -> None:
    """Ask for the winning attempt's uploads to be published, unless a restore holds them."""
    attempt = state.jobs.publishing.get(container.id)
    if attempt and not is_held(state, container):
        peers = _uploads_of_peers(container, attempt)
        only_always = bool(peers) and attempt.outcome is not Outcome.SUCCEEDED
        state.effects.append(
            Publish(container.id, attempt.id, attempt.uploaded, peers, only_always)
        )


def _uploads_of_peers(container: Container, winner: Attempt) -> tuple[tuple[str, int], ...]:
    """Return the other ranks of the winner's gang that have staged files, each with how many."""
    ranks = container.vote.ballots if container.vote and winner.shape.nodes > 1 else ()
    return tuple((each.id, each.uploaded) for each in ranks if each.uploaded and each is not winner)


def withdraw(state: State, container: Container) -> None:
    """Cancel a held container, and discard its outputs. Jobs that shared it look for another."""
    attempt = state.jobs.publishing.pop(container.id)
    attempt.phase = Phase.ENDED
    state.changes.attempts[attempt.id] = attempt
    state.effects.append(DiscardUploads())
    _end_primary_job(state, container, JobState.CANCELLED, None, jobs.CANCELLED)


def published(state: State, event: Published) -> None:
    """End the container and its jobs, now that publishing has succeeded or failed for good."""
    if (attempt := state.jobs.publishing.pop(event.container, None)) is None:
        return
    container = state.containers[event.container]
    state.jobs.storage_errors.pop(container.id, None)
    attempt.phase = Phase.ENDED
    state.changes.attempts[attempt.id] = attempt
    if event.job:
        state.changes.outputs[event.job] = event.files
    if event.job and not event.error:
        _finish(state, container, attempt, event.job)
    elif failure := job_result(attempt)[1]:
        reason = Reason(attempt.outcome or failure.code, f"{failure.message} {event.error}")
        jobs.finish(state, container, JobState.FAILED, reason, attempt.exit_code)
    else:
        fail_primary_job(state, container, attempt, reuse.not_published(event))


def storage_failed(state: State, event: StorageFailed) -> None:
    """Record the temporary storage error that a publication or a delivery waits on."""
    if event.subject in state.jobs.publishing or event.subject in state.jobs.deliveries:
        if not state.jobs.storage_errors:
            state.log("outputs cannot be published; trying again", "warning", error=event.error)
        state.jobs.storage_errors[event.subject] = event.error


def fail_primary_job(state: State, container: Container, attempt: Attempt, reason: Reason) -> None:
    """Fail only the primary job, whose URLs were at fault. The others look for a new container."""
    _end_primary_job(state, container, JobState.FAILED, attempt.exit_code, reason)


def _end_primary_job(
    state: State, container: Container, final: JobState, exit_code: int | None, reason: Reason
) -> None:
    if not container.sharing:
        jobs.finish(state, container, final, reason, exit_code)
        return
    jobs.close(state, container, final)
    for job, need in container.sharing.needs.items():
        if job == container.primary_job:
            jobs.end(state, job, JobStatus(final, need.priority, state.now, exit_code, reason))
            if final is JobState.FAILED:
                state.log("job failed", job=job, reason=reason.message)
        else:
            need.shared_failures += 1
            reuse.resolve_again(state, job, need)


def _finish(state: State, container: Container, attempt: Attempt, served: str) -> None:
    """End the container and the job `served`. Its other jobs go on to get copies of the outputs."""
    final, reason = job_result(attempt)
    if not container.sharing:
        jobs.finish(state, container, final, reason, attempt.exit_code)
        return
    jobs.close(state, container, final)
    if final is JobState.SUCCEEDED:
        reuse.note_success(state, container.sharing.key)
    else:
        state.log("job failed", job=container.primary_job, reason=reason and reason.message)
    for job, need in container.sharing.needs.items():
        if job == served:
            jobs.end(
                state, job, JobStatus(final, need.priority, state.now, attempt.exit_code, reason)
            )
        else:
            saved = attempt.cost if job != container.primary_job else 0
            reuse.deliver(
                state, job, Delivery(need, container.id, final, attempt.exit_code, reason, saved)
            )
