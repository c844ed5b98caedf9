"""A container's shape: all that decides where it can run. Equal shapes are planned together."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class GpuNeed:
    """Whole devices. The versions are minimums or ranges."""

    count: int
    memory: int = 0
    cuda: str | None = None
    driver_version: str | None = None
    capability: str | None = None
    models: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Shape:
    millicpus: int
    memory: int
    disk: int = 0
    arch: str | None = None
    gpu: GpuNeed | None = None
    has_image: bool = True
    pools: tuple[str, ...] = ()
    labels: tuple[tuple[str, str], ...] = ()
    spot: Literal["never", "prefer", "only"] = "never"
    avoid: str | None = None
    """The worker that failed its last attempt."""

    @property
    def gpu_count(self) -> int:
        return self.gpu.count if self.gpu else 0
