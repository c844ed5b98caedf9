"""Says why jobs wait. Callers outside the core get this through `Queries.reasons`."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dispatcher.core import (
    dependencies,
    publishing,
    restore_holds,
)
from dispatcher.core.inputs import inputs_at
from dispatcher.core.state import State
from dispatcher.model.records import Container
from dispatcher.model.states import JobState, Outcome, Reason, StopReason
from dispatcher.planner import (
    HELD,
    LATE,
    NO_GRANT,
    STARTING,
)


class Waiting(NamedTuple):
    """The containers that wait for one reason, in the words of one of their jobs."""

    code: str
    containers: int
    job: str | None
    message: str


class Reasons:
    """Says why unfinished jobs wait, at one moment."""

    def __init__(self, state: State, now: float) -> None:
        self._state = state
        self._explainer = state.planner.explainer(inputs_at(state, now))

    def of_container(self, container: Container) -> Reason:
        """Return why a container of the queue has not started."""
        return self._explainer.why(container)

    def of_queued_job(self, job: str) -> Reason:
        """Return why a job that the store has as queued has not started."""
        jobs = self._state.jobs
        if job in jobs.restore_holds:
            return restore_holds.RESTORED
        if denial := jobs.denials.get(job):
            return denial
        if need := jobs.unbound.get(job):
            return dependencies.waiting_reason(need)
        container = jobs.container_of.get(job)
        if container and container.state is JobState.QUEUED:
            return self.of_container(container)
        return STARTING

    def of_running_job(self, job: str, container_id: str | None, is_late: bool) -> Reason | None:
        """Return what a running job waits for, or else whether its attempt `is_late`."""
        container, errors = self._state.jobs.container_of.get(job), self._state.jobs.storage_errors
        if container and publishing.is_held(self._state, container):
            return restore_holds.RESTORED
        if error := errors.get(job) or errors.get(container_id or ""):
            return Reason("publishing", f"Its outputs wait for their store. {error}")
        if container and container.vote and container.vote.short:
            waiting = self.of_container(container)
            return Reason(waiting.code, f"Its next replica waits. {waiting.message}")
        if container and any(each.stop_reason is StopReason.CLOSED for each in container.wanted):
            return Reason("stopping", "It is cancelled, and ends once its outputs are stored.")
        stopped = (each for each in (container.wanted if container else ()) if each.stop_reason)
        if why := next((each.message for each in stopped if not each.outcome), None):
            return Reason("stopping", f"{why} The job carries on once this attempt has ended.")
        if container and container.wanted and (warning := container.wanted[0].idle_warning):
            return Reason("idle", warning)
        flagged = (each.gpu_idle for each in (container.wanted if container else ()))
        if flag := next(filter(None, flagged), None):
            return Reason(Outcome.GPU_IDLE, flag)
        return Reason("late", LATE) if is_late else None

    def counts(self) -> Mapping[str, int]:
        """Return how many containers wait for each reason code."""
        return self._explainer.counts()

    def by_user(self, code: str) -> dict[str, Reason]:
        """Return the reason of one container of each user who has any that waits for this code."""
        examples = self._explainer.examples_by_user(code)
        return {user: self.of_container(container) for user, container in examples.items()}

    def summary(self) -> list[Waiting]:
        """Return why containers and unbound jobs wait, the commonest reason first."""
        jobs = self._state.jobs
        examples: dict[str, tuple[str | None, str]] = {
            HELD.code: (None, HELD.message),
            NO_GRANT.code: (next(iter(jobs.denials), None), NO_GRANT.message),
        }
        for code, container in self._explainer.examples().items():
            examples[code] = container.primary_job, self.of_container(container).message
        counts = self._explainer.counts()
        for alike in self._unbound_by_reason():
            reason = self.of_queued_job(alike[0])
            counts[reason.code] += len(alike)
            examples[reason.code] = alike[0], reason.message
        return [Waiting(code, n, *examples[code]) for code, n in counts.most_common() if n]

    def _unbound_by_reason(self) -> Iterator[list[str]]:
        """Yield the jobs that have no container, in lists whose jobs share a reason code."""
        jobs = self._state.jobs
        restored: list[str] = []
        denied: list[str] = []
        gated: list[str] = []
        resolving: list[str] = []
        held: list[str] = []
        for job, need in jobs.unbound.items():
            if job in jobs.restore_holds:
                restored.append(job)
            elif job in jobs.denials:
                denied.append(job)
            elif need.gate is not None:
                gated.append(job)
            elif need.priority:
                resolving.append(job)
            else:
                held.append(job)
        return filter(None, (restored, denied, gated, resolving, held))
