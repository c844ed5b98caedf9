"""The states that jobs, attempts and workers pass through, and the reasons given for them."""

import enum
from dataclasses import dataclass


class JobState(enum.StrEnum):
    """The state of a job, and of its container."""

    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def final(self) -> bool:
        """Whether the job has ended."""
        return self not in _UNFINISHED


_UNFINISHED = frozenset({JobState.QUEUED, JobState.RUNNING})


class Phase(enum.StrEnum):
    """How far an attempt has come. Its job has a result only when it has ended."""

    PREPARE = "prepare"
    RUN = "run"
    UPLOAD = "upload"
    VOTE = "vote"
    """The attempt is a replica or a rank that has left its worker, and waits for the others."""
    PUBLISH = "publish"
    """The attempt has left its worker and is the winner. Its outputs are being published."""
    ENDED = "ended"


class Outcome(enum.StrEnum):
    """How an attempt ended."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    OUT_OF_MEMORY = "out_of_memory"
    OUT_OF_DISK = "out_of_disk"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    IDLE = "idle"
    GPU_IDLE = "gpu_idle"
    PREEMPTED = "preempted"
    LOST = "lost"
    GPU_FAULT = "gpu_fault"
    SETUP_FAILED = "setup_failed"

    @property
    def is_own_failure(self) -> bool:
        """Whether the attempt failed, and neither the infrastructure nor a stop was the cause."""
        is_stop = self is Outcome.CANCELLED or self.is_idle
        return not (self is Outcome.SUCCEEDED or self.fault or is_stop)

    @property
    def fault(self) -> bool:
        """Whether the failure is the infrastructure's, and not the job's."""
        return self in _FAULTS

    @property
    def is_idle(self) -> bool:
        """Whether the worker stopped the attempt as idle, which is nobody's failure."""
        return self in _IDLE


_FAULTS = frozenset({Outcome.PREEMPTED, Outcome.LOST, Outcome.GPU_FAULT})
_IDLE = frozenset({Outcome.IDLE, Outcome.GPU_IDLE})


class StopReason(enum.StrEnum):
    """Why the core ordered an attempt to stop. `core/stopping.py` says what follows from each."""

    CANCELLED = "cancelled"
    """The attempt's job was cancelled."""
    CLOSED = "closed"
    """The job was cancelled, and ends once its outputs are kept, as when it is idle."""
    SUPERSEDED = "superseded"
    """The container has ended without the attempt, as when other replicas reached a quorum."""
    BUDGET = "budget"
    """The budget of the attempt's user is spent."""
    REQUEUED = "requeued"
    """A person has sent the job back to the queue, or is emptying its worker."""
    MOVED = "moved"
    """A cheaper worker is ready for the job."""
    YIELDED = "yielded"
    """A job with a better claim needs the attempt's room."""
    PEER_FAILED = "peer_failed"
    """Another rank of its gang has failed, or has been stopped in a way that ends the job."""
    PEER_STOPPED = "peer_stopped"
    """Another rank of its gang has been lost or stopped, so that the gang must start again."""
    UNKNOWN = "unknown"
    """The store has no record of the order, as after the restore of an earlier backup."""


class WorkerState(enum.StrEnum):
    """Where a worker is in its lifecycle, from its launch call until its instance is gone."""

    LAUNCHING = "launching"
    BOOTING = "booting"
    READY = "ready"
    UNREACHABLE = "unreachable"
    TERMINATING = "terminating"
    GONE = "gone"

    @property
    def leaving(self) -> bool:
        """Whether the worker is being terminated or is gone, which is never undone."""
        return self in (WorkerState.TERMINATING, WorkerState.GONE)

    @property
    def starting(self) -> bool:
        """Whether the worker has yet to become ready for the first time."""
        return self in (WorkerState.LAUNCHING, WorkerState.BOOTING)


class WorkerMode(enum.StrEnum):
    """Whether a worker takes new work, and what becomes of it if not."""

    RUN = "run"
    DRAIN = "drain"
    """The worker takes no more work. Unless it is a lab machine, it is terminated once empty."""
    HOLD = "hold"
    """The worker takes no more work, and is terminated only if an operator asks."""


class Cause(enum.StrEnum):
    """The reason codes that steer what the dispatcher does next. All others only inform."""

    BOOT_FAILURES = "boot_failures"
    CONFIG = "config"
    EXPIRED = "expired"
    GPU_FAULT = "gpu_fault"
    NO_CAPACITY = "no_capacity"
    NO_CONTACT = "no_contact"
    POOL_ERROR = "pool_error"
    PREEMPTED = "preempted"
    QUOTA = "quota"
    UNPLACEABLE = "unplaceable"


@dataclass(frozen=True, slots=True)
class Reason:
    """Why something waits or ended. `code` is for programs and metrics, `message` for people."""

    code: str
    message: str
