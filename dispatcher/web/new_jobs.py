"""Turns the specs of a submission into the event that the core takes, one spec at a time."""

import contextlib
import os
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from functools import partial

from dispatcher import clock
from dispatcher.config.permissions import Permissions
from dispatcher.core.events import NewJob, Submitted
from dispatcher.data import audit
from dispatcher.data.contract import Missing
from dispatcher.data.services import DataServices
from dispatcher.documents.allowance import Allowance, TooLarge
from dispatcher.documents.dependencies import read_dependencies
from dispatcher.documents.jobs import about_job
from dispatcher.documents.outline import Outline
from dispatcher.documents.validate import Invalid
from dispatcher.model import arrays
from dispatcher.model.job_parts import LONGEST_GRACE
from dispatcher.model.snapshots import REFERENCE_PREFIX
from dispatcher.model.spec import JobSpec
from dispatcher.model.units import format_duration
from dispatcher.store.needs import snapshots_in
from dispatcher.web.fairness import in_thread

_BYTES_PER_JOB = 100
_BYTES_PER_LABEL = 150


def why_refused(spec: JobSpec, permissions: Permissions) -> str | None:
    """Return why the user may not submit the spec, or None if they may. Denials are audited."""
    if spec.stop_grace > LONGEST_GRACE:
        return f"stop_grace: must be at most {format_duration(LONGEST_GRACE)}"
    if spec.notify and not permissions.has_targets:
        fix = f"remove it, or ask an admin to add a URL to users.{permissions.user}.notify"
        return f"notify: {permissions.user} has no target for messages; {fix}"
    denial = permissions.refusal(spec) or _denial(spec, permissions)
    if denial:
        audit.denied(permissions.user, denial)
    return denial


def _denial(spec: JobSpec, permissions: Permissions) -> str | None:
    if spec.urgent and not permissions.may_be_urgent:
        fix = f"remove it, or ask an admin to set users.{permissions.user}.urgent"
        return f"urgent: {permissions.user} may not submit urgent jobs; {fix}"
    return permissions.denial(spec)


def rerun_denial(job: NewJob, permissions: Permissions) -> str | None:
    """Return why the user may not rerun the job, or None if they may. Denials are audited.

    Only the first job of an array is checked here. The others are checked when they start.
    """
    if permissions.is_admin:
        return None
    spec = JobSpec.from_stored(job.spec)
    if job.elements:
        spec = spec.filled(job.elements[0])
    denial = _denial(spec, permissions)
    if denial:
        audit.denied(permissions.user, denial)
    return denial


def submission_event(
    permissions: Permissions, specs: Iterable[JobSpec], total: int, allowance: Allowance
) -> Submitted:
    """Check the specs, work out their dependencies, and return the event that submits them.

    `total` is the number of specs, for messages. Raises `Invalid`, or `TooLarge` when the allowance
    runs out.
    """
    now = clock.now()
    jobs: list[NewJob] = []
    outlines: list[Outline] = []
    for index, spec in enumerate(specs):
        if problem := why_refused(spec, permissions):
            raise Invalid(about_job(index, total, problem))
        job = NewJob.of(spec, None, now, permissions.user)
        jobs.append(job)
        allowance.keep(stored_size(job))
        outlines.append(Outline.of(spec))
    graph = read_dependencies(outlines, partial(_real_path, allowance), allowance)
    for index, gate in enumerate(graph.gate_of):
        if gate is not None:
            jobs[index] = replace(jobs[index], gate=gate)
    return Submitted(permissions.user, jobs, gates=graph.gates, after_any=graph.after_any)


@contextlib.asynccontextmanager
async def holding_kept_files(
    data_services: DataServices, request: Submitted
) -> AsyncIterator[None]:
    """Check that the jobs' uploads are there, and let none of their users' files go meanwhile.

    Once the jobs are committed, what they need is spared for as long as they are unfinished.
    """
    readers = [
        job
        for job in request.jobs
        if REFERENCE_PREFIX in job.spec or job.gate is not None or job.reruns
    ]
    async with data_services.collector.paused_for({job.shape.user for job in readers}):
        if with_uploads := [job for job in readers if REFERENCE_PREFIX in job.spec]:
            await in_thread(_claim_snapshots, data_services, with_uploads)
        yield


def _claim_snapshots(data_services: DataServices, jobs: Iterable[NewJob]) -> None:
    by_user: dict[str, set[str]] = {}
    for job in jobs:
        by_user.setdefault(job.shape.user, set()).update(snapshots_in(job.spec))
    try:
        for user, ids in by_user.items():
            data_services.snapshots.claim(user, ids)
    except Missing as error:
        raise Invalid(str(error)) from None


def _real_path(allowance: Allowance, path: str) -> str:
    """Resolve symbolic links, or send a light read off the event loop by raising `TooLarge`."""
    if allowance.is_light:
        raise TooLarge("a file system may be slow to answer")
    return os.path.realpath(path)


def stored_size(job: NewJob) -> int:
    """Estimate the bytes that a job, or all the jobs of an array, take to store.

    Each job of an array has its own name, shape and parameters, and its own copy of the labels that
    have placeholders. The other labels are stored once.
    """
    shapes = job.shape, *job.shape.variants
    per_job = _BYTES_PER_JOB + len(job.name or "") + sum(len(str(s.traits)) for s in shapes)
    size = len(job.spec)
    filled_labels = 0
    for key, value in job.labels.items():
        label = _BYTES_PER_LABEL + 2 * (len(key) + len(value))
        if job.elements and "{{" in value:
            grown = max(0, arrays.filled_size(value, job.elements[-1]) - len(value))
            filled_labels += label + 2 * grown
        else:
            size += label - _BYTES_PER_LABEL
    return size + job.count * (per_job + filled_labels)
