"""All that the planner looks at. It changes none of it."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from dispatcher.model.records import Worker
from dispatcher.model.rules import Rules
from dispatcher.model.states import Reason
from dispatcher.model.units import count
from dispatcher.planner.blocks import Blocks
from dispatcher.planner.menu import Choice, Menu
from dispatcher.planner.queue import Queue
from drivers.contract import Offer


@dataclass(frozen=True)
class Situation:
    now: float
    rules: Rules
    menu: Menu
    queue: Queue
    workers: Collection[Worker]
    """Those not yet confirmed gone."""
    blocks: Blocks
    closed: Mapping[str, Reason]
    """The pools that may launch nothing."""

    @cached_property
    def headcount(self) -> Counter[str]:
        return Counter(worker.pool for worker in self.workers)

    def offer(self, choice: Choice, planned: int = 0) -> Offer | Reason:
        """The offer to launch, beyond `planned` others in its pool, or what is in the way."""
        pool = choice.pool
        if pool.name in self.closed:
            return self.closed[pool.name]
        if (workers := self.headcount[pool.name] + planned) >= pool.max_workers:
            message = f"pool {pool.name} has {count(workers, 'worker')}"
            return Reason("max_workers", f"{message}, and max_workers is {pool.max_workers}")
        reasons = []
        for offer in choice.offers:
            if not (reason := self.blocks.against(pool.name, offer, self.now)):
                return offer
            reasons.append(reason)
        return reasons[0]
