"""The records of containers and attempts. Only the core changes them."""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field

from dispatcher.model.shape import Shape
from dispatcher.model.states import (
    JobState,
    Outcome,
    Phase,
    Reason,
    StopReason,
)
from dispatcher.model.traffic import Transfer
from dispatcher.model.worker_health import (
    LONGEST_PROOF,
    PROVEN_AFTER,
)

Rank = tuple[int, str]


@dataclass(slots=True, eq=False)
class Container:
    """A unit of work in the queue. Kept small: its full spec stays in the store."""

    id: str
    shape: Shape
    priority: int
    queued_at: float
    jobs: Collection[str]
    """The unfinished jobs that are bound to the container."""
    state: JobState = JobState.QUEUED
    attempts: int = 0
    retries: int = 0
    """How many retries are left for the job's own failures."""
    faults: int = 0
    asked_memory: int = 0
    """The memory that the job asked for. `shape` has more after an attempt has run out."""
    progress: float = 0
    """The seconds of work that its checkpoint holds, with the job's pace divided out."""
    wanted: tuple[Attempt, ...] = ()
    """The attempts whose results are wanted: those that run, or the winner while it publishes."""
    displaced: bool = False
    """Whether it is back in the queue during a preemption, to have capacity ready in time."""
    denied: bool = False
    """Whether its primary job lacks a grant, so that it starts no further attempt."""
    cache_keys: tuple[str, ...] = ()
    """The cache keys of its images and inputs."""
    input_size: int = 0
    """The bytes of its inputs, or 0 if they were not measured."""
    sharing: Sharing | None = None
    vote: Vote | None = None
    """The results so far, if it runs as replicas or as a gang."""

    @property
    def primary_job(self) -> str:
        """The job whose URLs the container uses, and which pays for it."""
        return next(iter(self.jobs))

    @property
    def in_queue(self) -> bool:
        """Whether the container waits for capacity, which a running one may do too."""
        return (
            self.state is JobState.QUEUED or self.displaced or bool(self.vote and self.vote.short)
        )

    def rank(self) -> Rank:
        """Return the queue's sort key: priority, and then age, since ids sort by time."""
        return -self.priority, self.id


@dataclass(slots=True, eq=False)
class Vote:
    """The results so far of a container that runs as replicas, or as a gang."""

    ballots: list[Attempt] = field(default_factory=list)
    """The replicas that have succeeded, or the ranks that have ended."""
    short: bool = False
    """Whether the container is in the queue for one more replica."""


@dataclass(frozen=True, slots=True)
class Usage:
    """What an attempt used: peaks, and means over the time that its program ran.

    A figure is None if it could not be measured.
    """

    memory: int | None = None
    """The most memory at once, without the page cache that the kernel could have reclaimed."""
    cpus: float | None = None
    """The highest CPU rate over about a second or more."""
    gpu_memory: int | None = None
    gpus: float | None = None
    """The utilisation of the attempt's GPUs, added up."""
    disk: int | None = None
    mean_memory: int | None = None
    mean_cpus: float | None = None
    mean_gpu_memory: int | None = None
    mean_gpus: float | None = None
    throttled: float | None = None
    """The share of its time in which its CPU limit held it back, from 0 to 1."""


@dataclass(frozen=True, slots=True)
class UsageSeries:
    """An attempt's usage in each `interval` seconds since it started: mean rates, and peak bytes.

    A point that was not measured is None, and a resource that never was has no points.
    """

    interval: float
    cpus: tuple[float | None, ...] = ()
    throttled: tuple[float | None, ...] = ()
    memory: tuple[int | None, ...] = ()
    disk: tuple[int | None, ...] = ()
    gpus: tuple[float | None, ...] = ()
    gpu_memory: tuple[int | None, ...] = ()


@dataclass(frozen=True, slots=True)
class StepResult:
    """How one step of an attempt ended."""

    started_at: float
    ended_at: float
    exit_code: int
    stdout_end: int
    """The offset in the attempt's log at which the next step's output begins."""
    stderr_end: int


@dataclass(frozen=True, slots=True)
class EndDetails:
    """What is known of an attempt's end, besides its outcome, that decides what comes next."""

    transfer_failed: bool = False
    """The attempt failed on one of its job's URLs."""
    blameless: bool = False
    """Another job made it fail, for example by taking its GPU or filling its disk."""
    checkpoint_saved: bool | None = None
    """Whether it saved a new checkpoint. None if the worker did not say, as when it is gone."""
    own_setup_failed: bool = False
    """The job's `setup` failed, which counts against neither its worker nor its hardware."""
    notice_at: float | None = None
    """When its worker's expiry was to stop it, if that worker expires."""
    after_exit: float = 0
    """The seconds that a rank took to upload and save, once its program had exited."""


@dataclass(slots=True, eq=False)
class Gate:
    """A barrier between some jobs and all the jobs that they wait for.

    With it, N jobs that wait for M others take N + M links, and not one for each pair.
    """

    parents: dict[str, None]
    """The awaited jobs that have yet to end, as an ordered set."""
    jobs: list[str] = field(default_factory=list)
    after_any: set[str] = field(default_factory=set)
    """Those of `parents` that need only end. The others must succeed."""


@dataclass(slots=True, eq=False)
class Need:
    """What one job asks of a container, kept while it has none or shares one."""

    shape: Shape
    priority: int
    retries: int
    cache_keys: tuple[str, ...] = ()
    reuse: bool = False
    gate: Gate | None = None
    """The gate that the job is behind, while it waits for other jobs."""
    shared_failures: int = 0
    """How often a container that the job shared has ended because of another job's URLs."""
    input_size: int = 0


