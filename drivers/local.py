"""This machine: whole, or for demos and tests cut into pretend instances of listed types."""

import json
import os
import shutil
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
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

# Nothing is listed for it: its agent's measurement is all that counts.
_THIS_MACHINE = InstanceType(name="local", cpus=0, memory=0, price=0)
_RECORD = "instance.json"


class LocalOptions(DriverOptions):
    socket: str | None = None
    """Of `dispatcher agent`. The systemd unit supplies it as DISPATCHER_AGENT_SOCKET."""


class LocalDriver:
    """An instance is a directory, which holds its tags and in which its agent works."""

    Options: ClassVar[type[DriverOptions]] = LocalOptions
    cloud: ClassVar[bool] = False
    listing_delay: ClassVar[float] = 0

    _lock = threading.Lock()

    def __init__(self, options: LocalOptions, context: PoolContext) -> None:
        self._context = context
        socket = options.socket or os.environ.get("DISPATCHER_AGENT_SOCKET")
        self._socket = None if context.instance_types else socket

    @property
    def location(self) -> str:
        return f"through {self._socket}" if self._socket else "on this machine"

    def offers(self) -> Sequence[Offer]:
        return [
            Offer(instance_type=listed, price=listed.price, tenure=Tenure.SLICE)
            for listed in self._context.instance_types
        ] or [Offer(instance_type=_THIS_MACHINE, price=0, tenure=Tenure.OWNED)]

    def launch(self, launch: Launch) -> Sequence[Instance]:
        ids = [f"{launch.token}-{index}" for index in range(launch.count)]
        with self._lock:
            try:
                for id in ids:
                    self._home(id).mkdir(parents=True, exist_ok=True)
                    self._write_tags(id, launch.tags)
            except OSError as error:
                raise BadConfiguration(str(error)) from error
        return [self._instance(id, launch.tags) for id in ids]

    def instances(self) -> Sequence[Instance]:
        with self._lock:
            records = sorted(self._context.directory.glob(f"*/{_RECORD}"))
            return [self._instance(r.parent.name, json.loads(r.read_bytes())) for r in records]

    def tag(self, instance: str, tags: Mapping[str, str]) -> None:
        with self._lock:
            present = json.loads((self._home(instance) / _RECORD).read_bytes())
            self._write_tags(instance, {**present, **tags})

    def terminate(self, instances: Sequence[str]) -> None:
        for id in instances:
            with self._lock:
                (self._home(id) / _RECORD).unlink(missing_ok=True)
            shutil.rmtree(self._home(id), ignore_errors=True)

    def _home(self, id: str) -> Path:
        return self._context.directory / id

    def _write_tags(self, id: str, tags: Mapping[str, str]) -> None:
        with (draft := self._home(id) / f"{_RECORD}.new").open("w") as file:
            json.dump(dict(tags), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._home(id) / _RECORD)

    def _instance(self, id: str, tags: Mapping[str, str]) -> Instance:
        home = str(self._home(id))
        endpoint = SocketEndpoint(self._socket) if self._socket else ProcessEndpoint(home)
        return Instance(id=id, state=InstanceState.RUNNING, tags=tags, endpoint=endpoint)
