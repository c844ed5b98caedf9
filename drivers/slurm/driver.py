"""Gets allocations with sbatch, lists them with squeue, and ends them with scancel."""

import contextlib
import hashlib
import json
import math
import re
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

from drivers.contract import (
    LAUNCH_TAG,
    AllocationEndpoint,
    AllocationFacts,
    BadConfiguration,
    DriverError,
    DriverOptions,
    Finding,
    Instance,
    InstanceState,
    InstanceType,
    Launch,
    Offer,
    PoolContext,
    Resource,
    RetryLater,
    SshEndpoint,
    Tenure,
)
from drivers.slurm import batch, queue
from drivers.slurm.errors import failure
from drivers.slurm.listings import SharedListings
from drivers.slurm.options import SlurmOptions
from drivers.slurm.queue import Allocation
from drivers.slurm.submit_host import Run, SubmitHost
from drivers.ssh_options import checked_key

_SBATCH_OPTIONS = "sbatch"
"""The key in an offer's details."""


class SlurmDriver:
    """A driver whose instances are one-node batch jobs of an ordinary account on a Slurm cluster.

    A job is the pool's only if it has both the pool's name for its jobs and the pool's tags.
    """

    Options: ClassVar[type[DriverOptions]] = SlurmOptions

    cloud: ClassVar[bool] = False
    runs_gangs: ClassVar[bool] = False
    listing_delay: ClassVar[float] = 0
    rate_limits: ClassVar[Mapping[str, tuple[int, float]]] = {
        "instances": (10, 0.2),
        "launch": (10, 1),
        "terminate": (10, 1),
    }

    _launch_locks: ClassVar[defaultdict[str, threading.Lock]] = defaultdict(threading.Lock)
    """By location, so that a launch and its repeat never both find their token missing."""
    _shared_listings: ClassVar[defaultdict[str, SharedListings]] = defaultdict(SharedListings)
    """By location. They outlast a reload, as a launch by the pool's earlier driver may."""

    def __init__(self, options: SlurmOptions, context: PoolContext) -> None:
        if not context.instance_types:
            raise BadConfiguration(
                "a slurm pool needs instance_types, which are the sizes of its allocations; "
                "list each with its cpus and memory"
            )
        login = None
        if account := options.login:
            key_file = checked_key(context.config_directory, account.ssh_key_file)
            login = SshEndpoint(
                account.address, account.port, account.user, account.host_key, key_file
            )
        self._options = options
        self._marks = context.marks
        self._host = SubmitHost(login, options.environment)
        self._name = re.sub(r"[^\w.-]", "_", f"dispatcher-{context.pool}", flags=re.A)
        self._launch_lock = self._launch_locks[self.location]
        self._listings = self._shared_listings[self.location]
        self._listings.expire_for(self._name)
        self._cancellable: Collection[str] = ()
        """The allocations that were pending or running at the last call of `resources`."""

    @property
    def location(self) -> str:
        login = self._host.login
        where = f"through {login.user}@{login.host}:{login.port}" if login else "from this host"
        config = self._options.environment.get("SLURM_CONF")
        return f"{where}, with {config}" if config else where

    def offers(self, instance_types: Sequence[InstanceType]) -> Sequence[Offer]:
        options = self._options
        return [
            Offer(
                instance_type=each,
                price=each.price,
                tenure=Tenure.SLICE,
                spot=options.preemptible,
                lifetime=60 * math.ceil(options.time / 60),
                allocation=AllocationFacts(queue_patience=options.queue_patience),
                details=((_SBATCH_OPTIONS, json.dumps(batch.resource_options(options, each))),),
            )
            for each in instance_types
        ]

    def launch(self, launch: Launch) -> Sequence[Instance]:
        """Submit as many jobs as Slurm does not yet have with the launch's token."""
        tags = {**launch.tags, LAUNCH_TAG: launch.token}
        with self._launch_lock, self._changing() as run:
            found = (a for a in self._allocations(run) if a.tags.get(LAUNCH_TAG) == launch.token)
            instances = [self._instance(each) for each in found]
            while len(instances) < launch.count:
                try:
                    instances.append(self._submit(run, launch, tags))
                except DriverError as error:
                    if isinstance(error, RetryLater) or not instances:
                        raise
                    break
        return instances

    def _submit(self, run: Run, launch: Launch, tags: Mapping[str, str]) -> Instance:
        assert launch.keeper
        command = [
            "sbatch",
            *json.loads(dict(launch.offer.details)[_SBATCH_OPTIONS]),
            "--parsable",
            f"--job-name={self._name}",
            f"--comment={queue.comment_for(tags)}",
            f"--output={batch.log_file(self._options, '%j')}",
        ]
        reply = run(command, batch.script(self._options, _rendezvous(tags), launch.keeper))
        ids = re.findall(r"^(\d+)(?:;.*)?$", reply.output, re.M)
        if reply.status or not ids:
            raise failure("sbatch", reply)
        return Instance(id=ids[-1], state=InstanceState.RUNNING, tags=tags, queued=_queued("None"))

    def instances(self) -> Sequence[Instance]:
        return [self._instance(each) for each in self._listed()]

    def tag(self, instance: str, tags: Mapping[str, str]) -> None:
        with self._changing() as run:
            for each in self._allocations(run):
                if each.id == instance:
                    comment = queue.comment_for({**each.tags, **tags})
                    reply = run(
                        ["scontrol", "update", f"JobId={each.id}", f"Comment={comment}"], ""
                    )
                    if reply.status:
                        raise failure("scontrol", reply)

    def terminate(self, instances: Sequence[str]) -> None:
        """Cancel those of the jobs that are still the pool's. Slurm uses its ids again."""
        with self._changing() as run:
            live = (a for a in self._allocations(run) if a.instance_state is InstanceState.RUNNING)
            self._cancel(run, [each.id for each in live if each.id in instances])

    def _cancel(self, run: Run, ids: Sequence[str]) -> None:
        if ids:  # Without an id, scancel would take every job of that name.
            reply = run(["scancel", "--quiet", f"--name={self._name}", *ids], "")
            if reply.status:
                raise failure("scancel", reply)

    def resources(self) -> Sequence[Resource]:
        """Return the pool's allocations that have not ended, of any store.

        Other pools' are left out, since all configs that name no cluster have the same one.
        """
        left = [a for a in self._listed() if a.instance_state is not InstanceState.TERMINATED]
        self._cancellable = {a.id for a in left if a.instance_state is InstanceState.RUNNING}
        return [Resource("allocation", a.id, f"{a.name}, {a.state.lower()}") for a in left]

    def remove(self, resource: Resource) -> None:
        """Cancel an allocation that `resources` has just listed, with no further squeue."""
        if resource.id in self._cancellable:
            with self._changing() as run:
                self._cancel(run, [resource.id])

    def console(self, instance: str) -> str:
        """Return the end of the log that an allocation leaves if it fails to start."""
        path = batch.log_file(self._options, instance)
        with self._host.session() as run:
            reply = run(["tail", "-c", "8192", "--", path], "")
        if reply.status:
            return (
                f"There is no {path}. The allocation either got as far as starting Python, "
                "or its node cannot write to log_directory."
            )
        return reply.output

    def preflight(self, instance_types: Sequence[InstanceType]) -> Sequence[Finding]:
        """Ask sbatch whether it would accept each type, without submitting anything."""
        findings = []
        with self._host.session() as run:
            self._allocations(run)
            findings.append(Finding(True, "squeue", f"Slurm answers {self.location}"))
            for each in instance_types:
                options = batch.resource_options(self._options, each)
                reply = run(["sbatch", "--test-only", *options], "#!/bin/sh\n")
                message = reply.complaint if reply.status else "sbatch would accept it"
                findings.append(Finding(not reply.status, each.name, message))
        return findings

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Run]:
        """Yield a session whose commands, even if they fail, may outdate the shared listing."""
        try:
            with self._host.session() as run:
                yield run
        finally:
            self._listings.expire_for(self._name)

    def _listed(self) -> list[Allocation]:
        """Return the pool's allocations, from a listing that other pools may share."""

        def fetch(names: Collection[str]) -> list[Allocation]:
            with self._host.session() as run:
                return queue.allocations(run, names)

        source = self._host.login, frozenset(self._options.environment.items())
        return self._own(self._listings.allocations(self._name, source, fetch))

    def _allocations(self, run: Run) -> list[Allocation]:
        """Return the pool's allocations as they are now."""
        return self._own(queue.allocations(run, [self._name]))

    def _own(self, allocations: Iterable[Allocation]) -> list[Allocation]:
        marks = self._marks.items()
        return [a for a in allocations if a.name == self._name and marks <= a.tags.items()]

    def _instance(self, allocation: Allocation) -> Instance:
        id, state, tags = allocation.id, allocation.instance_state, allocation.tags
        if state is not InstanceState.RUNNING:
            return Instance(id=id, state=state, tags=tags, ending=allocation.ending)
        if allocation.is_waiting:
            why = "its node is starting" if allocation.state == "CONFIGURING" else allocation.reason
            return Instance(id=id, state=state, tags=tags, queued=_queued(why))
        step = "srun", f"--jobid={id}", "--job-name=link", *batch.STEP_OPTIONS
        endpoint = AllocationEndpoint(
            launcher=self._host.command(step),
            rendezvous=f"{_rendezvous(tags)}-{id}",
            node=allocation.node,
            login=self._host.login,
        )
        return Instance(
            id=id,
            state=state,
            tags=tags,
            endpoint=endpoint,
            started_at=allocation.started_at,
            expires_at=allocation.expires_at,
        )


def _queued(reason: str) -> str:
    return "Slurm's queue" if reason in ("", "None") else f"Slurm's queue ({reason})"


def _rendezvous(tags: Mapping[str, str]) -> str:
    """Return the start of the path at which a launch's keepers listen, on their nodes."""
    digest = hashlib.sha256(tags.get(LAUNCH_TAG, "").encode()).hexdigest()
    return f"/tmp/dispatcher-{digest[:12]}"
