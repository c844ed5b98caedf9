"""The part of a job's record that is given only for one job: its outputs, and about reuse."""

from datetime import datetime
from typing import Any

from dispatcher.model.data import bare
from dispatcher.model.sameness import Pin
from dispatcher.model.states import JobState
from dispatcher.model.units import format_time
from dispatcher.store import pins
from dispatcher.store.history import History, JobRecord

_MOST_NAMED = 8


def details(history: History, job: JobRecord, across_users: bool) -> dict[str, Any]:
    """Blocks."""
    work = history.work_of_job(job.id)
    declared = {bare(output.path): output for output in work.spec.outputs}
    files = history.ask(pins.outputs_of, job.id) if declared else ()
    spec, due = work.spec.model_dump(exclude_unset=True), work.spec.deadline
    return {
        "outputs": [
            {
                "path": declared[f.output].path_of(f.name),
                "url": f.url,
                "size": f.size,
                "sha256": f.sha256,
            }
            for f in files
        ],
        "reuse": work.pin and _reuse(history, job, work.pin, None if across_users else job.user),
        "spec": spec | {"deadline": format_time(due.timestamp())}
        if isinstance(due, datetime)
        else spec,
    }


def _reuse(history: History, job: JobRecord, pin: Pin, user: str | None) -> dict[str, Any]:
    nearest, differs = None, []
    if job.reused:
        message = f"It reuses container {job.container}, which an identical job asked for first."
    elif pin.problem:
        message = f"It is not reused, since it could not be pinned: {pin.problem}"
    elif not job.container:
        message = "It is pinned, and has no container yet."
    else:
        earlier = history.ask(pins.earlier_of_app, job.id, job.app, user)
        earlier = [each for each in earlier if each[0] != job.container]
        message = "It is not reused: no earlier container of its app asked for reuse."
        if earlier:
            nearest, state, theirs = min(earlier, key=lambda each: len(pin.differences(each[2])))
            differs = pin.differences(theirs)
            message = f"It is not reused: {_obstacle(nearest, state, differs)}."
    about = {"key": pin.key, "images": pin.versions.images}
    return {**about, "nearest": nearest, "differs": differs, "message": message}


def _obstacle(container: str, state: JobState, differs: list[str]) -> str:
    if differs:
        more = f" and {len(differs) - _MOST_NAMED:,} more" * (len(differs) > _MOST_NAMED)
        names = ", ".join(differs[:_MOST_NAMED]) + more
        return f"the nearest earlier container of its app, {container}, differs in {names}"
    if state in (JobState.FAILED, JobState.CANCELLED):
        return f"container {container} was identical, but ended as {state}"
    unshared = "another spot policy, max_runtime, stop_grace or requires, or priority 0"
    if state is JobState.SUCCEEDED:
        gone = "its outputs or logs were changed or gone"
        return f"container {container} was identical, but {gone}, or it still ran with {unshared}"
    return f"container {container} is identical, but has {unshared}"
