"""What every driver must implement, and what it is given when it is made."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from pydantic import BaseModel, ConfigDict

from drivers.contract.instances import Instance, Launch
from drivers.contract.offers import InstanceType, Offer
from drivers.contract.tags import CLUSTER_TAG, POOL_TAG


class DriverOptions(BaseModel):
    """The base class of a driver's `options` in the config. Scalar values arrive as strings.

    An option's docstring becomes its description in `dispatcher schema config`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolContext:
    """The pool that a driver serves. `directory` is for the driver's use, and may not exist yet."""

    cluster: str
    pool: str
    directory: Path
    instance_types: Sequence[InstanceType]
    """The instance types that the config names one by one, as opposed to those from a catalog."""
    config_directory: Path = Path()
    """The directory against which relative paths in the driver's options are resolved."""
    foreign_marks: Mapping[str, str] | None = None
    """The tags by which another program identifies the pool's instances, if that program and the
    dispatcher take turns managing them."""
    has_type: Callable[[str], bool] = lambda _: False
    """Says whether a type of that name is one of the pool's. `offers` may be asked for fewer."""

    @property
    def marks(self) -> Mapping[str, str]:
        """The tags that identify the pool's instances. Every launch includes them."""
        return self.foreign_marks or {CLUSTER_TAG: self.cluster, POOL_TAG: self.pool}


class Driver(Protocol):
    """The provider of one pool's instances: it lists offers, and launches and terminates them."""

    Options: ClassVar[type[DriverOptions]]
    """The model that validates the pool's `options`."""

    cloud: ClassVar[bool]
    """Whether this is a cloud driver, which needs the cluster's name and runs boot scripts. Any
    other driver must be able to list its offers without a network."""

    listing_delay: ClassVar[float]
    """The number of seconds for which a new instance may be missing from `instances`."""

    rate_limits: ClassVar[Mapping[str, tuple[int, float]]]
    """The rate limit of each method, by name: the burst size, and then the calls per second."""

    def __init__(self, options: Any, context: PoolContext) -> None:
        """Create the driver from an instance of `Options`, or raise `BadConfiguration`.

        The constructor also runs when a config is checked, so it must change nothing and use no
        network.
        """

    @property
    def location(self) -> str:
        """The scope that `instances` lists, such as a region and a cluster.

        The location must not change while any instance exists.
        """

    def offers(self, instance_types: Sequence[InstanceType]) -> Sequence[Offer]:
        """Return every offer for these instance types, whether or not it has capacity now."""

    def launch(self, launch: Launch) -> Sequence[Instance]:
        """Launch between one and `launch.count` instances, which have the tags from creation."""

    def instances(self) -> Sequence[Instance]:
        """Return every instance that has the tags in the context's `marks`."""

    def tag(self, instance: str, tags: Mapping[str, str]) -> None:
        """Add tags to an instance, replacing any that have the same keys."""

    def terminate(self, instances: Sequence[str]) -> None:
        """Start to terminate instances. An instance that is unknown or gone is not an error."""


# A driver may also implement any of the following optional protocols.
