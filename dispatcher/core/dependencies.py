"""Jobs that wait for other jobs. Each gets its container only when all of those have succeeded."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from dispatcher.core import jobs
from dispatcher.core.changes import JobStatus
from dispatcher.core.state import State
from dispatcher.model.records import Blocked, Gate
from dispatcher.model.states import JobState, Reason
from dispatcher.model.units import count


def await_job(state: State, gate: Gate, parent: str) -> None:
    gate.parents[parent] = None
    state.gates_after.setdefault(parent, []).append(gate)


def block(state: State, job: str, blocked: Blocked) -> None:
    state.blocked[job] = blocked
    blocked.gate.jobs.append(job)


def follow(state: State) -> Iterator[None]:
    """Passes on the ends of jobs. A cancellation is an end too, and so travels down the chain."""
    while state.ended_jobs:
        parent, ending = state.ended_jobs.pop()
        for gate in state.gates_after.pop(parent, ()):
            del gate.parents[parent]
            if ending is not JobState.SUCCEEDED:
                how = "failed" if ending is JobState.FAILED else "was cancelled"
                reason = Reason("dependency_failed", f"It waited for job {parent}, which {how}.")
                yield from map(partial(cancel, state, reason=reason), _open(state, gate))
            elif not gate.parents:
                yield from map(partial(_release, state), _open(state, gate))
        yield


def _open(state: State, gate: Gate) -> Iterator[str]:
    waiting, gate.jobs = gate.jobs, []
    return (job for job in waiting if job in state.blocked)


def _release(state: State, job: str) -> None:
    blocked = state.blocked.pop(job)
    container = jobs.bind(state, job, blocked.shape, blocked.priority, blocked.retries)
    state.changes.bindings[job] = container


def cancel(state: State, job: str, reason: Reason) -> None:
    priority = state.blocked.pop(job).priority
    state.changes.jobs[job] = JobStatus(JobState.CANCELLED, priority, state.now, None, reason)
    if job in state.gates_after:
        state.ended_jobs.append((job, JobState.CANCELLED))


def reprioritise(state: State, job: str, priority: int) -> None:
    state.blocked[job].priority = priority
    state.changes.jobs[job] = JobStatus(JobState.QUEUED, priority)


def why(blocked: Blocked) -> Reason:
    parents = blocked.gate.parents
    named = ", ".join(islice(parents, 3)) + (" and others" if len(parents) > 3 else "")
    return Reason("after", f"It waits for {count(len(parents), 'job')} to succeed: {named}.")
