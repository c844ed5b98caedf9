"""Pins the versions of everything that a reusable job reads, and looks for an identical job that
succeeded and whose outputs are intact.
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from dataclasses import astuple
from functools import partial

from dispatcher.core.events import Resolved, Success
from dispatcher.data import http_lookups, rpc_snapshots
from dispatcher.data.blocking import Threads, map_concurrently
from dispatcher.data.contract import DataError, Entry, Missing
from dispatcher.data.delivery import intact_copy
from dispatcher.data.services import DataServices
from dispatcher.data.shared_lookups import SharedLookups
from dispatcher.data.storage import identity_of
from dispatcher.model import snapshots
from dispatcher.model.data import Input, bare
from dispatcher.model.reuse_key import Pin, Versions, digest
from dispatcher.model.rules import PoolRules
from dispatcher.model.spec import JobSpec
from dispatcher.model.states import Outcome, Reason
from dispatcher.model.urls import parse_url
from dispatcher.store import pins
from dispatcher.store.work import Work

RETRY_TIMEOUT = 20.0
"""The seconds for which a store or a server that fails is retried. After that the job runs without
being pinned."""


def web_identity(url: str, etag: str) -> str:
    """Return the identity of an https input.

    It includes the URL, since an ETag means something only at its own URL.
    """
    return digest([url, etag])


def _eligible_pools(spec: JobSpec, pools: Mapping[str, PoolRules]) -> list[PoolRules]:
    """Return the pools that some variant of the job allows and that have all of its volumes."""
    named = {
        name
        for variant in spec.variant_specs().values()
        for name in variant.requires.pools or pools
    }
    return [
        p for p in pools.values() if p.name in named and spec.volumes.keys() <= p.volumes.keys()
    ]


def volume_versions(spec: JobSpec, pools: Mapping[str, PoolRules]) -> dict[str, str]:
    """Return the declared version of each of the job's volumes.

    Raises `DataError` unless every pool that could run the job declares the same versions.
    """
    eligible = _eligible_pools(spec, pools)
    versions = {}
    for name in spec.volumes:
        declared = {pool.volumes[name].version for pool in eligible}
        if len(declared) > 1:
            raise DataError(f"Volume {name} has different versions in the pools that have it.")
        version = next(iter(declared), None)
        if not version:
            raise DataError(f"Volume {name} has no declared version.")
        versions[name] = version
    return versions


class Pinning:
    """Carries out the core's `Resolve` effects, and shares lookups between jobs."""

    def __init__(self, data_services: DataServices) -> None:
        self._data_services = data_services
        self._threads = Threads(32)
        self._lookups = SharedLookups(RETRY_TIMEOUT)

    async def resolve(self, job: str, since: float) -> Resolved:
        """Pin the job unless it is pinned, look for a success to reuse, and return the event.

        `since` is when the job became ready, on the monotonic clock.
        """
        work = await self._threads(self._data_services.history.work_of_job, job)
        if denial := self._data_services.permissions(work.user).denial(work.spec):
            return Resolved(job, failure=Reason(Outcome.SETUP_FAILED, f"{denial}."))
        try:
            pin = work.pin or Pin.of(work.spec, await self._versions(work, since))
        except Missing as error:
            return Resolved(job, failure=Reason(Outcome.SETUP_FAILED, f"Its input {error}"))
        except DataError as error:
            pin = Pin(problem=str(error))
        new_pin = None if work.pin else pin
        key = pin.key
        if key is None:
            return Resolved(job, pin=new_pin)
        # What a job finds on a volume or in a checkpoint, and what is kept of it, is its user's.
        is_personal = work.spec.volumes or work.spec.checkpoint or work.spec.keeps_files
        across_users = self._data_services.settings.reuse.across_users and not is_personal
        user = None if across_users else work.user
        arch = work.spec.resources.arch
        success = None
        with contextlib.suppress(DataError):
            success = await self._lookups.run(
                (key, user, arch, work.user),
                since,
                lambda: self._success(key, user, arch, work.user),
            )
        return Resolved(job, f"{key} {user}" if user else key, success, new_pin)

    async def _success(
        self, key: str, user: str | None, arch: str | None, reader: str
    ) -> Success | None:
        """Find a success with this reuse key whose outputs are intact and readable by `reader`.

        Only `user`'s jobs are searched, or everyone's if that is None.
        """
        history = self._data_services.history
        candidates = pins.successes(key, user, arch)
        storage = self._data_services.storage_of(reader)
        if found := await intact_copy(self._data_services, self._threads, storage, key, candidates):
            container, _ = found
            return Success(container, await self._threads(history.ask, pins.cost_of, container))
        return None

    async def _versions(self, work: Work, since: float) -> Versions:
        """Find the current version of each input, image, build, volume, secret and role."""
        spec = work.spec
        credentials = self._data_services.credentials
        given = spec.all_inputs
        found = await map_concurrently(lambda entry: self._input(work, entry, since), given)
        inputs = dict(zip((bare(entry.path) for entry in given), found, strict=True))
        variants = spec.variant_specs().values()
        pools = self._data_services.rules.pools
        steps = [step for variant in variants for step in variant.programs()]
        if workdir := next((s.workdir for s in steps if s.workdir and not s.image), None):
            raise DataError(f"Its workdir, {workdir}, holds files that have no version.")
        app = spec.app or ""
        builds = {
            pool.name: pool.apps[app] for pool in _eligible_pools(spec, pools) if app in pool.apps
        }
        named = [variant.image for variant in variants] + [step.image for step in steps]
        named += [build.image for build in builds.values()]
        images = list(dict.fromkeys(filter(None, named)))
        names = [secret.name for secret in spec.secrets]
        values = await map_concurrently(lambda name: self._threads(credentials.secret, name), names)
        volumes = volume_versions(spec, pools)
        digests = await map_concurrently(lambda image: self._digest(work.submission, image), images)
        return Versions(
            volumes=volumes,
            images=dict(zip(images, digests, strict=True)),
            builds=builds,
            inputs={path: identity for path, (identity, _) in inputs.items()},
            handles={path: handle for path, (_, handle) in inputs.items() if handle},
            secrets=dict(zip(names, map(credentials.fingerprint, values), strict=True)),
            aws_role=spec.aws_role and credentials.role_arn(spec.aws_role),
            owner=work.user if any(entry.upload or entry.job for entry in given) else None,
        )

    async def _input(self, work: Work, entry: Input, since: float) -> tuple[str, str | None]:
        """Return an input's identity, and any handle for reading that version later."""
        if entry.upload:
            checkpoint = work.spec.checkpoint and work.spec.checkpoint.path
            of_upload = "upload", work.user, entry.upload, entry.path, checkpoint, work.spec.workdir
            identify = partial(self._threads, self._upload_identity, work, entry)
            return await self._lookups.run(of_upload, since, identify), None
        if entry.job:
            storage = self._data_services.storage_of(work.user)
            outputs = self._data_services.job_outputs
            return identity_of(await outputs.entries(self._threads, storage, work, entry)), None
        if entry.url:
            cache_key = "input", work.user, entry.url, None if entry.as_it_is else work.gate
            return await self._lookups.run(cache_key, since, lambda: self._pin_url(work, entry))
        content = (entry.content or "").encode()
        return identity_of([Entry("", len(content), "", hashlib.sha256(content).hexdigest())]), None

    def _upload_identity(self, work: Work, entry: Input) -> str:
        entries, _ = rpc_snapshots.entries_for(self._data_services, work, entry)
        # A lone file that goes into a directory keeps its name, so that name counts too.
        return digest([snapshots.identity(entries), entry.name_in_directory])

    async def _pin_url(self, work: Work, entry: Input) -> tuple[str, str | None]:
        place = parse_url(entry.url or "")
        storage = self._data_services.storage_of(work.user)
        if place.scheme == "https":
            if etag := await http_lookups.etag_of(place, storage.permissions):
                return web_identity(place.path, etag), etag
            raise DataError(f"{place} has no strong ETag to tell its versions apart.")
        entries, _ = await self._data_services.inputs.listing(
            self._threads, storage, work, entry, hashed=True
        )
        handle = None
        if len(entries) == 1 and entries[0].is_version_retained:
            handle = json.dumps(astuple(entries[0]))
        return identity_of(entries), handle

    async def _digest(self, submission: str, reference: str) -> str:
        lookup = await self._data_services.digests.resolve(submission, reference)
        if not lookup.digest:
            raise DataError(lookup.problem)
        return lookup.digest
