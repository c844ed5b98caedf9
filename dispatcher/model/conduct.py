"""How a worker's latest attempts have gone, by which a broken one is kept from eating the queue."""

from dataclasses import dataclass, field

QUOTA = 4
"""Failures in a row before a worker is judged. With one more after its rest, that makes five."""

PROVEN_AFTER = 3.0
"""A program that has run so long did not fail at once."""
LONGEST_PROOF = 30.0
"""Nor did an attempt that has been pulling and fetching for so long."""

RELIABLE = 10
"""Successes, or agreements, in a row."""

WorkKind = tuple[str | None, str]
"""An app, and a variant."""


@dataclass(slots=True, eq=False)
class Conduct:
    streak: dict[str, WorkKind] = field(default_factory=dict)
    """By container, its failures since it last succeeded at anything."""
    streaks: dict[WorkKind, set[str]] = field(default_factory=dict)
    """The same for each kind of work, since it last succeeded at that."""
    failed_at: float = 0
    excused: bool = False
    """The fault is the jobs', as far as can be told."""
    outvoted: bool = False
    """That is why it is barred, so no failure elsewhere lifts the bar."""
    barred: dict[WorkKind | None, float] = field(default_factory=dict)
    """Until when. None stands for all work."""
    offences: int = 0
