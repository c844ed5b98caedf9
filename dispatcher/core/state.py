"""The core's memory, in records by concern, and its outbox of changes and effects."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from dispatcher.core import ids
from dispatcher.core.changes import Changes, Stored
from dispatcher.core.effects import Effect, Level, LogEvent
from dispatcher.estimate.estimates import Estimates
from dispatcher.estimate.needs import Needs
from dispatcher.model.hardware import Measurement
from dispatcher.model.records import Attempt, Container, Delivery, Gate, Need
from dispatcher.model.rules import Rules
from dispatcher.model.shape import Shape
from dispatcher.model.states import JobState, Reason
from dispatcher.model.users import Account
from dispatcher.model.worker import PendingLaunch, Worker
from dispatcher.model.worker_health import WorkKind
from dispatcher.planner import (
    RECONNECT_GRACE,
    LaunchBackoff,
    OfferCatalog,
    Planner,
    Scope,
    UsageTotals,
)
from drivers.contract import Offer


@dataclass(slots=True)
class Poll:
    """A driver call that is repeated. Only one is in flight at a time."""

    asked_at: float | None = None
    replied_at: float | None = None
    answered: bool = False
    """Whether the call has succeeded at least once."""
    error: str | None = None


@dataclass(slots=True)
class Pool:
    """What a pool's driver has reported."""

    offers: Sequence[Offer] | None = None
    offers_poll: Poll = field(default_factory=Poll)
    instances_poll: Poll = field(default_factory=Poll)
    foreign: frozenset[str] = frozenset()
    """The instances that have this cluster's name and belong to another store."""
    orphans: frozenset[str] = frozenset()
    """The instances of this store that no worker stands for."""
    awaited: set[str] = field(default_factory=set)
    """The workers that wait for a listing to give their address or confirm their end."""
    heard_at: float = 0
    """When one of the pool's remote workers last connected."""
    network_suspect: bool = False
    """Whether so many of its workers fell silent together that the daemon's network is in doubt."""


@dataclass(slots=True)
class Launching:
    """A launch call that has no answer yet, and the workers that wait for its instances."""

    launch: PendingLaunch
    workers: list[Worker]
    retry_at: float | None = None
    tries: int = 0


@dataclass(slots=True)
class Jobs:
    """Where each unfinished job stands. It is in `container_of`, `unbound` or `deliveries`."""

    restore_holds: dict[str, int]
    """For each job that a restore has held, the priority that it gets back."""
    denials: dict[str, Reason]
    """For each job that lacks a grant, the reason that it waits for."""
    container_of: dict[str, Container] = field(default_factory=dict)
    unbound: dict[str, Need] = field(default_factory=dict)
    """The jobs that wait for other jobs, or to learn whether they need a container of their own."""
    deliveries: dict[str, Delivery] = field(default_factory=dict)
    """The jobs that wait for copies of another job's outputs."""
    publishing: dict[str, Attempt] = field(default_factory=dict)
    """By container, the winning attempt whose outputs are being published."""
    storage_errors: dict[str, str] = field(default_factory=dict)
    """What keeps a publication or a delivery waiting, by its container or its job."""
    gates_after: dict[str, list[Gate]] = field(default_factory=dict)
    """For each job, the gates that wait for it."""
    ended: list[tuple[str, JobState]] = field(default_factory=list)
    """The jobs whose ends have yet to be passed on to the gates that wait for them."""
    unfinished_bounds: dict[str, tuple[int, float]] = field(default_factory=dict)
    """By user with a limit, an upper bound on their unfinished jobs, and when it was counted."""

    def is_unfinished(self, job: str) -> bool:
        """Return whether the job exists and has not ended."""
        return job in self.container_of or job in self.unbound or job in self.deliveries


@dataclass(slots=True)
class Reuse:
    """What the core needs to let identical jobs share a container or a result."""

    sharable: dict[str, list[Container]] = field(default_factory=dict)
    """By reuse key, the unfinished containers that other jobs may join."""
    successes: int = 0
    """How many containers with a reuse key have succeeded. It serves as a logical clock."""
    resolving: OrderedDict[str, int] = field(default_factory=OrderedDict)
    """For each job that is being looked up in the store, that clock when the lookup began."""
    succeeded: OrderedDict[str, int] = field(default_factory=OrderedDict)
    """By reuse key, that clock at its last success, for as long as a lookup may have missed it."""


