"""The messages that an agent sends, as models that validate them.

`agent/protocol.py` describes the protocol.
"""

from typing import Annotated, Literal, TypeVar

from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyAddress,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from dispatcher.agent.protocol import MAX_MESSAGE_CHARS, MAX_SERIES_POINTS
from dispatcher.core.events import Claim
from dispatcher.data.rpc_requests import RpcRequest
from dispatcher.model import records, versions
from dispatcher.model.data import MOST_INPUTS
from dispatcher.model.hardware import Gpu, Hardware
from dispatcher.model.shape import DEFAULT_VARIANT
from dispatcher.model.states import Outcome
from dispatcher.model.steps import MOST_STEPS
from dispatcher.model.units import MILLICPUS

MAX_WARNINGS = 16

Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9-]{0,99}$")]
TruncatedText = Annotated[str, BeforeValidator(lambda text: str(text)[:MAX_MESSAGE_CHARS])]
"""Free text, which is cut to the maximum length rather than refused."""
Amount = Annotated[float, Field(ge=0, le=10**6)]
Age = Annotated[float, Field(ge=0), AfterValidator(lambda seconds: min(seconds, 10.0**9))]
"""Seconds before the message was sent. A huge value is clamped rather than refused, since a healthy
worker's clock may have been set meanwhile."""
Bytes = Annotated[int, Field(ge=0, lt=2**62)]
Share = Annotated[float, Field(ge=0, le=1)]


