"""The replies that show an array's jobs together, as a sweep."""

from typing import Annotated

from pydantic import Field
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12.

from dispatcher.web.replies.common import Dollars, Time
from dispatcher.web.replies.jobs import Counts, ListedJob


class Sweep(TypedDict):
    """All of an array's jobs in numbers. Their ids run from `first_id` to `last_id`."""

    first_id: str
    last_id: str
    name: str | None
    app: str | None
    user: str
    submission: str
    submitted_at: Time
    counts: Counts
    cost: Dollars


class JobGroup(TypedDict):
    """A row of a grouped listing: `job`, or a `sweep` of which several jobs are selected."""

    job: Annotated[ListedJob, Field(description="The job, or one of the sweep's selected jobs.")]
    sweep: Sweep | None
    selected: Annotated[int, Field(description="How many selected jobs the row stands for.")]


class JobGroups(TypedDict):
    """One page of rows, newest first, with the cursors of the pages on either side."""

    items: list[JobGroup]
    counts: Annotated[Counts, Field(description="The selected jobs, whatever `state` says.")]
    total: Annotated[int, Field(description="How many jobs are selected.")]
    offset: Annotated[int, Field(description="How many of those are newer than this page.")]
    newer: Annotated[str | None, Field(description="The `after` of the page before this one.")]
    older: Annotated[str | None, Field(description="The `before` of the page after this one.")]


class SweepJobs(TypedDict):
    """A sweep, and one sorted page of its selected jobs."""

    sweep: Sweep
    items: list[ListedJob]
    counts: Annotated[Counts, Field(description="The selected jobs, whatever `state` says.")]
    total: Annotated[int, Field(description="How many jobs are selected.")]
