"""Builds the API's replies for jobs and attempts, and the parts that other replies share."""

import asyncio
import json
import time
from collections.abc import Mapping, Sequence

from dispatcher import clock
from dispatcher.core.queries import Queries, Reasons, ranks_that_ended_gang
from dispatcher.daemon.leadership import Leadership
from dispatcher.model.records import Attempt, Usage, UsageSeries
from dispatcher.model.shape import WHOLE_GPU, Shape
from dispatcher.model.states import JobState, Reason
from dispatcher.model.units import MILLICPUS, format_time
from dispatcher.model.users import Limits
from dispatcher.store.history import JobRecord
from dispatcher.web import replies
from dispatcher.web.encoding import format_known_time
from dispatcher.web.fairness import current_scope, in_thread

_TIME_SLICE = 0.01
"""The seconds for which views are built before the event loop is yielded to other requests."""
_NO_LEADER = Reason("no_leader", "No daemon leads just now, so nothing starts until one does.")


async def job_views(leadership: Leadership, jobs: Sequence[JobRecord]) -> list[replies.ListedJob]:
    """Return the jobs as a listing shows them, with their current costs and waiting reasons.

    This reads the core, so it runs on the event loop, and yields after each `_TIME_SLICE`.
    """
    attempts = [attempt.id for job in jobs for attempt in job.attempts]
    last_output = await in_thread(leadership.logs.last_outputs, attempts) if attempts else {}
    views: list[replies.ListedJob] = []
    while len(views) < len(jobs):
        if views:
            await asyncio.sleep(0)
        began = time.monotonic()
        now = clock.now()
        queries = leadership.loop.queries if leadership.loop else None
        reasons = queries.reasons(now) if queries else None
        for job in jobs[len(views) :]:
            views.append(
                _job_view(job, reason_of(job, reasons), cost_of(queries, job, now), last_output)
            )
            if time.monotonic() > began + _TIME_SLICE:
                break
        current_scope().charge(time.monotonic() - began)
    return views


def _job_view(
    job: JobRecord, reason: Reason | None, cost: float, last_output: Mapping[str, float]
) -> replies.ListedJob:
    causes = ranks_that_ended_gang(job.attempts)
    return {
        "id": job.id,
        "name": job.name,
        "app": job.app,
        "user": job.user,
        "submission": job.submission,
        "labels": job.labels,
        "parameters": json.loads(job.element) if job.element else None,
        "priority": job.priority,
        "container": job.container,
        "reused": job.reused,
        "state": job.state,
        "reason": reason_view(reason),
        "exit_code": job.exit_code if job.state.final else None,
        "cost": cost,
        "submitted_at": format_known_time(job.submitted_at),
        "ended_at": format_time(job.ended_at),
        "attempts": [
            _attempt_view(each, last_output.get(each.id), each in causes) for each in job.attempts
        ],
    }


def cost_of(queries: Queries | None, job: JobRecord, now: float) -> float:
    """Return a job's cost so far. Running attempts count only on the leader, with `queries`."""
    workers = queries.workers if queries else {}
    running_cost = 0.0
    for attempt in job.attempts:
        if attempt.ended_at is None and attempt.job == job.id and attempt.worker in workers:
            running_cost += attempt.share * workers[attempt.worker].bill(attempt.assigned_at, now)
    return job.cost + running_cost


def reason_of(job: JobRecord, reasons: Reasons | None) -> Reason | None:
    """Return why the job ended or waits. `reasons` is None while no daemon leads."""
    if job.state.final:
        return job.reason
    if reasons is None:
        return _NO_LEADER if job.state is JobState.QUEUED else None
    if job.state is JobState.RUNNING:
        is_late = bool(job.attempts) and job.attempts[-1].late
        return reasons.of_running_job(job.id, job.container, is_late)
    return reasons.of_queued_job(job.id)


def reason_view(reason: Reason | None) -> replies.Reason | None:
    """Return a reason as the API shows it."""
    return {"code": reason.code, "message": reason.message} if reason else None


def counts_view(counts: Mapping[JobState, int]) -> replies.Counts:
    """Return the number of jobs in each state as the API shows it."""
    return {
        "queued": counts[JobState.QUEUED],
        "running": counts[JobState.RUNNING],
        "succeeded": counts[JobState.SUCCEEDED],
        "failed": counts[JobState.FAILED],
        "cancelled": counts[JobState.CANCELLED],
    }


def limits_view(limits: Limits | None) -> replies.Amounts | None:
    """Return a user's or an app's limits as the API shows them."""
    if limits is None:
        return None
    return {"containers": limits.containers, "cpus": limits.cpus, "gpus": limits.gpus}


def _usage_view(usage: Usage) -> replies.Usage:
    return {
        "memory": usage.memory,
        "cpus": usage.cpus,
        "gpu_memory": usage.gpu_memory,
        "gpus": usage.gpus,
        "disk": usage.disk,
        "mean_memory": usage.mean_memory,
        "mean_cpus": usage.mean_cpus,
        "mean_gpu_memory": usage.mean_gpu_memory,
        "mean_gpus": usage.mean_gpus,
        "throttled": usage.throttled,
    }


def series_view(attempt: Attempt, series: UsageSeries) -> replies.AttemptSeries:
    """Return an attempt's usage over time as the API shows it."""
    return {
        "attempt": attempt.id,
        "number": attempt.run,
        "rank": attempt.rank,
        "interval": series.interval,
        "cpus": series.cpus,
        "throttled": series.throttled,
        "memory": series.memory,
        "disk": series.disk,
        "gpus": series.gpus,
        "gpu_memory": series.gpu_memory,
    }


def _asked_view(shape: Shape) -> replies.Asked:
    request = shape.request
    return {
        "cpus": request.millicpus / MILLICPUS,
        "memory": request.memory,
        "disk": shape.disk,
        "gpus": shape.gpu_share / WHOLE_GPU,
        "gpu_memory": shape.gpu.memory * shape.gpu.count if shape.gpu else 0,
    }


def _attempt_view(
    attempt: Attempt, last_output_at: float | None, ended_gang: bool
) -> replies.Attempt:
    return {
        "id": attempt.id,
        "number": attempt.run,
        "rank": attempt.rank,
        "ended_gang": ended_gang,
        "worker": attempt.worker,
        "instance_type": attempt.instance_type,
        "variant": attempt.variant,
        "asked": _asked_view(attempt.shape),
        "cpus": attempt.shape.millicpus / MILLICPUS,
        "memory": attempt.shape.memory,
        "gpus": attempt.gpus,
        "phase": attempt.phase,
        "assigned_at": format_known_time(attempt.assigned_at),
        "started_at": format_time(attempt.started_at),
        "exited_at": format_time(attempt.exited_at),
        "last_output_at": format_time(last_output_at),
        "ended_at": format_time(attempt.ended_at),
        "exit_code": attempt.exit_code,
        "outcome": attempt.outcome,
        "message": attempt.message,
        "model": attempt.model,
        "projected_runtime": attempt.projected,
        "late": attempt.late,
        "outvoted": attempt.outvoted,
        "usage": _usage_view(attempt.usage) if attempt.usage else None,
        "steps": [
            {
                "started_at": format_known_time(step.started_at),
                "ended_at": format_known_time(step.ended_at),
                "exit_code": step.exit_code,
            }
            for step in attempt.steps or ()
        ],
    }
