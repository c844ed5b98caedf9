"""What may not be launched for now, and why."""

from dataclasses import dataclass

from dispatcher.model.states import Reason
from dispatcher.model.units import format_duration
from drivers.contract import Offer

Scope = tuple[str | None, ...]


def pool_scope(pool: str) -> Scope:
    return "pool", pool


def quota_scope(pool: str, offer: Offer) -> Scope:
    return "quota", pool, offer.quota_group


def image_scope(pool: str, offer: Offer) -> Scope:
    return "image", pool, offer.instance_type.name, offer.image


def offer_scope(pool: str, offer: Offer) -> Scope:
    return "offer", pool, offer.instance_type.name, offer.zone


@dataclass(frozen=True, slots=True)
class _Block:
    reason: Reason
    until: float


class Blocks:
    def __init__(self) -> None:
        self._blocks: dict[Scope, _Block] = {}

    def add(self, scope: Scope, reason: Reason, until: float) -> None:
        self._blocks[scope] = _Block(reason, until)

    def lift(self, scope: Scope) -> None:
        self._blocks.pop(scope, None)

    def against(self, pool: str, offer: Offer, now: float) -> Reason | None:
        for scope in (
            pool_scope(pool),
            quota_scope(pool, offer),
            image_scope(pool, offer),
            offer_scope(pool, offer),
        ):
            if (block := self._blocks.get(scope)) and block.until > now:
                wait = format_duration(block.until - now)
                return Reason(block.reason.code, f"{block.reason.message}; next try in {wait}")
        return None
