"""What holds a launch back: the fleet's load, and what the cloud has lately refused."""

import copy
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from dispatcher.model.records import Worker
from dispatcher.model.states import Reason, WorkerState
from dispatcher.model.units import format_duration
from drivers.contract import Offer

Scope = tuple[Hashable, ...]
"""A kind of scope, then its pool, then what else narrows it."""


def quota_scope(pool: str, offer: Offer) -> Scope:
    return "quota", pool, offer.quota_group, offer.spot


def image_scope(pool: str, offer: Offer) -> Scope:
    return "image", pool, offer.instance_type.name, offer.image


def market_scope(pool: str, offer: Offer) -> Scope:
    return "market", pool, offer.instance_type.name, offer.spot


def offer_scope(pool: str, offer: Offer) -> Scope:
    return "offer", pool, offer.instance_type.name, offer.spot, offer.zone, offer.details


class Load:
    """What counts against limits: each worker, from before its launch until it is gone."""

    def __init__(self, workers: Iterable[Worker]) -> None:
        self.price = 0.0
        self.counts: Counter[object] = Counter()
        for worker in workers:
            self.add(worker.pool, worker.offer, worker.state)

    def add(self, pool: str, offer: Offer, state: WorkerState, sign: int = 1) -> None:
        self.price += sign * offer.price
        self.counts[pool] += sign
        self.counts["cpus", quota_scope(pool, offer)] += sign * round(offer.instance_type.cpus)
        if state.starting:
            self.counts[image_scope(pool, offer)] += sign
        if state is WorkerState.LAUNCHING:
            self.counts[quota_scope(pool, offer)] += sign

    def without(self, workers: Iterable[Worker]) -> "Load":
        lighter = copy.copy(self)
        lighter.counts = self.counts.copy()
        for worker in workers:
            lighter.add(worker.pool, worker.offer, worker.state, -1)
        return lighter

    def workers(self, pool: str) -> int:
        return self.counts[pool]

    def cpus(self, quota: Scope) -> int:
        return self.counts["cpus", quota]

    def in_flight(self, scope: Scope) -> int:
        """Of an image scope, those not yet ready. Of a quota scope, those not yet launched."""
        return self.counts[scope]


@dataclass(frozen=True, slots=True)
class Block:
    reason: Reason
    until: float
    cpus: float = 0
    """For a quota: the total that was refused. Launches that stay below it may still go."""

    def explained(self, now: float) -> Reason:
        wait = format_duration(self.until - now)
        return Reason(self.reason.code, f"{self.reason.message}; next try in {wait}")


class Refusals:
    """What recent launches and boots have taught us. None of it is stored."""

    def __init__(self) -> None:
        self.blocks: dict[Scope, Block] = {}
        self.failed_boots: Counter[Scope] = Counter()
        """In a row, by image scope."""
        self.batch_limits: dict[Scope, tuple[int, float]] = {}
        """By quota scope: how many to ask for at once, and until when."""

    def block(self, scope: Scope, now: float) -> Block | None:
        block = self.blocks.get(scope)
        return block if block and block.until > now else None

    def in_force(self, pool: str, now: float) -> list[Block]:
        return [
            each for scope, each in self.blocks.items() if scope[1] == pool and each.until > now
        ]

    def forget(self, pool: str) -> None:
        for known in (self.blocks, self.failed_boots, self.batch_limits):
            for scope in [scope for scope in known if scope[1] == pool]:
                del known[scope]