@dataclass(slots=True, eq=False)
class Sharing:
    """The reuse key and the jobs of a container that identical jobs may join."""

    key: str
    needs: OrderedDict[str, Need] = field(default_factory=OrderedDict)
    """Each job's need. Unlike a dict, this finds its first job quickly however many have left."""
    priorities: Counter[int] = field(default_factory=Counter)
    urgent: int = 0
    """How many of the jobs are urgent."""

    def add(self, job: str, need: Need) -> None:
        """Add a job, after those that are there."""
        self.needs[job] = need
        self.priorities[need.priority] += 1
        if need.shape.urgent:
            self.urgent += 1

    def remove(self, job: str) -> Need:
        """Remove a job, and return its need."""
        need = self.needs.pop(job)
        self._uncount(need.priority)
        if need.shape.urgent:
            self.urgent -= 1
        return need

    def reprioritise(self, job: str, priority: int) -> None:
        """Change one job's priority, and the count of jobs at each priority."""
        self._uncount(self.needs[job].priority)
        self.needs[job].priority = priority
        self.priorities[priority] += 1

    def _uncount(self, priority: int) -> None:
        self.priorities[priority] -= 1
        if not self.priorities[priority]:
            del self.priorities[priority]


@dataclass(slots=True, eq=False)
class Delivery:
    """A job that ends as its container did, once it has copies of the outputs."""

    need: Need
    container: str
    final: JobState
    exit_code: int | None = None
    reason: Reason | None = None
    saved: float = 0
    """The dollars that running the job would have cost."""


@dataclass(slots=True, eq=False, kw_only=True)
class Attempt:
    """One try of a container on one worker. It holds its capacity until it has ended."""

    id: str
    container: str
    number: int
    worker: str
    instance_type: str
    arch: str = "amd64"
    shape: Shape
    gpus: tuple[str, ...]
    job: str
    """The job that pays for the attempt."""
    share: float
    """The attempt's share of its worker, and so of the worker's price."""
    cost: float = 0
    """The dollars that the attempt was charged, once it has ended."""
    assigned_at: float
    variant: str = "default"
    model: str = ""
    """The model of the attempt's GPUs, or else of its CPU."""
    projected: float | None = None
    """The seconds that it was expected to take, if anything was known."""
    phase: Phase = Phase.PREPARE
    started_at: float | None = None
    exited_at: float | None = None
    """When its program exited, if outputs followed."""
    ended_at: float | None = None
    outcome: Outcome | None = None
    exit_code: int | None = None
    message: str | None = None
    uploaded: int = 0
    """How many files it has staged, if it has finished them all."""
    digest: str | None = None
    """One digest of all the staged files, by which replicas are compared."""
    outvoted: bool = False
    usage: Usage | None = None
    steps: tuple[StepResult, ...] | None = None
    """The steps that ran, once the attempt has ended and if its job has `steps`."""
    resume_failed: bool = False
    """Whether it failed at once on its checkpoint, which later attempts therefore skip."""
    logs_expired: bool = False
    trial: bool = False
    """Whether the planner put it on this hardware to learn a speed, not because it seemed best."""
    resumed: bool = False
    """Whether its worker has reported that it starts from a checkpoint."""
    stop_reason: StopReason | None = None
    """Why it has been ordered to stop, if it has."""
    idle_warning: str | None = None
    """The warning that its `idle_timeout` is about to stop it. It is not stored."""
    gpu_idle: str | None = None
    """Its worker's report that its GPUs are idle, while that holds. It is not stored."""
    pace: float = 0
    """The log of the factor by which it should take longer than its class. It is not stored."""
    head_start: float = 0
    """The seconds that its container's progress should save it. It is not stored."""
    details: EndDetails = EndDetails()
    """What else is known of its end. A rank's is needed until all its peers have ended."""
    written: tuple[Transfer, ...] = ()
    """Its outputs so far, and its latest save. They are not stored."""

    @property
    def rank(self) -> int:
        """The attempt's place in its gang, from 0. A gang's attempts are numbered in that order."""
        return (self.number - 1) % self.shape.nodes

    @property
    def run(self) -> int:
        """Which try of its container this is, from 1. A gang's ranks all have the same."""
        return (self.number - 1) // self.shape.nodes + 1

    def work_done(self, now: float) -> float:
        """Return the seconds of its job that are done, counting earlier attempts' saved work."""
        return now - self.assigned_at + self.head_start

    def work_without_setup(self, now: float) -> float:
        """Return `work_done`, but for a job with a `setup` only from its program's start.

        Few attempts have to run the setup, so its time says nothing about the next job's.
        """
        if not self.shape.has_setup:
            return self.work_done(now)
        return now - (now if self.started_at is None else self.started_at) + self.head_start

    def progress(self, now: float) -> float:
        """Return what its container's `progress` would be if all its work so far were saved.

        The time that it took to prepare is none of that, since the next attempt takes it again.
        """
        ran_for = 0 if self.started_at is None else max(0, now - self.started_at)
        return (ran_for + self.head_start) / math.exp(self.pace)

    @property
    def proven_at(self) -> float:
        """The time from which the attempt is known not to have failed at once."""
        started = math.inf if self.started_at is None else self.started_at
        return min(self.assigned_at + LONGEST_PROOF, started + PROVEN_AFTER)

    @property
    def late(self) -> bool:
        """Whether the attempt was expected to miss its deadline when it was placed."""
        return (
            self.shape.deadline is not None
            and self.assigned_at + (self.projected or 0) > self.shape.deadline
        )
