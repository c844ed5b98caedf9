"""The job spec: what a user asks for."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

from dispatcher.model import arrays, data, fields
from dispatcher.model.data import MOST_ENTRIES, Entries, EnvName
from dispatcher.model.fields import Section, ShortText, Text
from dispatcher.model.places import Place, mark_of, parse_url
from dispatcher.model.shape import WHOLE_GPU, GpuNeed, Shape
from dispatcher.model.units import MILLICPUS, MiB

MAX_COMMAND_BYTES = MiB
"""Of the command and environment together: half of what Linux gives a process by default."""

MAX_CONTENT_BYTES = MiB
"""Of all inline inputs together."""

MOST_WANTS = 8

MAX_ARGUMENT_BYTES = 127 * 1024
"""Linux refuses an argument of 128 KiB, and the engine's option adds a little."""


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
    inputs: Annotated[tuple[data.Input, ...], Entries, Field(max_length=MOST_ENTRIES)] = ()
    outputs: Annotated[tuple[data.Output, ...], Entries, Field(max_length=MOST_ENTRIES)] = ()
    secrets: Annotated[tuple[data.SecretUse, ...], Entries, Field(max_length=MOST_ENTRIES)] = ()
    volumes: Annotated[dict[fields.Name, data.JobPath], Field(max_length=64)] = Field(
        default_factory=dict
    )
    checkpoint: data.Checkpoint | None = None
    aws_role: fields.Name | None = None
    reuse: bool = False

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
        if self.has_data:
            self._check_data()
        return self

    @property
    def has_data(self) -> bool:
        lists = self.inputs or self.outputs or self.secrets or self.volumes
        return bool(lists or self.checkpoint or self.aws_role)

    def _check_data(self) -> None:
        if sum(len((each.content or "").encode()) for each in self.inputs) > MAX_CONTENT_BYTES:
            raise ValueError("inputs may hold 1 MiB of content together; give larger ones a url")
        placed = [each.path for each in self.inputs] + [s.path for s in self.secrets if s.path]
        placed += [*self.volumes.values(), *([self.checkpoint.path] if self.checkpoint else [])]
        kept = [each.path for each in self.outputs]
        data.check_layout(placed, kept, self.volumes.values(), self.workdir)
        if not self.image and (outside := [p for p in placed + kept if p.startswith("/")]):
            raise ValueError(f"{outside[0]} must be a relative path, since the job has no image")
        variables = [*self.env, *(each.env for each in self.secrets if each.env)]
        if len(set(variables)) < len(variables):
            raise ValueError("a secret's env is set twice; give it a variable of its own")
        for _ in self.places():
            pass

    def places(self) -> Iterator[Place]:
        """Those of the whole array, or of its last job where they differ only in a number."""
        written = [each.url for each in (*self.outputs, self.checkpoint) if each]
        read = [each.url for each in self.inputs if each.url is not None]
        for urls in (read, written):
            for url in self._every_spelling(urls):
                yield (place := parse_url(url))
                if urls is written and place.scheme == "https":
                    raise ValueError(f"{url} cannot be written to; use s3:// or file://")

    def _every_spelling(self, urls: list[str]) -> Iterator[str]:
        if not self.array:
            yield from urls
            return
        longest = arrays.longest_values(self.array, urls)
        for url in urls:
            if arrays.filled_size(url, longest) > 8192:
                raise ValueError("a url is over 8,192 bytes once it is filled in; shorten it")
            varies = isinstance(self.array, tuple) and "{{" in url
            yield from (
                arrays.fill(url, e) for e in (arrays.elements(self.array) if varies else [longest])
            )

    def wants(self) -> tuple[str, ...]:
        """Marks for what a worker might have already, of what its whole array has in common."""
        if not (self.image or self.inputs):
            return ()
        names = [self.image, *(each.url for each in self.inputs)]
        return tuple(mark_of(name) for name in names if name and "{{" not in name)[:MOST_WANTS]

    @property
    def count(self) -> int:
        """Of the jobs that it stands for."""
        return len(self.array) if isinstance(self.array, tuple) else self.array or 1

    def filled(self, element: arrays.Element) -> Self:
        """One job of its array."""

        def placed(entry: Any) -> Any:
            if entry is None or "{{" not in (entry.url or ""):
                return entry
            return entry.model_copy(update={"url": arrays.fill(entry.url, element)})

        texts = {
            "name": self.name and arrays.fill(self.name, element),
            "command": tuple(arrays.fill(word, element) for word in self.command),
            "env": {key: arrays.fill(value, element) for key, value in self.env.items()},
            "inputs": tuple(map(placed, self.inputs)),
            "outputs": tuple(map(placed, self.outputs)),
            "checkpoint": placed(self.checkpoint),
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
            volumes=tuple(sorted(self.volumes)),
        )

    def stored(self) -> str:
        """JSON that validates to the same spec, less its array, which is stored job by job."""
        return self.model_dump_json(exclude_unset=True, exclude={"array"} if self.array else None)


class JobChange(Section):
    """What can be changed after submission."""

    priority: Priority
