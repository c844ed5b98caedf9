"""Traffic: the data that jobs move between regions, and what clouds charge for that.

A region is written `CLOUD/NAME`, such as `aws/us-east-1`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from dispatcher.model.units import GiB, MiB

OUTSIDE = ""
"""The region of all that is in no cloud, or whose traffic somebody else pays for."""

NEGLIGIBLE_BYTES = 16 * MiB
"""The size below which an input plays no part in the choice of a worker."""

SIZE_STEP = 2**0.5
"""The factor between the sizes that the planner tells apart."""

TransferKind = Literal["input", "shared_input", "output", "checkpoint"]


@dataclass(frozen=True, slots=True)
class Transfer:
    """Bytes that move between a worker and a store in `region`.

    A `shared_input` is the same for a whole array, so a worker fetches it only once. A
    `checkpoint` has the size of one save.
    """

    kind: TransferKind
    region: str
    size: int
    key_positions: tuple[int, ...] = ()
    """Where the inputs' keys stand among the job's cache keys. Unlike the keys themselves, these
    are equal for similar jobs, which therefore share a shape."""


@dataclass(frozen=True, slots=True)
class EgressPrices:
    """The dollars that a cloud charges for a GiB that leaves one of its regions."""

    between_regions: float
    internet: float


LIST_PRICES = {"aws": EgressPrices(0.02, 0.09), "azure": EgressPrices(0.02, 0.087)}
"""The clouds' first tiers in North America and Europe."""


@dataclass(frozen=True, slots=True)
class TrafficRules:
    """Where the daemon is, and each cloud's prices."""

    region: str = OUTSIDE
    prices: Mapping[str, EgressPrices] = field(default_factory=LIST_PRICES.copy)
    home_is_s3: bool = False
    """Whether kept files lie in a bucket, and not with the daemon."""

    def cost(self, size: float, source: str, target: str) -> float:
        """Return the dollars for sending so many bytes. Only the sender's cloud charges."""
        cloud = source.partition("/")[0]
        if source == target or (prices := self.prices.get(cloud)) is None:
            return 0
        is_same_cloud = target.partition("/")[0] == cloud
        return size / GiB * (prices.between_regions if is_same_cloud else prices.internet)

    def cost_of(self, transfer: Transfer, worker_region: str) -> float:
        """Return the dollars for making the transfer once, on a worker in that region."""
        if transfer.kind in ("output", "checkpoint"):
            return self.cost(transfer.size, worker_region, transfer.region)
        return self.cost(transfer.size, transfer.region, worker_region)

    def may_charge_for(self, schemes: Iterable[str]) -> bool:
        """Return whether inputs with URLs of these schemes may lie in a cloud."""
        return any(
            self.region or scheme in ("s3", "job") or (scheme == "kept" and self.home_is_s3)
            for scheme in schemes
        )


def summed(transfers: Iterable[Transfer]) -> tuple[Transfer, ...]:
    """Return one transfer for each kind and region, in a fixed order."""
    sizes: defaultdict[tuple[TransferKind, str], int] = defaultdict(int)
    positions: defaultdict[tuple[TransferKind, str], set[int]] = defaultdict(set)
    for each in transfers:
        sizes[each.kind, each.region] += each.size
        positions[each.kind, each.region].update(each.key_positions)
    return tuple(Transfer(*key, sizes[key], tuple(sorted(positions[key]))) for key in sorted(sizes))


def for_planning(transfers: Iterable[Transfer]) -> tuple[Transfer, ...]:
    """Return the transfers that could sway a choice, rounded so that similar jobs share a shape."""
    return tuple(
        replace(each, size=round(SIZE_STEP ** round(math.log(each.size, SIZE_STEP))))
        for each in summed(transfers)
        if each.size >= NEGLIGIBLE_BYTES and (each.region or each.kind == "checkpoint")
    )
