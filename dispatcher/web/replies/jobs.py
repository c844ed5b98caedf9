"""The replies about jobs and their attempts."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12.

from dispatcher.model.states import JobState, Outcome, Phase
from dispatcher.model.worker import Market
from dispatcher.web.replies.common import Bytes, Dollars, Price, Reason, Seconds, Time


class Accepted(TypedDict):
    """An accepted submission's id, and its jobs' ids in order."""

    submission: str
    ids: Sequence[str]


class Usage(TypedDict):
    """An attempt's peak and mean use of each resource so far, or null where not measured."""

    memory: Bytes | None
    cpus: float | None
    gpu_memory: Bytes | None
    gpus: float | None
    disk: Bytes | None
    mean_memory: Bytes | None
    mean_cpus: float | None
    mean_gpu_memory: Bytes | None
    mean_gpus: float | None
    throttled: Annotated[
        float | None, Field(description="The share of the time that its CPU limit held it back.")
    ]


class Asked(TypedDict):
    """What a job asked for, in the variant that an attempt runs."""

    cpus: float
    memory: Bytes
    disk: Bytes
    gpus: float
    gpu_memory: Bytes


class AttemptSeries(TypedDict):
    """An attempt's usage in each `interval` since it started: mean rates, and peak bytes.

    A point that was not measured is null, and a resource that never was has no points.
    """

    attempt: str
    number: int
    rank: int
    interval: Seconds
    cpus: Sequence[float | None]
    throttled: Sequence[float | None]
    memory: Sequence[Bytes | None]
    disk: Sequence[Bytes | None]
    gpus: Sequence[float | None]
    gpu_memory: Sequence[Bytes | None]


class UsageSeries(TypedDict):
    """The usage over time of those of a job's attempts that have run for some seconds."""

    items: list[AttemptSeries]


class Step(TypedDict):
    """The result of one of a job's `steps`."""

    started_at: Time
    ended_at: Time
    exit_code: int


class Attempt(TypedDict):
    """One try at running a job's container on one worker."""

    id: str
    number: Annotated[int, Field(description="Counts from 1. A gang's ranks share one number.")]
    rank: Annotated[int, Field(description="Its place in its gang, from 0. Otherwise 0.")]
    ended_gang: Annotated[
        bool, Field(description="Whether its end is why this run of its gang did not succeed.")
    ]
    worker: str
    instance_type: str
    variant: str
    asked: Asked
    cpus: float
    memory: Bytes
    gpus: Sequence[str]
    phase: Phase
    assigned_at: Annotated[Time, Field(description="When it was given to its worker.")]
    started_at: Time | None
    exited_at: Annotated[
        Time | None, Field(description="When its program exited, if an upload followed.")
    ]
    last_output_at: Time | None
    ended_at: Time | None
    exit_code: int | None
    outcome: Outcome | None
    message: str | None
    model: str
    projected_runtime: Seconds | None
    late: bool
    outvoted: bool
    usage: Usage | None
    steps: list[Step]


class _Job(TypedDict):
    """The fields that a job has both in a listing and on its own."""

    id: str
    name: str | None
    app: str | None
    user: str
    submission: str
    labels: dict[str, str]
    parameters: dict[str, str] | None
    priority: int
    container: str | None
    reused: bool
    state: JobState
    reason: Reason | None
    exit_code: int | None
    cost: Dollars
    submitted_at: Time
    ended_at: Time | None


class ListedJob(_Job):
    """A job as a listing shows it."""

    attempts: list[Attempt]


class OutputFile(TypedDict):
    """A file that a job has published, or an empty directory if its path ends with a slash."""

    path: str
    url: str
    size: Bytes
    sha256: str
    replaced_by: Annotated[
        str | None, Field(description="The job that has since overwritten the file.")
    ]
    removed: Annotated[
        bool, Field(description="Whether the dispatcher kept the file, and no longer does.")
    ]


class Image(TypedDict):
    """A container image that an attempt ran."""

    name: str
    digest: Annotated[
        str | None, Field(description="The digest in its registry, if it came from one.")
    ]
    id: Annotated[str | None, Field(description="The id in Docker or Podman on the worker.")]


class GivenFile(TypedDict):
    """An input or a checkpoint that an attempt was given."""

    path: str
    url: str | None
    size: Bytes | None
    files: Annotated[int | None, Field(description="The number of files, if this is a directory.")]
    sha256: str | None
    version: Annotated[
        str | None, Field(description="Its version in storage, or a directory's hash.")
    ]


class AttemptOrigins(TypedDict):
    """The fields that `DetailedAttempt` adds to `Attempt`."""

    images: list[Image]
    inputs: list[GivenFile]
    checkpoint: GivenFile | None


class DetailedAttempt(Attempt, AttemptOrigins):
    """An attempt, with exactly which images, inputs and checkpoint it was given."""

    market: Market | None


class Reuse(TypedDict):
    """A job's reuse key, and why the job did or did not reuse an earlier result."""

    key: str | None
    images: Mapping[str, str]
    nearest: str | None
    differs: list[str]
    message: str


class JobDetails(TypedDict):
    """The fields that only the reply for a single job has."""

    cancelled_by: str | None
    rerun_of: str | None
    outputs: list[OutputFile]
    reuse: Reuse | None
    spec: dict[str, Any]


class Job(_Job, JobDetails):
    """A job in full, with its spec, its outputs and what each attempt was given."""

    attempts: list[DetailedAttempt]


class Jobs(TypedDict):
    """One page of jobs. `next` is the following page's cursor, and `total` counts all pages."""

    items: list[ListedJob]
    next: str | None
    total: int
    all_users: Annotated[bool, Field(description="Whether the caller sees every user's jobs.")]


class Counts(TypedDict):
    """The number of selected jobs in each state."""

    queued: int
    running: int
    succeeded: int
    failed: int
    cancelled: int


class Changed(TypedDict):
    """The number of jobs whose priority was changed."""

    changed: int


class Requeued(TypedDict):
    """The number of running jobs that are being stopped, to be queued again."""

    requeued: int


class Cancelled(TypedDict):
    """The number of jobs that were cancelled."""

    cancelled: int


class Released(TypedDict):
    """The number of jobs that were released from a restore's hold."""

    released: int


class RestoredJob(TypedDict):
    """A job that is held after a restore, with the URLs of its outputs."""

    id: str
    user: str
    name: str | None
    outputs: list[str]


class RestoredJobs(TypedDict):
    """The first 1,000 jobs that are held after a restore. `total` counts all of them."""

    items: list[RestoredJob]
    total: int


class Projection(TypedDict):
    """A job's expected runtime and cost as one variant on one instance type."""

    pool: str
    instance_type: str
    variant: str
    spot: bool
    price: Price
    projected_runtime: Seconds | None
    projected_cost: Dollars | None
    basis: str
    samples: float


class Projections(TypedDict):
    """A job's options, best first. `late` is true if all of them would miss its deadline."""

    items: list[Projection]
    late: bool
