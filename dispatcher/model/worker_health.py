"""A worker's recent failures and its bars, which keep a broken one from failing the whole queue."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

FAILURE_THRESHOLD = 4
"""The failures in a row after which a worker may be barred.

It gets one more try after its bar, which makes five.
"""

PROVEN_AFTER = 3.0
"""The seconds after which a running program is known not to have failed at once."""
LONGEST_PROOF = 30.0
"""The seconds after which an attempt that is still preparing has not failed at once either."""

RELIABLE = 10
"""The successes in a row that make a worker reliable, or the agreements that make it trusted."""


class WorkKind(NamedTuple):
    """The attempts whose results are compared between workers: one user's, app's and variant's."""

    user: str
    app: str | None
    variant: str


BarScope = WorkKind | str | None
"""What a worker is barred from: one kind of work, all of one user's, or with None all work."""


def scope_fields(scope: BarScope) -> dict[str, Any]:
    """Return the scope's user, app and variant by name. Without a variant it covers every app."""
    if isinstance(scope, WorkKind):
        return scope._asdict()
    return {"user": scope, "app": None, "variant": None}


@dataclass(slots=True, eq=False)
class WorkerHealth:
    """One worker's current run of failures, and the work that it is barred from."""

    streak: dict[str, WorkKind] = field(default_factory=dict)
    """The kind of each container that has failed since the worker last succeeded at anything."""
    streaks: dict[WorkKind, set[str]] = field(default_factory=dict)
    """The containers that have failed since the worker last succeeded, for each kind of work."""
    failed_at: float = 0
    excused: bool = False
    """Whether the failures seem to be the jobs' fault, and not the worker's."""
    outvoted: bool = False
    """Whether the bar is for a replica that was outvoted. No failure elsewhere lifts that bar."""
    barred: dict[BarScope, float] = field(default_factory=dict)
    """When each of the worker's bars ends, by its scope."""
    bar_count: int = 0
    """How many bars the worker has had in a row, which sets the length of the next."""

    def barred_until(self, work: WorkKind) -> float:
        """Return when the last bar that covers this work ends, or 0 if there is none."""
        return max(self.barred.get(scope, 0) for scope in (work, work.user, None))

    @property
    def why_barred(self) -> str:
        """The cause of the bar, as a clause for a message."""
        if self.outvoted:
            return "its results were outvoted"
        return "it kept failing work that no other worker has been seen to fail as often"