@dataclass(slots=True)
class Provisioning:
    """The launches and terminations that are under way, and what holds launches back."""

    paused_pools: set[str]
    winding_down: bool = False
    launches: dict[str, Launching] = field(default_factory=dict)
    """The launch calls that have no answer yet, by token."""
    backoff: LaunchBackoff = field(default_factory=LaunchBackoff)
    proven_images: set[tuple[str, str | None, str | None]] = field(default_factory=set)
    """Each pool, image and digest of a boot script that are known to boot together."""
    not_ready_since: dict[str, float] = field(default_factory=dict)
    """For each new worker that has answered but is still booting, when it first answered."""
    to_terminate: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By pool, the instances whose termination is to be asked for."""


@dataclass(slots=True)
class Health:
    """What is known about which machines, GPUs and workers are sound."""

    quarantine: dict[str, str]
    """The fault of each quarantined GPU, by its UUID."""
    checked_at: float
    """When the time-outs of silent workers were last advanced."""
    measurements: dict[tuple[str, str, str | None], Measurement] = field(default_factory=dict)
    """What workers have measured, by pool, instance type and image."""
    short_gpu_counts: dict[Scope, int] = field(default_factory=dict)
    """By type, the last GPU count that fell short of its listing, until a second worker agrees."""
    recent_results: dict[WorkKind, dict[str, deque[bool]]] = field(default_factory=dict)
    """By kind of work and by worker, which of the latest attempts failed."""
    barred: dict[Worker, None] = field(default_factory=dict)
    """The workers that are barred from some or all work."""


@dataclass(slots=True)
class Accounting:
    """What users hold and have spent."""

    accounts: dict[str, Account]
    review_at: float
    """When the budgets are next reviewed."""
    usage: UsageTotals = field(default_factory=UsageTotals)
    """What the running attempts hold."""
    spent: defaultdict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    """The dollars spent on workers that are gone, by pool and use."""
    billed: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """The ledger's part of the bill by day, which is whole only for today."""
    budget_periods: dict[str, range] = field(default_factory=dict)
    """The days of each user's budget period, as of the last review."""


@dataclass(frozen=True, slots=True)
class Backup:
    """Tells which ids the store lost, if it was restored from a backup."""

    missed: range
    """The numbers of the ids that were given out between the backup and its restore."""
    searching_until: float
    """Until then nothing starts, unless every worker has said what it is running."""

    def has_missed(self, id: str) -> bool:
        """Return whether the id was given out after the backup and before the restore."""
        return ids.number_of(id) in self.missed

    def is_after(self, id: str) -> bool:
        """Return whether the backup was made after the id was given out."""
        return ids.number_of(id) < self.missed.start


Cohort = tuple[Shape, int]
"""A shape as it was asked for, and the rounded size of its inputs."""


@dataclass(slots=True)
class Sizing:
    """What right-sizing has learned, and the waiting containers that it keeps up to date."""

    needs: dict[str, Needs]
    """By kind of job, the one that has run least lately first."""
    unsaved: dict[str, None] = field(default_factory=dict)
    """The kinds that have changed since they were last committed."""
    cohorts: dict[str, dict[Cohort, dict[Container, None]]] = field(default_factory=dict)
    """The waiting containers of each kind, in sets that get one size."""
    cohort_of: dict[Container, Cohort] = field(default_factory=dict)
    running: dict[str, tuple[Needs, int]] = field(default_factory=dict)
    """Where each running attempt is counted, and with how many millicpus, by its id."""


class State:
    """All that the core knows. Only the core's own modules read it; others use `Queries`."""

    def __init__(self, stored: Stored, rules: Rules, now: float) -> None:
        self.store_id = stored.store_id
        self.last_id = stored.last_id
        self.rules = rules
        self.now = now

        self.containers: dict[str, Container] = {}
        """The unfinished containers."""
        self.attempts: dict[str, Attempt] = {}
        """The attempts that hold capacity on a worker."""
        self.workers: dict[str, Worker] = {}
        """The workers that are not yet confirmed gone."""
        self.pools = {name: Pool() for name in rules.pools}

        self.jobs = Jobs(dict(stored.restore_holds), dict(stored.denials))
        self.reuse = Reuse()
        self.sizing = Sizing(dict(stored.needs))
        self.provisioning = Provisioning(set(stored.paused))
        self.health = Health(dict(stored.quarantine), checked_at=now)
        self.accounting = Accounting(dict(stored.accounts), review_at=now)
        self.accounting.billed.update(stored.billed)
        is_just_restored = stored.missed and stored.last_id <= stored.missed.stop
        self.backup = Backup(stored.missed, now + RECONNECT_GRACE if is_just_restored else now)

        self.planner = Planner()
        self.catalog = OfferCatalog(rules, {})
        self.catalog_of_replicas = self.catalog
        """The catalog under which the next replicas of containers were queued."""
        self.estimates = Estimates(stored.apps)
        self.unsaved_apps: dict[str, None] = {}
        """The apps whose histories have changed since they were last committed."""

        self.deferred: deque[Iterator[object]] = deque()
        """The rest of an event's work, in small steps. All of it is done before the next event."""
        self.changes = Changes()
        self.effects: list[Effect] = []

    def new_id(self, kind: str) -> str:
        """Return a new id that starts with the letter `kind`."""
        self.last_id = ids.next_number(self.last_id, self.now)
        return ids.format_id(kind, self.last_id)

    def new_ids(self, kind: str, count: int) -> list[str]:
        """Return that many new ids, in ascending order."""
        first = ids.next_number(self.last_id, self.now)
        self.last_id = first + count - 1
        return [ids.format_id(kind, number) for number in range(first, first + count)]

    def log(self, event: str, level: Level = "info", **fields: Any) -> None:
        """Emit an event for the daemon's log and its counters, once the changes are committed."""
        self.effects.append(LogEvent(event, level, fields))

    def rebuild_catalog(self) -> None:
        """Replace the offer catalog, which makes the planner look at everything again."""
        offers = {name: pool.offers for name, pool in self.pools.items() if pool.offers is not None}
        self.catalog = OfferCatalog(self.rules, offers, self.health.measurements.values())
