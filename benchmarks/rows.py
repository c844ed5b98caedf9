"""The form of a benchmark. A module lists its own as `ROWS`, and `registry.py` names the module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path


class Failed(Exception):
    """The work was not really done, so there is no figure."""


def check(holds: object, complaint: str) -> None:
    if not holds:
        raise Failed(complaint)


@dataclass(frozen=True, slots=True)
class Figure:
    """One with neither bound has no target, and only helps to explain the others."""

    label: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least


@dataclass(frozen=True, slots=True)
class Run:
    """One run of one row."""

    directory: Path
    """Empty, and removed afterwards."""
    scale: float = 1
    profile: Path | None = None
    """How the names of its profiles start, if they are wanted."""
    database: str | None = None
    """The URL of an empty PostgreSQL store, in place of SQLite."""

    def count(self, full: int, least: int = 1) -> int:
        return max(least, round(full * self.scale))


@dataclass(frozen=True, slots=True)
class Row:
    name: str
    measure: Callable[[Run], Sequence[Figure]]
    """Gives the same labels each time. The first line of its docstring is the row's help."""
