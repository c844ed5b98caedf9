"""A request for instances, the instances that it gives, and how each is reached."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from drivers.contract.errors import DriverError
from drivers.contract.offers import Offer


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    """A request for up to `count` instances. The same token must never launch twice."""

    token: str
    offer: Offer
    count: int
    tags: Mapping[str, str]
    disk: int = 0
    """The disk space that attempts must be able to use on each instance."""
    boot_script: str | None = None
    """A shell script to run once, as root, on each instance. It holds a secret."""
    keeper: str | None = None
    """A Python 3.9 program to run as each allocation's main process. It exits when it gets TERM or
    is abandoned. Its three arguments are the endpoint's `rendezvous`; a directory under which to
    keep attempts; and shell text, which may be empty, that waits until a preemption is announced
    and then prints the seconds that are left."""
    blank_disk: int = 0
    """The size of a second, unformatted disk for the image to use, if the driver supports one."""
    max_price: float | None = None
    """The highest price to pay for a spot instance, if the driver can set one."""


@dataclass(frozen=True, slots=True)
class SshEndpoint:
    """A host on which the dispatcher installs and reaches the agent over SSH.

    A host that ran the boot script needs only `host` and `port`. Any other needs the rest too.
    """

    host: str
    port: int
    user: str | None = None
    host_key: str | None = None
    key_file: str | None = None
    directory: str | None = None
    """The directory for the agent and its attempts. A relative path starts at the user's home."""


@dataclass(frozen=True, slots=True)
class SocketEndpoint:
    """A Unix socket on which an agent listens."""

    path: str


@dataclass(frozen=True, slots=True)
class ProcessEndpoint:
    """A local directory in which the dispatcher starts the agent itself.

    Removing `directory` kills the agent's attempts.
    """

    directory: str


@dataclass(frozen=True, slots=True, kw_only=True)
class AllocationEndpoint:
    """An allocation whose `Launch.keeper` the dispatcher reaches by running a command in it."""

    launcher: tuple[str, ...]
    """A command that runs further arguments in the allocation, and passes their stdin, stdout and
    stderr through unchanged."""
    rendezvous: str
    """A short path on the node, unique to the allocation, at which its keeper makes a directory."""
    node: str = ""
    """The node's name, which is only shown."""
    login: SshEndpoint | None = None
    """The host on which to run the launcher, with its user and keys, or None for the daemon's."""


Endpoint = SshEndpoint | SocketEndpoint | ProcessEndpoint | AllocationEndpoint
"""Any of the ways in which the dispatcher can reach an instance's agent."""


class InstanceState(enum.StrEnum):
    """The stages of an instance's lifecycle that the dispatcher distinguishes."""

    RUNNING = "running"
    """The instance is starting or has started."""
    STOPPED = "stopped"
    """The instance can run no more work, and will remain until it is terminated."""
    TERMINATING = "terminating"
    TERMINATED = "terminated"


class Ending(enum.StrEnum):
    """The reason why an instance stopped running."""

    POWERED_OFF = "powered_off"
    """The instance's own operating system shut it down."""
    REQUESTED = "requested"
    """Someone asked the cloud to stop or terminate the instance."""
    PREEMPTED = "preempted"
    CLOUD_FAULT = "cloud_fault"
    """The cloud ended the instance for a reason of its own, such as failed hardware."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Instance:
    """A machine as its driver sees it. `endpoint` is None until it has an address."""

    id: str
    state: InstanceState
    tags: Mapping[str, str]
    endpoint: Endpoint | None = None
    subnet: str | None = None
    private_address: str | None = None
    """The address at which other instances of its pool reach it, if that is not the endpoint's."""
    expires_at: float | None = None
    """The Unix time at which the instance will be ended whatever it is doing, if that is known."""
    queued: str | None = None
    """Where and why an allocation waits, to follow "waits in": `Slurm's queue (Priority)`."""
    started_at: float | None = None
    """The Unix time at which an allocation left the queue, if that is known."""
    provisioning: bool = False
    """Whether the cloud is still creating the instance, which then counts against its offer's
    `max_provisioning`."""
    refusal: DriverError | None = None
    """The error with which the cloud refused the instance after it had accepted the launch. Set it
    only on an instance that is not running. Such an instance never ran, so it is not charged
    for."""
    ending: Ending | None = None
    """The reason why the instance is not running, if the cloud gives one. A `STOPPED` instance with
    no reason is assumed to have powered itself off."""
