"""What the core asks to have done, once its changes are committed.

Each effect can be derived from stored state, and is harmless to repeat.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from dispatcher.model.worker import PendingLaunch
from drivers.contract import Endpoint, Offer


@dataclass(frozen=True, slots=True)
class ListOffers:
    """Ask a pool's driver for its offers.

    The answer is `OffersListed`, with the same `asked_at`.
    """

    pool: str
    asked_at: float


@dataclass(frozen=True, slots=True)
class ListInstances:
    """Ask a driver for its instances. The answer is `InstancesListed`, with the same `asked_at`."""

    pool: str
    asked_at: float


@dataclass(frozen=True, slots=True)
class LaunchInstances:
    """Make a launch call. The answer is `Launched`."""

    launch: PendingLaunch

    @property
    def pool(self) -> str:
        """The name of the pool whose driver is called."""
        return self.launch.pool


@dataclass(frozen=True, slots=True)
class TerminateInstances:
    """Ask a pool's driver to terminate instances. Only a later listing confirms their end."""

    pool: str
    instances: Sequence[str]


@dataclass(frozen=True, slots=True)
class ReadConsole:
    """Fetch the console output of an instance that failed to boot. The answer is `ConsoleRead`."""

    pool: str
    worker: str
    instance: str


@dataclass(frozen=True, slots=True)
class Connect:
    """Keep a link to this worker, reconnecting as needed, until told to disconnect."""

    worker: str
    pool: str
    endpoint: Endpoint
    offer: Offer
    launch: str
    host_key: str | None
    orphan_timeout: float
    """The worker must hear from the daemon more often than this many seconds."""


@dataclass(frozen=True, slots=True)
class Disconnect:
    """Close the link to this worker, and stop reconnecting."""

    worker: str


@dataclass(frozen=True, slots=True)
class Gang:
    """A rank's place among the attempts that run a job on several nodes."""

    id: str
    """The id of rank 0's attempt, which is new for each run."""
    rank: int
    workers: tuple[str, ...]
    """The workers of all the ranks, in order."""


@dataclass(frozen=True, slots=True)
class StartAttempt:
    """Have a worker start an attempt. The daemon adds the job's spec, which the core lacks."""

    worker: str
    attempt: str
    container: str
    number: int
    variant: str
    millicpus: int
    memory: int
    disk: int
    gpus: tuple[str, ...]
    engine: str | None
    max_runtime: float | None
    log_size: int
    gang: Gang | None = None
    again: bool = False
    """Whether the worker may have been sent this before, on a link that has since broken."""


@dataclass(frozen=True, slots=True)
class FollowAttempt:
    """Collect the logs and the result of an attempt that the worker already has."""

    worker: str
    attempt: str
    logs: bool = True


@dataclass(frozen=True, slots=True)
class StopAttempt:
    """Have a worker stop an attempt. The worker then reports the attempt's end as usual."""

    worker: str
    attempt: str
    keep_outputs: bool = False


@dataclass(frozen=True, slots=True)
class ForgetAttempt:
    """Have a worker kill and delete an attempt whose result is committed or unwanted."""

    worker: str
    attempt: str


@dataclass(frozen=True, slots=True)
class SetHold:
    """Tell a worker whether it is held. A held worker does not power itself off."""

    worker: str
    held: bool


@dataclass(frozen=True, slots=True)
class SetExpiry:
    """Tell a worker when it expires, and how many seconds before then its jobs must be dead."""

    worker: str
    at: float
    saving_time: float


@dataclass(frozen=True, slots=True)
class Measure:
    """Have a worker measure its hardware again. The answer is `Measured`."""

    worker: str
    retest: bool = False
    """Whether the agent first forgets the faults that it remembers."""


@dataclass(frozen=True, slots=True)
class Resolve:
    """Look up what must be known of a job that is ready, before it gets a container."""

    job: str
    queue_key: int = field(default=0, compare=False)
    """A number that jobs of equal shape and priority share. Parties take turns at lookups."""
    reuse: bool = True
    """Whether to pin the job, unless it is pinned, and look for an identical success."""
    measure: bool = False
    """Whether to measure its inputs."""
    also_free: bool = False
    """Whether to measure even those that cost nothing to read, as right-sizing needs."""
    cache_keys: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True, slots=True)
class Publish:
    """Move a winning attempt's uploads to their destinations. The answer is `Published`."""

    container: str
    attempt: str
    files: int
    peers: tuple[tuple[str, int], ...] = ()
    """The other attempts of its gang whose uploads go with its own, each with how many."""
    only_always: bool = False
    """Whether the gang has failed, so that only outputs with `when: always` are published."""


@dataclass(frozen=True, slots=True)
class Deliver:
    """Copy the outputs of a job's container to the job's own destinations."""

    job: str
    container: str


@dataclass(frozen=True, slots=True)
class DiscardUploads:
    """Delete the uploads of attempts that have ended without being published."""


Level = Literal["info", "warning", "error"]


@dataclass(frozen=True, slots=True)
class LogEvent:
    """An entry for the daemon's log, which the metrics also count."""

    event: str
    level: Level
    fields: Mapping[str, Any]


AgentCommand = (
    StartAttempt | FollowAttempt | StopAttempt | ForgetAttempt | SetHold | SetExpiry | Measure
)
DriverCall = ListOffers | ListInstances | LaunchInstances | TerminateInstances | ReadConsole
StorageCall = Resolve | Publish | Deliver | DiscardUploads
Action = AgentCommand | DriverCall | StorageCall | Connect | Disconnect
Effect = Action | LogEvent
