"""The core's memory, and its outbox of changes and effects."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dispatcher.core.changes import Changes
from dispatcher.core.effects import Effect, Level, Notice
from dispatcher.model.hardware import Measurement
from dispatcher.model.records import Attempt, Container, PendingLaunch, Worker
from dispatcher.model.rules import Rules
from dispatcher.model.states import Reason
from dispatcher.planner.blocks import Blocks, Scope
from dispatcher.planner.menu import Menu
from dispatcher.planner.queue import Queue
from dispatcher.planner.situation import Situation
from drivers.contract import Offer

_ID_ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz"


@dataclass(slots=True)
class Poll:
    """A driver call that is repeated. One is in flight at a time."""

    asked_at: float | None = None
    replied_at: float | None = None
    answered: bool = False
    """It has succeeded at least once."""
    error: str | None = None
    steady_since: float | None = None
    """It has not failed since then."""


@dataclass(slots=True)
class Pool:
    """What a pool's driver has told us."""

    offers: Sequence[Offer] | None = None
    offers_poll: Poll = field(default_factory=Poll)
    instances_poll: Poll = field(default_factory=Poll)
    strangers: frozenset[str] = frozenset()
    """Instances with this cluster's name that belong to another store."""
    orphans: frozenset[str] = frozenset()
    """Instances of this store that no worker stands for."""


@dataclass(slots=True)
class Launching:
    """A pending launch, and the workers that wait for its instances."""

    launch: PendingLaunch
    workers: list[Worker]
    retry_at: float | None = None
    tries: int = 0


class State:
    def __init__(self, store_id: str, rules: Rules, last_id: int, now: float) -> None:
        self.store_id = store_id
        self.rules = rules
        self.last_id = last_id
        self.now = now
        self.winding_down = False

        self.containers: dict[str, Container] = {}
        self.container_of: dict[str, Container] = {}
        """By the id of each unfinished job."""
        self.queue = Queue()
        self.attempts: dict[str, Attempt] = {}
        self.workers: dict[str, Worker] = {}
        self.launches: dict[str, Launching] = {}
        self.pools = {name: Pool() for name in rules.pools}
        self.measurements: dict[tuple[str, str, str | None], Measurement] = {}
        self.spent: defaultdict[tuple[str, str], float] = defaultdict(float)

        self.blocks = Blocks()
        self.failed_boots: Counter[Scope] = Counter()
        self.short_counts: dict[Scope, int] = {}
        """The last GPU count that fell short of a listing, until another worker confirms it."""
        self.menu = Menu(rules, {})

        self.changes = Changes()
        self.effects: list[Effect] = []
        self.doomed: defaultdict[str, list[str]] = defaultdict(list)
        """By pool, the instances to terminate."""

    def new_id(self, kind: str) -> str:
        """Ids count microseconds, never repeat, and sort by time even if the clock steps back."""
        self.last_id = number = max(self.last_id + 1, int(self.now * 1e6))
        return f"{kind}-" + "".join(_ID_ALPHABET[number >> bit & 31] for bit in range(50, -1, -5))

    def notice(self, event: str, level: Level = "info", **fields: Any) -> None:
        self.effects.append(Notice(event, level, fields))

    def rebuild_menu(self) -> None:
        offers = {name: pool.offers for name, pool in self.pools.items() if pool.offers is not None}
        self.menu = Menu(self.rules, offers, self.measurements.values())

    def situation(self, now: float) -> Situation:
        closed = {name: reason for name in self.pools if (reason := self._closed(name))}
        return Situation(
            now, self.rules, self.menu, self.queue, self.workers.values(), self.blocks, closed
        )

    def _closed(self, name: str) -> Reason | None:
        """Nothing is launched in a pool before we know what is already there."""
        if self.winding_down:
            return Reason("stopping", "the dispatcher is stopping")
        pool = self.pools[name]
        for poll in (pool.offers_poll, pool.instances_poll):
            if not poll.answered and poll.error:
                return Reason("pool_error", f"pool {name} is not usable: {poll.error}")
            if not poll.answered:
                return Reason(
                    "pool_starting", f"pool {name} is waiting for its driver's first reply"
                )
        return None
