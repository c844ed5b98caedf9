"""The summary, query, body and status of each route of the API, for its OpenAPI document."""

from dataclasses import dataclass

from aiohttp.typedefs import Handler
from pydantic import BaseModel

from dispatcher.model.spec import JobChange, JobSpec
from dispatcher.web import (
    apps,
    available,
    costs,
    downloads,
    dry_runs,
    health,
    jobs,
    kept_files,
    logs,
    notifications,
    pools,
    reloads,
    restores,
    shells,
    submissions,
    summary,
    sweeps,
    tunnels,
    uploads,
    usage_report,
    users,
    workers,
)
from dispatcher.web.requests import BulkQuery, RangeQuery, SelectionQuery


@dataclass(frozen=True, slots=True)
class Operation:
    """The description of one handler. Its JSON reply's type comes from its return annotation."""

    summary: str
    query: type[BaseModel] | None = None
    body: type[BaseModel] | None = None
    status: int = 200
    media: str | None = None
    """The media type of a reply that is not JSON."""


_TEXT = "text/plain"
_CSV = "text/csv"

OPERATIONS: dict[Handler, Operation] = {
    health.health: Operation("Check that the daemon's main loop is running", media=_TEXT),
    health.readiness: Operation("Check that jobs would be accepted", media=_TEXT),
    health.metrics: Operation("Get metrics for Prometheus", media=_TEXT),
    summary.get_caller: Operation("Get the token's user and role"),
    summary.get_summary: Operation("Summarise the queue, the fleet and why work waits"),
    summary.get_samples: Operation("Get the summary's numbers over time", summary.SamplesQuery),
    submissions.submit_jobs: Operation(
        "Submit one job or a list, all or nothing", body=JobSpec, status=201
    ),
    submissions.rerun_jobs: Operation(
        "Submit finished jobs again", submissions.RerunQuery, status=201
    ),
    jobs.list_jobs: Operation("List jobs", jobs.ListQuery),
    jobs.count_jobs: Operation("Count jobs by state", RangeQuery),
    sweeps.list_groups: Operation("List jobs, with each sweep as one row", sweeps.GroupsQuery),
    sweeps.get_sweep: Operation("Get a job's sweep, with its jobs sorted", sweeps.SweepQuery),
    jobs.get_workload: Operation(
        "Export finished jobs as a workload to simulate", SelectionQuery, media=_CSV
    ),
    jobs.cancel_jobs: Operation("Cancel a selection of jobs", jobs.CancelQuery),
    jobs.get_job: Operation("Get a job, at once or when it has ended", jobs.JobQuery),
    jobs.get_projections: Operation("List a job's variants and instance types, best first"),
    jobs.get_usage_series: Operation("Get what a job's attempts have used over time"),
    jobs.change_job: Operation("Change a job's priority", body=JobChange),
    jobs.change_jobs: Operation(
        "Change the priority of a selection's queued jobs",
        BulkQuery,
        JobChange,
    ),
    jobs.requeue_jobs: Operation("Stop running jobs, and queue them again", BulkQuery),
    jobs.cancel_job: Operation("Cancel a job"),
    restores.list_restored: Operation("List the jobs that are held after a restore"),
    restores.release_jobs: Operation(
        "Release a selection of the jobs that are held after a restore", SelectionQuery
    ),
    logs.get_logs: Operation(
        "Get an attempt's stdout or stderr", logs.LogQuery, media="application/octet-stream"
    ),
    logs.get_log_page: Operation("Get one page of a log", logs.LogPageQuery),
    logs.link_to_log: Operation("Get a short-lived link to a log", logs.LogChoice),
    uploads.begin_snapshot: Operation("Store a manifest, and list the chunks that it lacks"),
    uploads.store_chunks: Operation("Store a pack of chunks"),
    uploads.complete_snapshot: Operation("Add the uploaded chunks to a snapshot"),
    downloads.list_job_files: Operation("List a job's outputs", downloads.FilesQuery),
    downloads.download_job_file: Operation(
        "Download one of a job's files", downloads.DownloadQuery, media="application/octet-stream"
    ),
    downloads.link_to_job_file: Operation("Get a short-lived link to one of a job's files"),
    kept_files.get_kept_files: Operation("Get how much is kept for a user", kept_files.UserQuery),
    kept_files.remove_kept_files: Operation(
        "Delete the kept outputs and checkpoints of a selection of jobs", SelectionQuery
    ),
    kept_files.prune_uploads: Operation(
        "Delete the uploads that no unfinished job needs", kept_files.UserQuery
    ),
    shells.exec_in_job: Operation(
        "Run a command in a running job, over a WebSocket", shells.ExecQuery, status=101
    ),
    tunnels.attach_to_job: Operation("Attach to a running job, over a WebSocket", status=101),
    tunnels.forward_to_job: Operation("Reach a running job's port, over a WebSocket", status=101),
    shells.ssh_to_worker: Operation("Open a shell on a worker, over a WebSocket", status=101),
    workers.list_workers: Operation("List workers", workers.WorkersQuery),
    workers.get_worker: Operation("Get a worker"),
    workers.command_worker: Operation(
        "Drain, hold, resume, terminate or retest a worker", workers.CommandQuery
    ),
    pools.list_pools: Operation("List pools"),
    pools.command_pools: Operation("Pause, resume or reset one pool, or all pools"),
    apps.list_apps: Operation("List apps, with their learned speeds and costs"),
    users.list_users: Operation("List users, with their limits, use and spending"),
    notifications.send_test_message: Operation("Send a test message to a user's targets"),
    available.get_available: Operation("List what is free, and what can be launched"),
    dry_runs.dry_run: Operation("Forecast the types, wait and cost of jobs", body=JobSpec),
    reloads.reload_config: Operation("Reload the config of the daemon that answers"),
    costs.report_cost: Operation("Report costs", costs.CostQuery, media=_CSV),
    usage_report.report_usage: Operation(
        "Report what jobs asked for, used and wasted", usage_report.UsageQuery, media=_CSV
    ),
}
