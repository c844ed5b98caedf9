"""Finds and removes every resource that a cluster has in its clouds or on Slurm, by tags alone."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dispatcher.config import Config
from dispatcher.fleet.rate_limit import with_retries
from drivers.contract import (
    BadConfiguration,
    Driver,
    DriverError,
    HasResources,
    InstanceState,
    Resource,
    RetryLater,
)

TIMEOUT = 900.0
"""The seconds after which `remove` gives up. A large GPU instance takes minutes to terminate, and
its network cannot be removed until then."""
MAX_POLL_INTERVAL = 10.0


@dataclass(slots=True)
class Leftover:
    """One of the cluster's cloud resources that still exists."""

    location: str
    resource: Resource
    remover: HasResources
    error: str = "the cloud has not finished removing it"
    """Why the resource is still there, for the message if `remove` gives up."""

    def view(self) -> dict[str, str]:
        """Return the fields that the command line shows."""
        resource = self.resource
        shown = {"kind": resource.kind, "id": resource.id, "description": resource.description}
        return {**shown, "location": self.location}


@dataclass(frozen=True, slots=True)
class _InstancesOnly:
    """Adapts a driver that makes nothing but instances to `HasResources`."""

    driver: Driver

    def resources(self) -> Sequence[Resource]:
        left = (i for i in self.driver.instances() if i.state is not InstanceState.TERMINATED)
        return [Resource("instance", instance.id, instance.state) for instance in left]

    def remove(self, resource: Resource) -> None:
        self.driver.terminate([resource.id])


@dataclass(frozen=True, slots=True)
class _Unlisted:
    """Stands for the resources of a pool that cannot be listed, and refuses to remove them."""

    pool: str
    error: str

    def resources(self) -> Sequence[Resource]:
        return [Resource("pool", f"pools.{self.pool}", f"cannot be listed: {self.error}")]

    def remove(self, resource: Resource) -> None:
        raise BadConfiguration(self.error)


def find(config: Config) -> list[Leftover]:
    """List the resources of all pools, once each even if pools share a location."""
    found: dict[tuple[str, str], Leftover] = {}
    for name, driver in config.drivers.items():
        if not (driver.cloud or isinstance(driver, HasResources)):
            continue
        location = config.rules.pools[name].location
        remover: HasResources
        remover = driver if isinstance(driver, HasResources) else _InstancesOnly(driver)
        try:
            resources = with_retries(remover.resources)
        except DriverError as error:
            if driver.cloud:
                raise
            # A campus that is down must not keep a cloud's bill running.
            remover = _Unlisted(name, str(error))
            resources = remover.resources()
        for resource in resources:
            found.setdefault((location, resource.id), Leftover(location, resource, remover))
    return list(found.values())


def remove(config: Config, on_wait: Callable[[int], None]) -> list[Leftover]:
    """Remove resources until the clouds list none, and return any that are left.

    It gives up after `TIMEOUT`, or when every removal is refused for good. During a long wait,
    `on_wait` is called with the number left whenever that changes.
    """
    began = time.monotonic()
    last_reported = 0
    while left := find(config):
        refused = sum(not _request_removal(leftover) for leftover in left)
        waited = time.monotonic() - began
        if refused == len(left) or waited > TIMEOUT:
            break
        if waited > MAX_POLL_INTERVAL and last_reported != len(left):
            last_reported = len(left)
            on_wait(last_reported)
        time.sleep(min(MAX_POLL_INTERVAL, 0.2 + waited / 4))
    return left


def _request_removal(leftover: Leftover) -> bool:
    """Ask the cloud to remove a resource. Return False if it refuses for good."""
    try:
        leftover.remover.remove(leftover.resource)
    except (RetryLater, BadConfiguration) as error:
        leftover.error = str(error)
        return isinstance(error, RetryLater)
    return True
