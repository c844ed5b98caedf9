"""Finds network interfaces and disks of ours that have no VM, and sweeps the old ones away."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import structlog

from drivers.azure import names
from drivers.azure.api import DISKS, NICS, Api, Json, for_each, part, tags_of
from drivers.azure.options import CREATED_TAG
from drivers.contract import DriverError

log = structlog.get_logger()

_LONGEST_INTERVAL = 60.0
_MOST_AT_ONCE = 50


@dataclass(frozen=True, slots=True)
class Owner:
    prefix: str
    marks: Mapping[str, str]

    def loose(self, parts: Sequence[Json], vms: Collection[str]) -> Iterator[Json]:
        """A part is not attached until some time after its VM is listed."""
        alive = {name.lower() for name in vms}
        for each in parts:
            vm = names.vm_of_our_part(each, self.prefix, self.marks)
            if vm and vm.lower() not in alive and not _attached(each):
                yield each


class Sweeper:
    def __init__(self, api: Api, owner: Owner, age: float) -> None:
        self._api = api
        self._owner = owner
        self._age = age
        self._due_at = 0.0

    def sweep(self, vms: Collection[str], nics: Sequence[Json]) -> None:
        """Spares the parts of the named `vms`.

        Raises nothing: it rides on a listing, without which no VM would be terminated.
        """
        if time.monotonic() < self._due_at:
            return
        self._due_at = time.monotonic() + min(self._age, _LONGEST_INTERVAL)
        self._remove(NICS, nics, vms)
        try:
            self._remove(DISKS, self._api.every(DISKS), vms)
        except DriverError as error:
            log.warning("leftover disks not listed", error=str(error))

    def _remove(self, kind: str, parts: Sequence[Json], vms: Collection[str]) -> None:
        old = [each["name"] for each in self._owner.loose(parts, vms) if self._is_old(each)]
        del old[_MOST_AT_ONCE:]
        outcomes = for_each(lambda name: self._api.delete(kind, name), old)
        for name, error in zip(old, outcomes, strict=True):
            if error:
                log.warning("leftover not removed", resource=name, error=str(error))
            else:
                log.info("leftover removed", resource=name)

    def _is_old(self, resource: Json) -> bool:
        """One of unknown age may belong to a launch that is under way."""
        made = part(resource, "properties", "timeCreated") or tags_of(resource).get(CREATED_TAG)
        try:
            age = datetime.now(UTC) - datetime.fromisoformat(made or "")
        except (TypeError, ValueError):
            return False
        going = part(resource, "properties", "provisioningState") == "Deleting"
        return age.total_seconds() >= self._age and not going


def _attached(resource: Json) -> bool:
    properties = resource.get("properties") or {}
    holder = resource.get("managedBy") or properties.get("virtualMachine")
    return bool(holder) or properties.get("diskState", "Unattached") != "Unattached"
