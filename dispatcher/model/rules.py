"""The operator's settings, in the form that the planner and the core work from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from drivers.contract import InstanceType


@dataclass(frozen=True, slots=True)
class PoolRules:
    name: str
    driver: str = ""
    instance_types: tuple[InstanceType, ...] = ()
    location: str = ""
    """Where its instances are: the driver's name, and the driver's own location."""
    listing_delay: float = 0
    min_workers: int = 0
    max_workers: int = 64
    engine: str = "auto"
    allow_processes: bool = False
    boot_script: str | None = None
    boot_timeout: float = 600
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Rules:
    pools: Mapping[str, PoolRules]
    max_price_factor: float = 1.5
    idle_timeout: float = 60
    default_max_runtime: float | None = None
    unplaceable_timeout: float = 3600
