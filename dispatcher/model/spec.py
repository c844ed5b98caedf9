"""The job spec: what a user asks for."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

from dispatcher.model import arrays, fields
from dispatcher.model.fields import Section, ShortText, Text
from dispatcher.model.shape import WHOLE_GPU, GpuNeed, Shape
from dispatcher.model.units import MILLICPUS, MiB

MAX_COMMAND_BYTES = MiB
"""Of the command and environment together: half of what Linux gives a process by default."""

MAX_ARGUMENT_BYTES = 127 * 1024
"""Linux refuses an argument of 128 KiB, and the engine's option adds a little."""

_SET_FOR_THE_JOB = (
    "DISPATCHER_ATTEMPT",
    "DISPATCHER_JOB_ID",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
)


def _not_reserved(name: str) -> str:
    if name in _SET_FOR_THE_JOB:
        raise ValueError(f"the dispatcher sets {name} itself; remove it")
    return name


def _argv(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError(
            "must be a list such as [echo, hello], since no shell splits it; "
            'for a shell, write [sh, -c, "..."]'
        )
    return value


def _gpu_count(value: Any) -> Any:
    return {"count": value} if isinstance(value, str | int | float) else value


def _whole_or_part(count: float) -> float:
    if count > 1 and count % 1:
        raise ValueError("must be whole GPUs, or a fraction of one such as 0.5")
    return count if count % 1 else int(count)


EnvName = Annotated[
    Text,
    fields.matching(
        r"[A-Za-z_][A-Za-z0-9_.-]{0,255}", "a variable name; use letters, digits and underscores"
    ),
    AfterValidator(_not_reserved),
]
Image = Annotated[
    Text,
    Field(max_length=512),
    fields.matching(
        r"([A-Za-z0-9][A-Za-z0-9.-]*(:\d+)?/)?([a-z0-9][a-z0-9._-]*/)*[a-z0-9][a-z0-9._-]*"
        r"(:[A-Za-z0-9_][A-Za-z0-9_.-]*)?(@[a-z0-9]+:[0-9a-f]{32,})?",
        "an image reference; write one in lower case, such as registry.example/lab/aligner:2.1",
    ),
]
Workdir = Annotated[
    Text,
    Field(max_length=1024),
    fields.matching(r"/[^:,\n]*", "an absolute path without : or , in it, such as /work"),
]
GpuCount = Annotated[fields.Number, Field(ge=0, le=1024), AfterValidator(_whole_or_part)]
_PARAMETERS = TypeAdapter(tuple[dict[str, Text], ...])


def _array(value: Any) -> int | tuple[arrays.Element, ...]:
    if (
        isinstance(value, str | int)
        and str(value).isdecimal()
        and 0 < len(str(value).lstrip("0")) < 19
    ):
        return int(value)
    if not (value and isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise ValueError(
            "must be a number of jobs from 1, or a list such as [{lr: 0.1}, {lr: 0.01}]"
        )
    if any("index" in parameters for parameters in value):
        raise ValueError("index is each job's position; give that parameter another name")
    return _PARAMETERS.validate_python(value)


Priority = Annotated[fields.Whole, Field(ge=0, le=1_000_000)]


class GpuRequest(Section):
    count: GpuCount | None = None
    memory: fields.Size = 0
    stack: fields.Stack | None = None
    cuda: fields.VersionRange | None = None
    driver_version: fields.VersionRange | None = None
    capability: fields.VersionRange | None = None
    models: Annotated[tuple[ShortText, ...], fields.OneOrMore, Field(max_length=64)] = ()

    def need(self) -> GpuNeed | None:
        """An empty request is none. Any other means one GPU, unless it gives a count."""
        count = self.count if self.count is not None else int(bool(self.model_fields_set))
        if not count:
            return None
        share = max(1, min(WHOLE_GPU, math.floor(round(count * WHOLE_GPU, 6))))
        versions = self.cuda, self.driver_version, self.capability
        return GpuNeed(math.ceil(count), self.memory, *versions, self.models, share)


class Resources(Section):
    cpus: Annotated[fields.Number, Field(ge=0, le=100_000)] = 1
    memory: Annotated[fields.Size, Field(gt=0)] = 512 * MiB
    disk: fields.Size = 0
    arch: fields.Arch | None = None
    gpu: Annotated[GpuRequest, BeforeValidator(_gpu_count)] = GpuRequest()


class Requires(Section):
    pools: Annotated[tuple[fields.Name, ...], fields.OneOrMore, Field(max_length=64)] = ()
    labels: fields.Labels = Field(default_factory=dict)


_ANYWHERE = Requires()
"""Shared, since a plain default would be copied for each job."""


class JobSpec(Section):
    name: ShortText | None = None
    app: ShortText | None = None
    image: Image | None = None
    command: Annotated[tuple[Text, ...], BeforeValidator(_argv), Field(max_length=50_000)] = ()
    keep_entrypoint: bool = False
    env: Annotated[dict[EnvName, Text], Field(max_length=10_000)] = Field(default_factory=dict)
    workdir: Workdir | None = None
    resources: Resources = Resources()
    requires: Requires = Field(default_factory=lambda: _ANYWHERE)
    spot: Annotated[Literal["never", "prefer", "only"], fields.Lowercase] = "never"
    priority: Priority = 100
    retries: Annotated[fields.Whole, Field(ge=0, le=100)] = 0
    max_runtime: Annotated[fields.Duration, Field(gt=0)] | None = None
    stop_grace: fields.Duration = 10
    labels: fields.Labels = Field(default_factory=dict)
    array: Annotated[int | tuple[arrays.Element, ...], PlainValidator(_array)] | None = None
    after: Annotated[tuple[ShortText, ...], fields.OneOrMore] = ()

    @model_validator(mode="after")
    def _can_be_started(self) -> Self:
        if not self.command and not self.image:
            raise ValueError("command is required without an image; add command: [PROGRAM, ...]")
        if self.command and not self.command[0] and not self.keep_entrypoint:
            raise ValueError("command starts with an empty word; start it with a program")
        words = *self.command, *self.env, *self.env.values()
        sizes = [len(word.encode()) for word in words]
        if self.array:
            longest = arrays.longest_values(self.array, (*words, self.name or ""))
            sizes = [arrays.filled_size(word, longest) for word in words]
            if arrays.filled_size(self.name or "", longest) > 256:
                raise ValueError("name is over 256 bytes once it is filled in; shorten it")
        if sum(sizes) > MAX_COMMAND_BYTES or max(sizes, default=0) > MAX_ARGUMENT_BYTES:
            raise ValueError(
                "command and env may hold 1 MiB together, and 127 KiB in any one value; "
                "put long text in the image"
            )
        return self

    @property
    def count(self) -> int:
        """Of the jobs that it stands for."""
        return len(self.array) if isinstance(self.array, tuple) else self.array or 1

    def filled(self, element: arrays.Element) -> Self:
        """One job of its array."""
        texts = {
            "name": self.name and arrays.fill(self.name, element),
            "command": tuple(arrays.fill(word, element) for word in self.command),
            "env": {key: arrays.fill(value, element) for key, value in self.env.items()},
        }
        return self.model_copy(
            update={k: v for k, v in texts.items() if k in self.model_fields_set}
        )

    def shape(self) -> Shape:
        return Shape(
            millicpus=math.ceil(round(self.resources.cpus * MILLICPUS, 6)),
            memory=self.resources.memory,
            disk=self.resources.disk,
            arch=self.resources.arch,
            gpu=self.resources.gpu.need(),
            has_image=self.image is not None,
            pools=tuple(sorted(self.requires.pools)),
            labels=tuple(sorted(self.requires.labels.items())),
            spot=self.spot,
            app=self.app,
            max_runtime=self.max_runtime,
        )

    def stored(self) -> str:
        """JSON that validates to the same spec, less its array, which is stored job by job."""
        return self.model_dump_json(exclude_unset=True, exclude={"array"} if self.array else None)


class JobChange(Section):
    """What can be changed after submission."""

    priority: Priority
