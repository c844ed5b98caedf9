"""This machine: whole, or for demos and tests cut into pretend instances of listed types."""

import os
from collections.abc import Mapping, Sequence
from typing import ClassVar

from drivers.contract import (
    BadConfiguration,
    DriverOptions,
    Instance,
    InstanceState,
    InstanceType,
    Launch,
    Offer,
    PoolContext,
    ProcessEndpoint,
    SocketEndpoint,
    Tenure,
)
from drivers.records import Records

# Nothing is listed for it: its agent's measurement is all that counts.
_THIS_MACHINE = InstanceType(name="local", cpus=0, memory=0, price=0)


class LocalOptions(DriverOptions):
    socket: str | None = None
    """Of `dispatcher agent`. The systemd unit supplies it as DISPATCHER_AGENT_SOCKET."""


class LocalDriver:
    """An instance is a directory, which holds its tags and in which its agent works."""

    Options: ClassVar[type[DriverOptions]] = LocalOptions
    cloud: ClassVar[bool] = False
    listing_delay: ClassVar[float] = 0
    rate_limits: ClassVar[Mapping[str, tuple[int, float]]] = {}

    def __init__(self, options: LocalOptions, context: PoolContext) -> None:
        if options.socket and context.instance_types:
            raise BadConfiguration("socket is for a pool without instance_types; remove one")
        self._records = Records(context.directory)
        socket = options.socket or os.environ.get("DISPATCHER_AGENT_SOCKET")
        self._socket = None if context.instance_types else socket

    @property
    def location(self) -> str:
        return f"through {self._socket}" if self._socket else "on this machine"

    def offers(self, instance_types: Sequence[InstanceType]) -> Sequence[Offer]:
        return [
            Offer(instance_type=listed, price=price, spot=spot, tenure=Tenure.SLICE)
            for listed in instance_types
            for spot, price in ((False, listed.price), (True, listed.spot_price))
            if price is not None
        ] or [Offer(instance_type=_THIS_MACHINE, price=0, tenure=Tenure.OWNED)]

    def launch(self, launch: Launch) -> Sequence[Instance]:
        return [self._instance(id, launch.tags) for id in self._records.add(launch)]

    def instances(self) -> Sequence[Instance]:
        return [self._instance(id, tags) for id, tags in self._records.tags().items()]

    def tag(self, instance: str, tags: Mapping[str, str]) -> None:
        self._records.tag(instance, tags)

    def terminate(self, instances: Sequence[str]) -> None:
        for id in instances:
            self._records.remove(id)

    def _instance(self, id: str, tags: Mapping[str, str]) -> Instance:
        home = str(self._records.home(id))
        endpoint = SocketEndpoint(self._socket) if self._socket else ProcessEndpoint(home)
        return Instance(id=id, state=InstanceState.RUNNING, tags=tags, endpoint=endpoint)
