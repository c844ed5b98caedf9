"""Takes a submission in: ids for its jobs, and for each a container, or a place behind others."""

from collections.abc import Iterator, Sequence

from dispatcher.core import dependencies, reuse
from dispatcher.core.changes import Submission
from dispatcher.core.events import NewJob, Refused, Submitted
from dispatcher.core.state import State
from dispatcher.model.records import Gate, Need
from dispatcher.model.shape import Shape


class Impossible(Refused):
    """No pool could run the job at `index` of a submission."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


class Stale(Refused):
    """A job that it waits for has ended since the sender looked. Look again, and send it again."""


def submit(state: State, request: Submitted) -> Submission:
    """The answer is complete once the core's chores are done."""
    possible: set[Shape] = set()
    for index, job in enumerate(request.jobs):
        if job.shape not in possible:
            if not state.menu.types_for(job.shape) and _menu_is_known(state, job.shape):
                raise Impossible(index, state.menu.refusal(job.shape))
            if state.rules.user(job.shape.user).budget and not state.rules.max_runtime(job.shape):
                problem = f"max_runtime is required, since {job.shape.user} has a budget"
                raise Impossible(index, f"{problem}; add one such as max_runtime: 6h")
            possible.add(job.shape)
    for id in request.earlier:
        if not (request.earlier[id].final or state.is_unfinished(id)):
            raise Stale(f"job {id} has just ended")
    total = sum(job.count for job in request.jobs)
    ids = state.new_ids("j", total)
    submission = Submission(state.new_id("s"), request, ids, [], {}, state.now)
    state.changes.submissions.append(submission)
    state.chores.append(_admit(state, submission))
    state.notice("jobs submitted", submission=submission.id, jobs=total, user=request.user)
    return submission


def _menu_is_known(state: State, shape: Shape) -> bool:
    """Until a pool has listed its offers, its config speaks for it, but not for the spot market."""
    return all(
        state.pools[name].offers is not None or (pool.instance_types and shape.spot != "only")
        for name, pool in state.rules.pools.items()
    )


def _admit(state: State, submission: Submission) -> Iterator[None]:
    request, ids = submission.request, iter(submission.jobs)
    gates: dict[int | None, Gate] = {}
    for number, parents in enumerate(request.gates):
        gates[number] = Gate({})
        submission.parents[number] = named = _ids_of(parents, submission.jobs)
        for parent in named:
            dependencies.await_job(state, gates[number], parent)
            yield
    for job in request.jobs:
        for _ in range(job.count):
            submission.containers.append(_admit_one(state, next(ids), job, gates.get(job.gate)))
            yield
    # Those that had ended already now do so again, for the sake of the new jobs alone.
    state.ended_jobs += [(id, ended) for id, ended in request.earlier.items() if ended.final]


def _ids_of(parents: Sequence[int | str], own: Sequence[str]) -> list[str]:
    return [own[parent] if isinstance(parent, int) else parent for parent in parents]


def _admit_one(state: State, id: str, job: NewJob, gate: Gate | None) -> str | None:
    need = Need(job.shape, job.priority, job.retries, job.wants, job.reuse)
    if gate is None:
        return reuse.ready(state, id, need)
    dependencies.block(state, id, need, gate)
    return None