def _or_unknown(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        return None


T = TypeVar("T")
OrUnknown = Annotated[T | None, WrapValidator(_or_unknown)]
"""A value that the dispatcher can do without. An invalid one becomes None, and the rest of its
message is accepted."""
Points = Annotated[tuple[T | None, ...], Field(max_length=MAX_SERIES_POINTS)]
Version = Annotated[str, AfterValidator(versions.check_version)]


class _Message(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class GpuReading(_Message):
    """One GPU as the agent saw it: its identity, health and current load."""

    uuid: Id
    model: TruncatedText | None
    memory: OrUnknown[Annotated[Bytes, Field(gt=0)]]
    capability: OrUnknown[Version]
    fault: TruncatedText | None
    lasting: bool = False
    busy: TruncatedText | None = None
    stack: Literal["cuda", "rocm"] = "cuda"
    target: OrUnknown[Id] = None
    utilisation: OrUnknown[Share] = None
    memory_used: OrUnknown[Bytes] = None

    def gpu(self) -> Gpu:
        """Return the GPU as the core records it, without its current load."""
        return Gpu(**self.model_dump(exclude={"utilisation", "memory_used"}))


class EngineFacts(_Message):
    """What the agent found out about one working container engine."""

    warnings: tuple[TruncatedText, ...] = ()
    shares_network: bool = False


class Machine(_Message):
    """The agent's measurement of its machine."""

    cpus: Annotated[int, Field(gt=0, le=100_000)]
    memory: Bytes
    disk: OrUnknown[Bytes]
    arch: TruncatedText
    engines: dict[Id, OrUnknown[EngineFacts]]
    engine_faults: dict[Id, TruncatedText]
    gpus: Annotated[list[GpuReading], Field(max_length=1024)]
    cuda: OrUnknown[Version]
    driver_version: OrUnknown[Version]
    gpu_fault: TruncatedText | None
    cpu_model: TruncatedText | None = None
    cpu_flags: OrUnknown[Annotated[str, Field(max_length=8192)]] = None
    missing_volumes: Annotated[tuple[TruncatedText, ...], Field(max_length=1024)] = ()
    warnings: OrUnknown[tuple[TruncatedText, ...]] = ()
    addresses: OrUnknown[Annotated[tuple[IPvAnyAddress, ...], Field(max_length=256)]] = ()

    def hardware(self) -> Hardware:
        """Return the measurement as the core records it.

        The machine's own warnings come before each engine's, up to `MAX_WARNINGS` in all.
        """
        warnings = list(self.warnings or ())
        for engine, facts in self.engines.items():
            if facts:
                warnings += [f"{engine}: {warning}" for warning in facts.warnings]
        return Hardware(
            millicpus=self.cpus * MILLICPUS,
            memory=self.memory,
            arch=self.arch,
            disk=self.disk,
            gpus=tuple({gpu.uuid: gpu.gpu() for gpu in self.gpus}.values()),
            cuda=self.cuda,
            driver_version=self.driver_version,
            gpu_fault=self.gpu_fault,
            engines=tuple(self.engines),
            shared_network_engines=tuple(
                engine for engine, facts in self.engines.items() if facts and facts.shares_network
            ),
            engine_faults=tuple(self.engine_faults.items()),
            cpu_model=self.cpu_model,
            cpu_flags=self.cpu_flags,
            missing_volumes=self.missing_volumes,
            warnings=tuple(warnings[:MAX_WARNINGS]),
            measured=True,
        )


class _Claim(_Message):
    container: Id | None = None
    gpus: tuple[Id, ...] = ()
    variant: TruncatedText = DEFAULT_VARIANT


class Hello(_Message):
    """The agent's first message, which lists every attempt that it has, running or ended."""

    op: Literal["hello"]
    attempts: dict[Id, _Claim | None]

    def claims(self) -> dict[str, Claim | None]:
        """Return each attempt's container, GPUs and variant, or None if its spec was unreadable."""
        claims: dict[str, Claim | None] = {}
        for id, claim in self.attempts.items():
            if claim and claim.container:
                claims[id] = Claim(claim.container, claim.gpus, claim.variant)
            else:
                claims[id] = None
        return claims


class Refused(_Message):
    """The agent's refusal of a connection, or of a shell command."""

    op: Literal["refused"]
    message: TruncatedText


class Measured(_Message):
    """The reply to `measure`, with either the machine or an error."""

    op: Literal["measured"]
    machine: Machine | None = None
    error: TruncatedText | None = None


class Started(_Message):
    """The report that an attempt's command started `ago` seconds before."""

    op: Literal["started"]
    attempt: Id
    ago: Age


class Origin(_Message):
    """Where one of an attempt's images, inputs or checkpoints came from, and its version."""

    kind: Literal["image", "input", "checkpoint"]
    name: TruncatedText
    url: Annotated[str, Field(max_length=8192)] | None = None
    digest: TruncatedText | None = None
    version: TruncatedText | None = None
    size: OrUnknown[Bytes] = None
    files: OrUnknown[Annotated[int, Field(ge=0, lt=2**31)]] = None


class Origins(_Message):
    """A batch of an attempt's origins, numbered from `first`."""

    op: Literal["origins"]
    attempt: Id
    first: Annotated[int, Field(ge=0, le=MOST_INPUTS + MOST_STEPS)]
    origins: Annotated[list[Origin], Field(max_length=64)]


class Log(_Message):
    """A chunk of an attempt's stdout or stderr, at its offset in that stream."""

    op: Literal["log"]
    attempt: Id
    stream: Literal["stdout", "stderr"]
    offset: Bytes
    data: Base64Bytes


class Gpus(_Message):
    """The periodic report on all of a worker's GPUs."""

    op: Literal["gpus"]
    gpus: Annotated[list[GpuReading], Field(max_length=1024)]


class Usage(_Message):
    """The resources that an attempt was measured to use."""

    memory: OrUnknown[Bytes] = None
    cpus: OrUnknown[Amount] = None
    gpu_memory: OrUnknown[Bytes] = None
    gpus: OrUnknown[Amount] = None
    disk: OrUnknown[Bytes] = None
    mean_memory: OrUnknown[Bytes] = None
    mean_cpus: OrUnknown[Amount] = None
    mean_gpu_memory: OrUnknown[Bytes] = None
    mean_gpus: OrUnknown[Amount] = None
    throttled: OrUnknown[Share] = None


class UsageSeries(_Message):
    """An attempt's usage over time."""

    interval: Annotated[float, Field(gt=0, le=10**9)]
    cpus: Points[Amount] = ()
    throttled: Points[Share] = ()
    memory: Points[Bytes] = ()
    disk: Points[Bytes] = ()
    gpus: Points[Amount] = ()
    gpu_memory: Points[Bytes] = ()


class UsageReport(_Message):
    """What a running attempt has used so far. A part that is not valid is left out."""

    op: Literal["usage"]
    attempt: Id
    usage: OrUnknown[Usage] = None
    series: OrUnknown[UsageSeries] = None


class StepResult(_Message):
    """The result of one step. `stdout` and `stderr` are the log offsets at which it ended."""

    started: Age
    ended: Age
    exit_code: Annotated[int, Field(ge=-1, le=255)]
    stdout: Bytes
    stderr: Bytes

    def as_of(self, now: float) -> records.StepResult:
        """Return the step's record, with its ages turned into times before `now`."""
        return records.StepResult(
            started_at=now - self.started,
            ended_at=now - self.ended,
            exit_code=self.exit_code,
            stdout_end=self.stdout,
            stderr_end=self.stderr,
        )


class Ended(_Message):
    """An attempt's result, which follows the last of its logs."""

    op: Literal["ended"]
    attempt: Id
    outcome: Outcome
    exit_code: Annotated[int, Field(ge=-1, le=255)] | None = None
    message: TruncatedText | None = None
    ago: Age = 0
    uploaded: Annotated[int, Field(ge=0, lt=2**31)] = 0
    transfer_failed: bool = False
    own_setup_failed: bool = False
    resume_failed: bool = False
    blameless: bool = False
    checkpoint_saved: bool | None = None
    after_exit: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    digest: Id | None = None
    usage: Usage | None = None
    steps: Annotated[tuple[StepResult, ...], Field(max_length=MOST_STEPS)] = ()


class Uploading(_Message):
    """The report that an attempt's steps are over and its outputs are being uploaded."""

    op: Literal["uploading"]
    attempt: Id
    ago: Age = 0


class Idle(_Message):
    """The warning that an attempt's `idle_timeout` is about to stop it, or with None its end."""

    op: Literal["idle"]
    attempt: Id
    message: TruncatedText | None


class GpuIdleFlag(_Message):
    """What a worker says of an attempt's idle GPUs."""

    message: TruncatedText
    is_warning: bool


class GpuIdle(_Message):
    """The report that an attempt's GPUs are idle, or with None that they no longer are."""

    op: Literal["gpu_idle"]
    attempt: Id
    flag: GpuIdleFlag | None


class Ask(_Message):
    """An attempt's RPC request. The reply carries the same `serial`."""

    op: Literal["ask"]
    attempt: Id
    serial: Bytes
    question: RpcRequest


class Malformed(_Message):
    """The envelope of a message about one attempt, for when the rest of it is not valid."""

    op: Literal["ask", "ended", "origins"]
    attempt: Id
    serial: Bytes = 0


MALFORMED = TypeAdapter(Malformed)


class Cached(_Message):
    """The contents of the worker's cache, as bytes by cache key."""

    op: Literal["cached"]
    marks: Annotated[dict[Id, Bytes], Field(max_length=5000)]


class PreemptionNotice(_Message):
    """The report that the cloud is about to take the machine back."""

    op: Literal["notice"]


class Pong(_Message):
    """The reply to a ping, and a shell's heartbeat."""

    op: Literal["pong"]


class Output(_Message):
    """A chunk of a shell command's output."""

    op: Literal["output"]
    stream: Literal["stdout", "stderr"]
    data: Base64Bytes


class Exited(_Message):
    """The end of a shell command, with a message if its program could not be run."""

    op: Literal["exited"]
    code: Annotated[int, Field(ge=0, le=255)]
    message: TruncatedText | None = None


ShellMessage = Output | Exited | Refused | Pong
"""Any message on a connection that serves a shell command."""
SHELL_MESSAGE: TypeAdapter[ShellMessage] = TypeAdapter(
    Annotated[ShellMessage, Field(discriminator="op")]
)

Message = (
    Hello
    | Refused
    | Measured
    | Started
    | Origins
    | Uploading
    | UsageReport
    | Idle
    | GpuIdle
    | Log
    | Ended
    | Ask
    | Cached
    | Gpus
    | PreemptionNotice
    | Pong
)
"""Any message on a worker's main connection."""
MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="op")])
