"""The driver for the daemon's own machine.

The machine is one instance, or, for demos and tests, is divided into simulated instances of the
pool's instance types.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from drivers.contract import (
    BadConfiguration,
    DriverOptions,
    Endpoint,
    InstanceType,
    Offer,
    PoolContext,
    ProcessEndpoint,
    SocketEndpoint,
    Tenure,
)
from drivers.file_backed import FileBackedDriver

# The whole machine has no listed hardware: only its agent's measurement counts.
_THIS_MACHINE = InstanceType(name="local", cpus=0, memory=0, price=0)


class LocalOptions(DriverOptions):
    """The `options` of a local pool."""

    socket: str | None = None
    """The Unix socket on which `dispatcher agent` listens. By default it is
    `DISPATCHER_AGENT_SOCKET`, which the systemd unit sets. With neither, the daemon starts the
    agent itself, as its own user."""


class LocalDriver(FileBackedDriver):
    """A driver whose instances are on the daemon's own machine.

    Each instance's agent works in the instance's directory, unless an agent's socket is given.
    """

    Options: ClassVar[type[DriverOptions]] = LocalOptions

    def __init__(self, options: LocalOptions, context: PoolContext) -> None:
        if options.socket and context.instance_types:
            raise BadConfiguration("socket is for a pool without instance_types; remove one")
        super().__init__(context.directory)
        socket = options.socket or os.environ.get("DISPATCHER_AGENT_SOCKET")
        self._socket = None if context.instance_types else socket

    @property
    def location(self) -> str:
        return f"through {self._socket}" if self._socket else "on this machine"

    def offers(self, instance_types: Sequence[InstanceType]) -> Sequence[Offer]:
        if not instance_types:
            return [Offer(instance_type=_THIS_MACHINE, price=0, tenure=Tenure.OWNED)]
        return [
            Offer(instance_type=instance_type, price=price, spot=spot, tenure=Tenure.SLICE)
            for instance_type in instance_types
            for spot, price in ((False, instance_type.price), (True, instance_type.spot_price))
            if price is not None
        ]

    def endpoint(self, instance_directory: Path, tags: Mapping[str, str]) -> Endpoint:
        return (
            SocketEndpoint(self._socket)
            if self._socket
            else ProcessEndpoint(str(instance_directory))
        )
