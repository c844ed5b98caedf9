"""The fields that only the reply for a single job has: its inputs, its outputs and its reuse."""

from datetime import datetime

from dispatcher.data.kept import removed_urls
from dispatcher.model.data import Origin, bare, is_kept
from dispatcher.model.reuse_key import Pin
from dispatcher.model.states import JobState
from dispatcher.model.units import format_time
from dispatcher.store import origins, pins, publications
from dispatcher.store.history import History, JobRecord
from dispatcher.web import replies

_MAX_DIFFERENCES_NAMED = 8


def details(history: History, job: JobRecord, across_users: bool) -> replies.JobDetails:
    """Return a job's outputs, spec and reuse. This reads the store, so call it in a thread."""
    work = history.work_of_job(job.id)
    declared = {bare(output.path): output for output in work.spec.outputs}
    files = history.ask(pins.outputs_of, job.id) if declared else ()
    replacers = history.ask(publications.replacers, job.id, files) if files else {}
    removed = removed_urls(history, files)
    spec = work.spec.model_dump(exclude_unset=True)
    for written in (*spec.get("outputs", ()), spec.get("checkpoint") or {}):
        if is_kept(written.get("url", "")):  # The job was submitted without it.
            del written["url"]
    if isinstance(work.spec.deadline, datetime):
        spec["deadline"] = format_time(work.spec.deadline.timestamp())
    reuse = None
    if work.pin:
        reuse = _reuse(history, job, work.pin, user=None if across_users else job.user)
    return {
        "outputs": [
            {
                "path": declared[f.output].path_of(f.name) + ("/" if f.is_directory else ""),
                "url": f.url,
                "size": f.size,
                "sha256": f.sha256,
                "replaced_by": replacers.get(f.url),
                "removed": f.url in removed,
            }
            for f in files
        ],
        "cancelled_by": job.cancelled_by,
        "rerun_of": job.rerun_of,
        "reuse": reuse,
        "spec": spec,
    }


def origins_by_attempt(history: History, job: JobRecord) -> dict[str, replies.AttemptOrigins]:
    """Return each attempt's images, inputs and checkpoint, by id. Call this in a thread.

    An attempt of a shared container that another job pays for read from that job's URLs, which are
    left out.
    """
    ids = [attempt.id for attempt in job.attempts]
    found = history.ask(origins.of_attempts, ids) if ids else {}

    def view(given: list[Origin], is_own: bool) -> replies.AttemptOrigins:
        images = (each for each in given if each.kind == "image")
        checkpoints = (_file(each, is_own) for each in given if each.kind == "checkpoint")
        return {
            "images": [{"name": i.name, "digest": i.digest, "id": i.version} for i in images],
            "inputs": [_file(each, is_own) for each in given if each.kind == "input"],
            "checkpoint": next(checkpoints, None),
        }

    return {each.id: view(found.get(each.id, []), each.job == job.id) for each in job.attempts}


def _file(origin: Origin, with_url: bool) -> replies.GivenFile:
    return {
        "path": origin.name,
        "url": origin.url if with_url else None,
        "size": origin.size,
        "files": origin.files,
        "sha256": origin.digest,
        "version": origin.version,
    }


def _reuse(history: History, job: JobRecord, pin: Pin, user: str | None) -> replies.Reuse:
    """Explain whether the job reused a result, and if not, how the nearest candidate differs."""

    def name(container: str) -> str:
        """Name a container by its job, unless that is another user's or is no longer kept."""
        own = history.ask(pins.primary_job, container, job.user)
        return f"job {own}" if own else f"container {container}"

    nearest = None
    differs: list[str] = []
    if job.reused and job.container:
        shares = "reuses the result" if job.state is JobState.SUCCEEDED else "shares the run"
        message = f"It {shares} of {name(job.container)}, which is identical."
    elif pin.problem:
        message = f"It is not reused, since it could not be pinned: {pin.problem}"
    elif not job.container:
        message = "It is pinned, and has no container yet."
    else:
        earlier = history.ask(pins.earlier_of_app, job.id, job.app, user)
        earlier = [each for each in earlier if each[0] != job.container]
        earlier = [each for each in earlier if each[2].versions.owner in (None, job.user)]
        message = "It is not reused: no earlier run of its app asked for reuse."
        if earlier:
            nearest, state, nearest_pin = min(
                earlier, key=lambda each: len(pin.differences(each[2]))
            )
            differs = pin.differences(nearest_pin)
            message = f"It is not reused: {_why_not_reused(name(nearest), state, differs)}."
    return {
        "key": pin.key,
        "images": pin.versions.images,
        "nearest": nearest,
        "differs": differs,
        "message": message,
    }


def _why_not_reused(other: str, state: JobState, differs: list[str]) -> str:
    if differs:
        names = ", ".join(differs[:_MAX_DIFFERENCES_NAMED])
        if len(differs) > _MAX_DIFFERENCES_NAMED:
            names += f" and {len(differs) - _MAX_DIFFERENCES_NAMED:,} more"
        return f"the nearest earlier run of its app, {other}, differs in {names}"
    if state in (JobState.FAILED, JobState.CANCELLED):
        return f"{other} was identical, but ended as {state}"
    unshared = (
        "another spot policy, max_runtime, gpu_idle_timeout, stop_grace or requires, or priority 0"
    )
    if state is JobState.SUCCEEDED:
        gone = "its outputs or logs were changed or gone"
        return f"{other} was identical, but {gone}, or it still ran with {unshared}"
    return f"{other} is identical, but has {unshared}"
