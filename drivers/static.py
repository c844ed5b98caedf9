"""The driver for a lab's own machines, reached over SSH with host keys from the config."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field

from drivers.contract import (
    TYPE_TAG,
    BadConfiguration,
    DriverOptions,
    Endpoint,
    InstanceType,
    Offer,
    PoolContext,
    SshEndpoint,
    Tenure,
)
from drivers.file_backed import FileBackedDriver
from drivers.ssh_options import HostKey, HostOrUser, checked_key

_WORK_LOCATION_TAG = "dispatcher-place"


class Host(DriverOptions):
    """One machine of a static pool, and the account on it that the dispatcher uses."""

    address: HostOrUser
    """The host's name or IP address."""
    port: Annotated[int, Field(ge=1, le=65535)] = 22
    """The port of the host's sshd."""
    user: HostOrUser
    """An ordinary account on the host, which accepts `ssh_key_file`."""
    host_key: HostKey
    """The host's public key, from its `/etc/ssh/ssh_host_*_key.pub` or a line of `known_hosts`."""
    price: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    """What the host costs, in dollars an hour."""
    directory: Annotated[str, Field(min_length=1)] | None = None
    """The directory for the agent and its attempts. By default it is `.dispatcher-agent` in the
    account's home. Use a local disk if homes are on NFS."""
    private_address: HostOrUser | None = None
    """The address at which the other ranks of a multi-node job reach the host."""

    @property
    def name(self) -> str:
        """The host's address, and its port unless that is 22. It names the instance type."""
        return self.address if self.port == 22 else f"{self.address}:{self.port}"

    @property
    def work_location(self) -> str:
        """The user and directory under which the host keeps attempts, as one tag value."""
        return f"{self.user}:{self.directory or ''}"


class StaticOptions(DriverOptions):
    """The `options` of a static pool."""

    hosts: tuple[Host, ...]
    """The pool's machines."""
    ssh_key_file: str
    """The private key with which the daemon logs in. It must have no passphrase."""


class StaticDriver(FileBackedDriver):
    """A driver for a fixed list of hosts, each of which is its own instance type.

    Launching or terminating a host only creates or deletes a local record.
    """

    Options: ClassVar[type[DriverOptions]] = StaticOptions

    location = "on the lab's machines"

    def __init__(self, options: StaticOptions, context: PoolContext) -> None:
        if context.instance_types:
            raise BadConfiguration(
                "a static pool takes no instance types, because each host's hardware is measured; "
                "remove the pool's instance types"
            )
        self._hosts = {host.name: host for host in options.hosts}
        counts = Counter(host.name for host in options.hosts)
        duplicates = [name for name, count in counts.items() if count > 1]
        if duplicates:
            raise BadConfiguration(f"host {min(duplicates)} is listed twice; keep one")
        self._key_file = checked_key(context.config_directory, options.ssh_key_file)
        super().__init__(context.directory)

    def offers(self, instance_types: Sequence[InstanceType]) -> Sequence[Offer]:
        return [
            Offer(
                instance_type=InstanceType(name=name, cpus=0, memory=0, price=host.price),
                price=host.price,
                tenure=Tenure.OWNED,
                details=((_WORK_LOCATION_TAG, host.work_location),),
            )
            for name, host in self._hosts.items()
        ]

    def private_address(self, tags: Mapping[str, str]) -> str | None:
        host = self._hosts.get(tags[TYPE_TAG])
        return host.private_address if host else None

    def endpoint(self, instance_directory: Path, tags: Mapping[str, str]) -> Endpoint | None:
        """Return the host's SSH endpoint, or None if it has left the config or has moved.

        A host has moved if its user or directory changed. Given None, the dispatcher drains the
        worker at its old endpoint.
        """
        host = self._hosts.get(tags[TYPE_TAG])
        if host is None or host.work_location != tags[_WORK_LOCATION_TAG]:
            return None
        # Lab machines often share their home directories, so each gets its own subdirectory.
        directory = f"{host.directory or '.dispatcher-agent'}/{host.name.replace(':', '_')}"
        return SshEndpoint(
            host=host.address,
            port=host.port,
            user=host.user,
            host_key=host.host_key,
            key_file=self._key_file,
            directory=directory,
        )
