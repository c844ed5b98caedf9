"""The replies about the daemon as a whole."""

from typing import Annotated

from pydantic import Field
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12.

from dispatcher.model.users import Role
from dispatcher.web.replies.common import Dollars, Price, Reason, Seconds, Time


class Caller(TypedDict):
    """The user and role of the request's token, and the daemon's cluster name and version."""

    name: str
    role: Role
    can_be_notified: Annotated[bool, Field(description="Whether the config has a target for them.")]
    cluster: str
    version: str


class _Stats(TypedDict):
    """The queue and the fleet in a few numbers."""

    queued: float
    running: float
    workers: float
    busy_workers: float
    gpus: float
    busy_gpus: float
    hourly_cost: Price


class Waiting(Reason):
    """A reason for which work waits, with how much waits for it and one job as an example."""

    count: int
    job: str | None


class Summary(_Stats):
    """The queue and the fleet at present, and why work waits."""

    cost_today: Dollars
    max_hourly_cost: Price | None
    waiting: list[Waiting]


class Sample(_Stats):
    """The means of the summary's numbers over the step that starts at `at`."""

    at: Time


class Samples(TypedDict):
    """The summary's numbers over time. Steps in which no daemon was the leader are left out."""

    step: Seconds
    items: list[Sample]
