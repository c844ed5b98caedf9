"""A plug-in driver whose launches take no time, and whose instances are all stub workers.

It is copied to where the daemon finds it, so it imports nothing from the benchmarks.
"""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from drivers.contract import (
    DriverOptions,
    Instance,
    InstanceState,
    InstanceType,
    Launch,
    Offer,
    PoolContext,
    SshEndpoint,
)


class InstantOptions(DriverOptions):
    port: int
    host_key: str
    key_file: str
    journal: str
    """Gets a line for each instance: when it was asked for."""


class InstantCloud:
    Options: ClassVar[type[DriverOptions]] = InstantOptions
    cloud: ClassVar[bool] = True
    listing_delay: ClassVar[float] = 0
    rate_limits: ClassVar[Mapping[str, tuple[int, float]]] = {}

    location = "in the daemon's memory"

    def __init__(self, options: InstantOptions, context: PoolContext) -> None:
        self._journal = options.journal
        self._endpoint = SshEndpoint(
            "127.0.0.1", options.port, "stub", options.host_key, options.key_file
        )
        self._launched: dict[str, list[Instance]] = {}
        self._instances: dict[str, Instance] = {}
        self._lock = threading.Lock()

    def offers(self, instance_types: Sequence[InstanceType]) -> Sequence[Offer]:
        return [Offer(instance_type=each, price=each.price) for each in instance_types]

    def launch(self, launch: Launch) -> Sequence[Instance]:
        with self._lock:
            if launch.token not in self._launched:
                with open(self._journal, "a") as journal:
                    journal.write(f"{time.time()}\n" * launch.count)
                made = [self._instance(launch, index) for index in range(launch.count)]
                self._launched[launch.token] = made
                self._instances.update((instance.id, instance) for instance in made)
            return self._launched[launch.token]

    def instances(self) -> Sequence[Instance]:
        with self._lock:
            return list(self._instances.values())

    def tag(self, instance: str, tags: Mapping[str, str]) -> None:
        with self._lock:
            known = self._instances[instance]
            self._instances[instance] = replace(known, tags={**known.tags, **tags})

    def terminate(self, instances: Sequence[str]) -> None:
        with self._lock:
            for id in instances:
                self._instances.pop(id, None)

    def _instance(self, launch: Launch, index: int) -> Instance:
        id = f"{launch.token}-{index}"
        return Instance(
            id=id, state=InstanceState.RUNNING, tags=launch.tags, endpoint=self._endpoint
        )
