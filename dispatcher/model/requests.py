"""The parts of a job spec that say what it needs of a machine."""

import math
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dispatcher.model import fields
from dispatcher.model.fields import Section, ShortText
from dispatcher.model.shape import WHOLE_GPU, GpuNeed, Replication
from dispatcher.model.units import MiB


def as_count(value: Any) -> Any:
    """Read a single value, such as `gpu: 2`, as a section with that `count`."""
    return {"count": value} if isinstance(value, str | int | float) else value


def _whole_or_part(count: float) -> float:
    if count > 1 and count % 1:
        raise ValueError("must be whole GPUs, or a fraction of one such as 0.5")
    return count if count % 1 else int(count)


GpuCount = Annotated[fields.Number, Field(ge=0, le=1024), AfterValidator(_whole_or_part)]
Words = Annotated[
    tuple[Annotated[fields.Name, fields.Lowercase], ...], fields.OneOrMore, Field(max_length=64)
]


class GpuRequest(Section):
    """The GPUs that a job needs: how many, or what fraction of one, and of what kind."""

    count: GpuCount | None = None
    """How many whole GPUs the job needs, or a fraction of one. By default it is 1 if any other
    `gpu` key is set, and otherwise 0."""
    memory: fields.Size = 0
    """The least memory of each GPU. Write the size that the card is sold with, in `GB`."""
    stack: fields.Stack | None = None
    """The GPUs' software stack. By default it is `cuda`, or with `targets` it is `rocm`."""
    cuda: fields.VersionRange | None = None
    """The CUDA version that the driver must support."""
    driver_version: fields.VersionRange | None = None
    """The version that the GPU driver must have."""
    capability: fields.VersionRange | None = None
    """The compute capability that an NVIDIA GPU must have."""
    models: Annotated[tuple[ShortText, ...], fields.OneOrMore, Field(max_length=64)] = ()
    """The models that will do, matched by whole words: `A100` matches `NVIDIA A100-SXM4-40GB`, and
    `A10` does not. By default any will."""
    targets: Words = ()
    """The targets of AMD GPUs that will do, such as `gfx90a`. By default any will."""

    @model_validator(mode="after")
    def _has_one_stack(self) -> Self:
        if (self.targets or self.stack == "rocm") and (
            self.cuda or self.capability or self.stack == "cuda"
        ):
            raise ValueError(
                "cuda and capability are NVIDIA's, and targets AMD's; use variants for both"
            )
        return self

    def need(self) -> GpuNeed | None:
        """Return the GPU need, or None for an empty request. The count is 1 unless it is given."""
        count = self.count
        if count is None:
            count = 1 if self.model_fields_set else 0
        if not count:
            return None
        share = max(1, min(WHOLE_GPU, math.floor(round(count * WHOLE_GPU, 6))))
        stack = self.stack or ("rocm" if self.targets else "cuda")
        return GpuNeed(
            count=math.ceil(count),
            memory=self.memory,
            cuda=self.cuda,
            driver_version=self.driver_version,
            capability=self.capability,
            models=self.models,
            share=share,
            stack=stack,
            targets=self.targets,
        )


class Resources(Section):
    """The CPUs, memory, disk and GPUs that are reserved for a job, and its architecture."""

    cpus: Annotated[fields.Number, Field(ge=0, le=100_000)] = 1
    """The CPUs, which may be a fraction. With 0 the job reserves none, and uses up to one CPU of
    what other jobs leave."""
    memory: Annotated[fields.Size, Field(gt=0)] = 512 * MiB
    """The memory, including `/dev/shm`."""
    disk: fields.Size = 0
    """The disk space that is set aside on the worker. A job may use more while there is room."""
    arch: fields.Arch | None = None
    """The CPU architecture. By default it is `amd64`, or any on a lab's own machine."""
    gpu: Annotated[GpuRequest, BeforeValidator(as_count), fields.or_as("number")] = GpuRequest()
    """The GPUs. A number is short for `{count: N}`."""


class Requires(Section):
    """The pools, pool labels and CPU flags that limit where a job may run."""

    pools: Annotated[tuple[fields.Name, ...], fields.OneOrMore, Field(max_length=64)] = ()
    """The pools that may run the job. By default any may."""
    labels: fields.Labels = Field(default_factory=dict)
    """The labels that the pool must have."""
    cpu_flags: Words = ()
    """The flags that the CPU must have, as `/proc/cpuinfo` names them, such as `avx512f`."""


class Replicas(Section):
    """How many workers run the job, and how many of them must produce the same outputs."""

    count: Annotated[fields.Whole, Field(ge=1, le=16)] = 2
    """How many different workers run the job."""
    quorum: Annotated[fields.Whole, Field(ge=1)] | None = None
    """How many of them must produce the same outputs. By default it is a majority."""
    adaptive: bool = False
    """Whether a job that lands on a trusted worker is replicated only now and then."""

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        if (self.quorum or 0) > self.count:
            raise ValueError(f"quorum is above count ({self.count}); lower it")
        return self

    def replication(self) -> Replication | None:
        """Return the replication, or None for one replica. The default quorum is a majority."""
        quorum = self.quorum or self.count // 2 + 1
        return Replication(self.count, quorum, self.adaptive) if self.count > 1 else None
