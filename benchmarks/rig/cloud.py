"""A plug-in driver whose launches take no time, and whose instances are all stub workers.

It is copied to where the daemon finds it, so it imports nothing from the benchmarks.
"""

import json
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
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
    """The cloud's state, which daemons share: a line of JSON for each call that changed it."""


class InstantCloud:
    Options: ClassVar[type[DriverOptions]] = InstantOptions
    cloud: ClassVar[bool] = True
    listing_delay: ClassVar[float] = 0
    rate_limits: ClassVar[Mapping[str, tuple[int, float]]] = {}

    location = "in its journal"

    def __init__(self, options: InstantOptions, context: PoolContext) -> None:
        self._journal = options.journal
        self._endpoint = SshEndpoint(
            "127.0.0.1", options.port, "stub", options.host_key, options.key_file
        )
        self._read = 0
        self._tokens = Path(f"{options.journal}.tokens")
        """A file for each launch. In memory, they would count as the daemon's own growth."""
        self._tokens.mkdir(exist_ok=True)
        self._instances: dict[str, Instance] = {}
        self._lock = threading.RLock()

    def offers(self, instance_types: Sequence[InstanceType]) -> Sequence[Offer]:
        return [Offer(instance_type=each, price=each.price) for each in instance_types]

    def launch(self, launch: Launch) -> Sequence[Instance]:
        with self._lock:
            if not (seen := self._tokens / launch.token).exists():
                self._record(token=launch.token, count=launch.count, tags=dict(launch.tags))
                seen.touch()
            return self._made(launch.token, launch.count, launch.tags)

    def instances(self) -> Sequence[Instance]:
        with self._lock:
            self._catch_up()
            return list(self._instances.values())

    def tag(self, instance: str, tags: Mapping[str, str]) -> None:
        self._record(tagged=instance, tags=dict(tags))

    def terminate(self, instances: Sequence[str]) -> None:
        self._record(terminated=list(instances))

    def _record(self, **call: object) -> None:
        with self._lock:
            with open(self._journal, "a") as journal:
                journal.write(json.dumps({"at": time.time(), **call}) + "\n")
            self._catch_up()

    def _catch_up(self) -> None:
        with open(self._journal, "a+") as journal:
            journal.seek(self._read)
            lines, self._read = journal.read().splitlines(), journal.tell()
        for call in map(json.loads, lines):
            if token := call.get("token"):
                made = self._made(token, call["count"], call["tags"])
                self._instances.update((instance.id, instance) for instance in made)
            elif known := self._instances.get(call.get("tagged")):
                self._instances[known.id] = replace(known, tags={**known.tags, **call["tags"]})
            for id in call.get("terminated", ()):
                self._instances.pop(id, None)

    def _made(self, token: str, count: int, tags: Mapping[str, str]) -> list[Instance]:
        return [
            Instance(
                id=f"{token}-{n}", state=InstanceState.RUNNING, tags=tags, endpoint=self._endpoint
            )
            for n in range(count)
        ]
