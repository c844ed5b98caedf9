"""The events that carry what workers report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dispatcher.model.data import Origin
from dispatcher.model.hardware import Gpu, Hardware
from dispatcher.model.records import StepResult, Usage, UsageSeries
from dispatcher.model.shape import DEFAULT_VARIANT
from dispatcher.model.states import Outcome, Reason
from dispatcher.model.traffic import Transfer


@dataclass(frozen=True, slots=True)
class HostKeyProved:
    """The host behind this key showed the secret that was placed at its launch."""

    worker: str
    host_key: str


@dataclass(frozen=True, slots=True)
class BootFailed:
    """A worker's boot script has failed."""

    worker: str
    error: str


@dataclass(frozen=True, slots=True)
class Claim:
    """What a worker says about one of its attempts: its container, GPUs and variant."""

    container: str
    gpus: tuple[str, ...]
    variant: str = DEFAULT_VARIANT


@dataclass(frozen=True, slots=True)
class LinkUp:
    """The agent has answered, with its measurement and the attempts that it has."""

    worker: str
    hardware: Hardware
    attempts: Mapping[str, Claim | None]


@dataclass(frozen=True, slots=True)
class Measured:
    """A worker has measured its hardware again, on a link that was already up."""

    worker: str
    hardware: Hardware


@dataclass(frozen=True, slots=True)
class LinkDown:
    """The link to a worker has broken, or could not be made."""

    worker: str
    error: str


@dataclass(frozen=True, slots=True)
class Unfit:
    """A worker's link has found a reason why the worker should get no more work."""

    worker: str
    reason: Reason


@dataclass(frozen=True, slots=True)
class PreemptionNotice:
    """The cloud has warned a spot worker that its instance is about to be taken back."""

    worker: str


@dataclass(frozen=True, slots=True)
class AttemptStarted:
    """An attempt's program started `ago` seconds ago.

    Times from a worker are ages, since its clock may be wrong.
    """

    worker: str
    attempt: str
    ago: float = 0


@dataclass(frozen=True, slots=True)
class AttemptOrigins:
    """Some of the images, inputs and checkpoints that an attempt got, numbered from `first`."""

    worker: str
    attempt: str
    first: int
    origins: Sequence[Origin]


@dataclass(frozen=True, slots=True)
class AttemptUsage:
    """What an attempt that has not ended has used so far."""

    worker: str
    attempt: str
    usage: Usage | None
    series: UsageSeries | None


@dataclass(frozen=True, slots=True)
class AttemptUploading:
    """An attempt's program exited `ago` seconds ago, and its outputs are being uploaded."""

    worker: str
    attempt: str
    ago: float = 0


@dataclass(frozen=True, slots=True)
class AttemptIdle:
    """An attempt's `idle_timeout` is about to stop it, or with no `warning` is no longer."""

    worker: str
    attempt: str
    warning: str | None


@dataclass(frozen=True, slots=True)
class AttemptGpuIdle:
    """An attempt's GPUs have done nothing for a while, or with no `message` that has ended."""

    worker: str
    attempt: str
    message: str | None = None
    is_warning: bool = False
    """Whether `gpu_idle_timeout` is about to stop the attempt."""


@dataclass(frozen=True, slots=True)
class DataMoved:
    """An attempt fetches or stores some of its data."""

    worker: str
    attempt: str
    transfer: Transfer


@dataclass(frozen=True, slots=True)
class AttemptEnded:
    """An attempt has ended on its worker, and its logs are already stored."""

    worker: str
    attempt: str
    outcome: Outcome
    exit_code: int | None = None
    message: str | None = None
    ago: float = 0
    uploaded: int = 0
    transfer_failed: bool = False
    """Whether it failed on the primary job's URLs, so the container's other jobs need not fail."""
    digest: str | None = None
    usage: Usage | None = None
    steps: tuple[StepResult, ...] | None = None
    resume_failed: bool = False
    blameless: bool = False
    checkpoint_saved: bool | None = None
    """Whether the attempt saved a new checkpoint. None if its worker did not say."""
    own_setup_failed: bool = False
    after_exit: float = 0


@dataclass(frozen=True, slots=True)
class GpusRead:
    """What the agent has seen of its devices since it measured them."""

    worker: str
    gpus: Sequence[Gpu]
    readings: Mapping[str, tuple[float | None, int | None]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Cached:
    """What a worker's cache holds: the size in bytes of each image and input, by cache key."""

    worker: str
    cache_keys: Mapping[str, int]


FromWorker = (
    HostKeyProved
    | BootFailed
    | LinkUp
    | Measured
    | LinkDown
    | Unfit
    | PreemptionNotice
    | AttemptStarted
    | AttemptOrigins
    | AttemptUsage
    | AttemptUploading
    | AttemptIdle
    | AttemptGpuIdle
    | DataMoved
    | AttemptEnded
    | Cached
    | GpusRead
)
