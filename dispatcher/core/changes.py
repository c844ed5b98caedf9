"""What passes between the core and the store: the changes to commit, and the state to load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dispatcher.core.events import Submitted
from dispatcher.estimate.apps import AppHistory
from dispatcher.estimate.needs import Needs
from dispatcher.model.data import Origin, OutputFile
from dispatcher.model.hardware import Measurement
from dispatcher.model.money import Charge
from dispatcher.model.records import Attempt, Container, Delivery, Gate, Need, UsageSeries
from dispatcher.model.reuse_key import Pin
from dispatcher.model.states import JobState, Reason
from dispatcher.model.users import Account
from dispatcher.model.worker import PendingLaunch, Worker


@dataclass(frozen=True, slots=True)
class Submission:
    """An accepted request. `jobs` and `containers` are ids, in the order of its jobs."""

    id: str
    request: Submitted
    jobs: Sequence[str]
    containers: list[str | None]
    parents: dict[int, Sequence[str]]
    """The ids of the jobs that each gate waits for, by the gate's number."""
    at: float


@dataclass(frozen=True, slots=True)
class JobStatus:
    """The part of a job's record that changes after its submission."""

    state: JobState
    priority: int
    ended_at: float | None = None
    exit_code: int | None = None
    reason: Reason | None = None


@dataclass(slots=True)
class Changes:
    """All that the store must commit after one batch of events.

    The records are the core's own and not copies, so the core must not run again until they are
    committed.
    """

    submissions: list[Submission] = field(default_factory=list)
    jobs: dict[str, JobStatus] = field(default_factory=dict)
    bindings: dict[str, str | None] = field(default_factory=dict)
    """The container that each job was newly bound to, or None if it must look for another."""
    pins: dict[str, Pin] = field(default_factory=dict)
    outputs: dict[str, Sequence[OutputFile]] = field(default_factory=dict)
    cancelled_by: dict[str, str] = field(default_factory=dict)
    restore_holds: dict[str, int | None] = field(default_factory=dict)
    """The priority that each held job gets back. None removes the hold."""
    origins: dict[tuple[str, int], Origin] = field(default_factory=dict)
    """What attempts were given, by attempt and position."""
    usage_series: dict[str, UsageSeries] = field(default_factory=dict)
    containers: dict[str, Container] = field(default_factory=dict)
    attempts: dict[str, Attempt] = field(default_factory=dict)
    workers: dict[str, Worker] = field(default_factory=dict)
    launches: dict[str, PendingLaunch | None] = field(default_factory=dict)
    """The pending launches, by token. None removes the launch."""
    measurements: Sequence[Measurement] | None = None
    """All remembered measurements, or None if none has changed."""
    paused: frozenset[str] | None = None
    """All paused pools, or None if that has not changed."""
    apps: dict[str, AppHistory] = field(default_factory=dict)
    needs: dict[str, Needs | None] = field(default_factory=dict)
    """What each kind of right-sized job has needed. None forgets the kind."""
    quarantine: dict[str, str | None] = field(default_factory=dict)
    """Each quarantined GPU's fault, by UUID. None releases the GPU."""
    consoles: dict[str, str] = field(default_factory=dict)
    charges: list[Charge] = field(default_factory=list)
    accounts: dict[str, Account] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self != _NONE


_NONE = Changes()


@dataclass(frozen=True, slots=True)
class Stored:
    """What the core loads at its start: all that is unfinished, and what it has learned."""

    store_id: str
    last_id: int = 0
    containers: Sequence[Container] = ()
    unbound: Mapping[str, Need] = field(default_factory=dict)
    deliveries: Mapping[str, Delivery] = field(default_factory=dict)
    gates: Sequence[Gate] = ()
    attempts: Sequence[Attempt] = ()
    workers: Sequence[Worker] = ()
    launches: Sequence[PendingLaunch] = ()
    measurements: Sequence[Measurement] = ()
    spent: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """The dollars spent on workers that are gone, by pool and use."""
    billed: Mapping[int, float] = field(default_factory=dict)
    """The ledger's last day, with the dollars for its traffic and its workers that are gone."""
    paused: frozenset[str] = frozenset()
    apps: Mapping[str, AppHistory] = field(default_factory=dict)
    needs: Mapping[str, Needs] = field(default_factory=dict)
    quarantine: Mapping[str, str] = field(default_factory=dict)
    accounts: Mapping[str, Account] = field(default_factory=dict)
    missed: range = range(0)
    """The numbers of the ids that were given out between the last backup and its restore."""
    restore_holds: Mapping[str, int] = field(default_factory=dict)
    denials: Mapping[str, Reason] = field(default_factory=dict)
    """The grant that each job lacks.

    Denials are not stored, but follow from specs and the config.
    """
