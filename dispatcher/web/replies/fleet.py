"""The replies about workers and pools."""

from collections.abc import Sequence

from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12.

from dispatcher.model.states import WorkerMode, WorkerState
from dispatcher.web.replies.common import Bytes, Dollars, Price, Reason, Time


class Gpu(TypedDict):
    """One GPU of a worker. `given` is the share of it that attempts hold."""

    uuid: str
    model: str | None
    memory: Bytes | None
    capability: str | None
    stack: str
    target: str | None
    healthy: bool
    fault: str | None
    quarantined: bool
    busy: str | None
    given: float
    utilisation: float | None
    memory_used: Bytes | None


class Bar(TypedDict):
    """Work that a worker is barred from for a time. With no variant, it covers every app."""

    user: str | None
    app: str | None
    variant: str | None
    until: Time
    reason: str


class IdleGpuJob(TypedDict):
    """A running job whose GPUs do nothing."""

    job: str
    user: str
    message: str


class ListedWorker(TypedDict):
    """A worker as a listing shows it. `cpus_given` and `memory_given` are held by attempts.

    `queued` is true while its allocation waits in a batch scheduler's queue.
    """

    id: str
    pool: str
    instance: str | None
    address: str | None
    image: str | None
    instance_type: str
    zone: str | None
    state: WorkerState
    mode: WorkerMode
    reason: Reason | None
    mode_reason: Reason | None
    spot: bool
    price: Price
    cost: Dollars
    launched_at: Time
    ready_at: Time | None
    expires_at: Time | None
    gone_at: Time | None
    queued: bool
    resting_until: Time | None
    running: int
    cpus: float
    memory: Bytes
    disk: Bytes | None
    cpus_given: float
    memory_given: Bytes
    engines: Sequence[str] | None
    cuda: str | None
    driver_version: str | None
    gpu_fault: str | None
    warnings: list[str]
    gpus: list[Gpu]
    cpu_model: str | None
    reliable: bool
    trusted: bool
    barred: list[Bar]
    idle_gpu_jobs: list[IdleGpuJob]


class Worker(ListedWorker):
    """A worker, with its instance's console output if that was saved."""

    console: str | None


class Workers(TypedDict):
    """The workers, in the order of their ids."""

    items: list[ListedWorker]


class Block(Reason):
    """A reason for which some of a pool's launches are suspended, and until when."""

    until: Time


class Pool(TypedDict):
    """A pool's state. `reason` says why it may launch nothing, if that is so."""

    name: str
    driver: str
    paused: bool
    reason: Reason | None
    network_suspect: bool
    workers: int
    min_workers: int
    max_workers: int
    hourly_cost: Price
    foreign_instances: list[str]
    blocks: list[Block]


class Pools(TypedDict):
    """The pools that were listed or commanded."""

    items: list[Pool]
