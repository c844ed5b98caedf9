"""What a driver may implement besides, each as a protocol of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from drivers.contract.offers import InstanceType


@runtime_checkable
class HasCatalog(Protocol):
    """A driver that can list its cloud's instance types, so that a config need not name them."""

    def catalog(self) -> Sequence[InstanceType]:
        """Return the instance types that suit batch work, with their current prices."""


@runtime_checkable
class HasOpenings(Protocol):
    """A driver that can tell `check-config` what its options expose to outsiders."""

    def openings(self) -> Sequence[str]:
        """Return one clause for each thing that the options expose, without using the network."""


@runtime_checkable
class HasQuotaAccount(Protocol):
    """A driver whose `location` does not tell which pools share the cloud's quotas."""

    @property
    def quota_account(self) -> str:
        """The account and region whose quotas the pool's launches count against."""


@runtime_checkable
class HasRegion(Protocol):
    """A driver whose cloud charges for traffic that leaves the region of its instances."""

    @property
    def region(self) -> str:
        """The cloud and the region, in lower case, such as `aws/us-east-1`."""


@runtime_checkable
class HasConsole(Protocol):
    """A driver that can read an instance's console, to explain a failed boot."""

    def console(self, instance: str) -> str:
        """Return what the instance printed while booting. It may already be terminating."""


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of one preflight check. If it is not `ok`, its message says how to fix that."""

    ok: bool
    subject: str
    message: str
    tried: bool = True
    """Whether the check could be run. If it could not, the message says why."""


@runtime_checkable
class HasPreflight(Protocol):
    """A driver that can check its account for `cloud-test`, without launching anything."""

    def preflight(self, instance_types: Sequence[InstanceType]) -> Sequence[Finding]:
        """Check identity, permissions and quotas, and change nothing."""


@dataclass(frozen=True, slots=True)
class Resource:
    """A cloud resource that the cluster created, such as an instance, a disk or a security
    group."""

    kind: str
    id: str
    description: str


@runtime_checkable
class HasResources(Protocol):
    """A driver that can find and remove a cluster's cloud resources, for `destroy`."""

    def resources(self) -> Sequence[Resource]:
        """Return the remaining resources that the cluster created here, for any pool or store."""

    def remove(self, resource: Resource) -> None:
        """Start to remove a resource. Raise `RetryLater` while another resource blocks that."""
