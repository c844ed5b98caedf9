"""What a driver must do, and the values that pass between it and the dispatcher.

A driver is a class registered under the entry point group `dispatcher.drivers`. Its methods
block; the dispatcher calls them in threads, possibly several at once. Sizes are bytes, and prices
are dollars an hour.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from pydantic import BaseModel, ConfigDict

__all__ = [
    "CLUSTER_TAG",
    "LAUNCH_TAG",
    "POOL_TAG",
    "STORE_TAG",
    "BadConfiguration",
    "Driver",
    "DriverError",
    "DriverOptions",
    "Endpoint",
    "GpuListing",
    "Instance",
    "InstanceState",
    "InstanceType",
    "Launch",
    "NoCapacity",
    "Offer",
    "PoolContext",
    "ProcessEndpoint",
    "QuotaExceeded",
    "RetryLater",
    "SocketEndpoint",
    "SshEndpoint",
    "Tenure",
]

CLUSTER_TAG = "dispatcher-cluster"
POOL_TAG = "dispatcher-pool"
STORE_TAG = "dispatcher-store"
LAUNCH_TAG = "dispatcher-launch"


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuListing:
    """The GPUs that an instance type is said to have. None is unknown until measured."""

    count: int
    memory: int | None = None
    model: str | None = None
    cuda: str | None = None
    driver_version: str | None = None
    capability: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class InstanceType:
    """A machine shape and its price, as listed. `disk` is what attempts may use."""

    name: str
    cpus: float
    memory: int
    price: float
    disk: int | None = None
    arch: str = "amd64"
    gpu: GpuListing | None = None
    image: str | None = None


class Tenure(enum.StrEnum):
    """What an instance is to us, which decides when it is launched and what is believed of it."""

    RENTED = "rented"
    """A VM, launched for work and terminated when idle."""
    OWNED = "owned"
    """One machine that is there anyway. It is launched at once, and never for being needed."""
    SLICE = "slice"
    """A part of a shared machine: treated as rented, but its CPUs and memory are taken on trust."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Offer:
    """An instance type in one zone, with all that is needed to launch it.

    The dispatcher stores the offer with each launch, and hands the same one back on a retry.
    `details` is the driver's own, for parameters that must not change between retries.
    """

    instance_type: InstanceType
    price: float
    tenure: Tenure = Tenure.RENTED
    zone: str | None = None
    quota_group: str | None = None
    image: str | None = None
    ssh_user: str | None = None
    """If set, the launch comes with a boot script that lets the dispatcher in as this user."""
    details: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    """A request for up to `count` instances. The same token must never launch twice."""

    token: str
    offer: Offer
    count: int
    tags: Mapping[str, str]
    boot_script: str | None = None
    """A shell script to run once, as root, on each instance. It holds a secret."""


@dataclass(frozen=True, slots=True)
class SshEndpoint:
    """The dispatcher ships the agent to this host over SSH."""

    host: str
    port: int


@dataclass(frozen=True, slots=True)
class SocketEndpoint:
    """An agent listens on this Unix socket."""

    path: str


@dataclass(frozen=True, slots=True)
class ProcessEndpoint:
    """The dispatcher starts the agent itself. Removing `directory` kills the agent's attempts."""

    directory: str


Endpoint = SshEndpoint | SocketEndpoint | ProcessEndpoint


class InstanceState(enum.StrEnum):
    """An instance's life, as far as the dispatcher cares."""

    RUNNING = "running"
    """Starting or started."""
    STOPPED = "stopped"
    """Of no more use, and it will stay until it is terminated."""
    TERMINATING = "terminating"
    TERMINATED = "terminated"


@dataclass(frozen=True, slots=True, kw_only=True)
class Instance:
    """A machine as its driver sees it. `endpoint` is None until it has an address."""

    id: str
    state: InstanceState
    tags: Mapping[str, str]
    endpoint: Endpoint | None = None


class DriverError(Exception):
    """A failed call. Raise one of the subclasses, whose type says how far the trouble reaches."""


class RetryLater(DriverError):
    """Throttled, or no answer. The call may have taken effect, and will be repeated as it was."""


class NoCapacity(DriverError):
    """This offer cannot be had now. Nothing was launched."""


class QuotaExceeded(DriverError):
    """No offer of this offer's quota group can be had now. Nothing was launched."""


class BadConfiguration(DriverError):
    """The call will fail until an operator changes something. Nothing was launched."""


class DriverOptions(BaseModel):
    """Base of a driver's `options` in the config. Scalars arrive as text."""

    model_config = ConfigDict(extra="forbid", frozen=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolContext:
    """The pool that a driver serves. `directory` is its own, and may not exist yet."""

    cluster: str
    pool: str
    directory: Path
    instance_types: Sequence[InstanceType]


class Driver(Protocol):
    """Provides one pool's instances."""

    Options: ClassVar[type[DriverOptions]]

    cloud: ClassVar[bool]
    """A cloud driver needs the cluster's name and instance types, and runs boot scripts.
    Any other must be able to list its offers without a network."""

    listing_delay: ClassVar[float]
    """For how many seconds a new instance may be missing from `instances`."""

    def __init__(self, options: Any, context: PoolContext) -> None:
        """Takes an instance of `Options`. Does no I/O: this also runs to check a config."""

    @property
    def location(self) -> str:
        """Where `instances` looks, such as region and cluster. Fixed while any exist."""

    def offers(self) -> Sequence[Offer]:
        """Everything that could be launched, whether or not it is in stock."""

    def launch(self, launch: Launch) -> Sequence[Instance]:
        """Launches between one and `launch.count` instances, which carry the tags from birth."""

    def instances(self) -> Sequence[Instance]:
        """Every instance that carries this cluster's and this pool's tags."""

    def tag(self, instance: str, tags: Mapping[str, str]) -> None:
        """Adds or replaces tags."""

    def terminate(self, instances: Sequence[str]) -> None:
        """Starts to terminate instances. One that is unknown or already gone is no error."""
