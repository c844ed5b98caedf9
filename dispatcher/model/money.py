"""Dollars over time: what a price comes to, and the days and periods that it is counted in."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple

SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 86400

Period = Literal["day", "week", "month"]
LONGEST_PERIOD = 31
"""The most days that a budget period has."""

Use = Literal[
    "work", "boot", "ready", "user_boot", "user_idle", "traffic", "spot_saving", "reuse_saving"
]
"""What a charge paid for.

`boot` and `ready` add up to a worker's bill, and what `work` leaves of `ready` is idle time.
`user_boot` and `user_idle` are the parts of the boot and the idle time that a user has caused.
`traffic` is what a cloud charges for the data that a job moves out of a region.
`spot_saving` is no part of the bill: it is what a job's `work` would have cost more on demand.
`reuse_saving` is none either: it is the cost of the run whose result a job has reused.
"""


JOB_USES: tuple[Use, Use] = "work", "traffic"
"""The uses that add up to a job's own cost."""

BILL_USES: tuple[Use, ...] = "boot", "ready", "traffic"
"""The uses that add up to the whole bill."""


class Charge(NamedTuple):
    """One entry of the ledger: a part of one day's bill."""

    subject: str
    """The job for `work`, `traffic` and the savings, or else the worker and any user."""
    day: int
    pool: str
    """This is empty for `reuse_saving`, since that job has run in no pool."""
    use: Use
    user: str | None
    app: str | None
    dollars: float


def cost_of(price: float, start: float, end: float) -> float:
    """Return the dollars that an hourly price comes to from `start` to `end`, and at least 0."""
    return price * max(0, end - start) / SECONDS_PER_HOUR


def day_of(moment: float) -> int:
    """Return the number of the moment's day, counted from 1970 in UTC, as on a cloud's bill."""
    return int(moment // SECONDS_PER_DAY)


def by_day(start: float, end: float) -> Iterator[tuple[int, float, float]]:
    """Cut a span of time at each midnight, and yield each part's day, start and end."""
    for day in range(day_of(start), day_of(end) + 1):
        yield day, max(start, day * SECONDS_PER_DAY), min(end, (day + 1) * SECONDS_PER_DAY)


@lru_cache(16)
def days_of(period: Period, day: int) -> range:
    """Return the days of the calendar period that holds the day. A week begins on Monday."""
    date = datetime.fromtimestamp(day * SECONDS_PER_DAY, UTC)
    match period:
        case "day":
            return range(day, day + 1)
        case "week":
            return range(day - date.weekday(), day - date.weekday() + 7)
        case "month":
            following = (date.replace(day=28) + timedelta(days=4)).replace(day=1)
            return range(day - date.day + 1, day_of(following.timestamp()))


def format_day(day: int) -> str:
    """Return the day as an ISO date, such as `2027-01-15`."""
    return datetime.fromtimestamp(day * SECONDS_PER_DAY, UTC).date().isoformat()


def dollars(amount: float) -> str:
    """Format an amount such as `$1.50`, with more decimals if it is under a dollar."""
    if amount >= 1 or not amount:
        return f"${amount:,.2f}"
    decimals = 4 if amount >= 0.01 else 6
    return f"${amount:.{decimals}f}"
