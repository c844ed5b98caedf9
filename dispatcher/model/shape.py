"""A container's shape: all that decides where it should run. Equal shapes are planned together."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, TypeVar

T = TypeVar("T")

WHOLE_GPU = 1000
"""Shares are counted in thousandths, so that they add up exactly."""

Size = tuple[int, int, int]
"""CPUs, GPUs, and memory to within a factor of two."""


@dataclass(frozen=True, slots=True)
class GpuNeed:
    """Whole devices, or a share of one. The versions are minimums or ranges."""

    count: int
    memory: int = 0
    cuda: str | None = None
    driver_version: str | None = None
    capability: str | None = None
    models: tuple[str, ...] = ()
    share: int = WHOLE_GPU


@lru_cache(4096)
def _shared(value: T) -> T:
    return value


class _Derived:
    """The planner reads these in its inner loops."""

    __slots__ = ("_hash", "gpu_share", "size", "traits")

    gpu_share: int
    """Of all its devices together."""
    size: Size
    traits: object
    """Equal for shapes that differ in nothing but size, as far as machines are concerned."""
    _hash: int


@dataclass(frozen=True, slots=True)
class Shape(_Derived):
    millicpus: int
    memory: int
    disk: int = 0
    arch: str | None = None
    gpu: GpuNeed | None = None
    has_image: bool = True
    pools: tuple[str, ...] = ()
    labels: tuple[tuple[str, str], ...] = ()
    spot: Literal["never", "prefer", "only"] = "never"
    app: str | None = None
    max_runtime: float | None = None
    volumes: tuple[str, ...] = ()
    avoid: str | None = None
    """The worker that failed its last attempt."""

    def __post_init__(self) -> None:
        gpu_share = self.gpu.count * self.gpu.share if self.gpu else 0
        where = self.pools, self.labels, self.volumes, self.spot
        traits = self.arch, self.gpu, self.has_image, where
        amounts = self.millicpus, self.memory, self.disk, self.app, self.max_runtime, self.avoid
        put = object.__setattr__
        put(self, "gpu_share", gpu_share)
        put(self, "size", _shared((self.millicpus, gpu_share, (self.memory - 1).bit_length())))
        put(self, "traits", _shared(repr(traits)))
        put(self, "_hash", hash((self.traits, amounts)))

    def __hash__(self) -> int:
        return self._hash

    @property
    def gpu_count(self) -> int:
        return self.gpu.count if self.gpu else 0
