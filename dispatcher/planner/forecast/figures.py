"""The values of a forecast, and how the price of each worker is shared out among its jobs."""

from collections import Counter
from dataclasses import dataclass, field, replace

from dispatcher.model.money import cost_of
from dispatcher.model.shape import Shape
from dispatcher.model.states import Reason
from dispatcher.planner.cluster.capacity import WorkerCapacity
from dispatcher.planner.policy.view import View


@dataclass(frozen=True, slots=True)
class Request:
    """A number of jobs that are alike."""

    shape: Shape
    jobs: int
    priority: int
    is_gated: bool
    """Whether the jobs wait for other jobs."""


@dataclass(slots=True, eq=False)
class Scratch:
    """A private copy of a worker's capacity, or that of a worker which would be launched."""

    capacity: WorkerCapacity
    wait: float
    """The seconds until jobs can start there."""
    is_new: bool
    placed: Counter[Shape] = field(default_factory=Counter)


@dataclass(frozen=True, slots=True, kw_only=True)
class Use:
    """Some of a request's jobs on one instance type. Their costs are None if they are unknown."""

    pool: str
    instance_type: str
    spot: bool
    variant: str
    price: float
    """The hourly price of one whole worker."""
    jobs: int
    new_workers: int
    runtime: float | None
    hourly_cost: float
    """What the jobs cost in an hour in which all of them run."""
    cost: float | None
    cost_at_max_runtime: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Forecast:
    """What would become of one request. A replica or a rank counts as a job. None is unknown."""

    uses: list[Use]
    start_now: int
    start_after_boot: int
    queued: int
    first_wait: float | None
    last_wait: float | None
    reason: Reason | None
    """Why the `queued` jobs would wait."""


def use_of(view: View, scratch: Scratch, variant: Shape, jobs: int) -> Use:
    """Return the figures for that many of the jobs that are placed on the worker.

    On an existing worker a job pays for its share. A new one is paid for in full, from its launch
    until its last job ends, by all that are placed on it.
    """
    capacity = scratch.capacity
    share, boot = jobs * capacity.hardware.share_of(variant), 0.0
    sharers = [variant]
    if scratch.is_new:
        sharers, boot = list(scratch.placed), scratch.wait
        share /= sum(n * capacity.hardware.share_of(each) for each, n in scratch.placed.items())
    hourly = capacity.offer.price * min(1, share)

    def cost(seconds: dict[Shape, float | None]) -> float | None:
        if seconds[variant] is None:
            return None if hourly else 0
        return cost_of(hourly, 0, boot + max(each or 0 for each in seconds.values()))

    runtimes = {each: runtime_on(view, each, capacity) for each in sharers}
    return Use(
        pool=capacity.pool.name,
        instance_type=capacity.offer.instance_type.name,
        spot=capacity.offer.spot,
        variant=variant.variant,
        price=capacity.offer.price,
        jobs=jobs,
        new_workers=0,
        runtime=runtimes[variant],
        hourly_cost=hourly,
        cost=cost(runtimes),
        cost_at_max_runtime=cost({each: view.rules.max_runtime(each) for each in sharers}),
    )


def runtime_on(view: View, variant: Shape, capacity: WorkerCapacity) -> float | None:
    """Return a job's expected seconds on the worker, or None if that would be a guess.

    Jobs without an app may have nothing in common, so their history does not count.
    """
    seconds = variant.expected_runtime and variant.expected_runtime / variant.speed
    if variant.app:
        seconds = view.estimates.projection(variant, capacity.host)
    return seconds and min(seconds, view.rules.max_runtime(variant) or seconds)


def more_like(use: Use, jobs: int, max_runtime: float | None) -> Use:
    """Return the figures for that many jobs that each cost by the hour what one of these does."""
    hourly = use.hourly_cost / use.jobs * jobs

    def cost(seconds: float | None) -> float | None:
        return cost_of(hourly, 0, seconds or 0) if seconds or not hourly else None

    costs = replace(use, cost=cost(use.runtime), cost_at_max_runtime=cost(max_runtime))
    return replace(costs, jobs=jobs, new_workers=0, hourly_cost=hourly)


def sum_by_type(uses: list[Use]) -> list[Use]:
    """Add up the figures for each instance type and variant."""
    totals: dict[object, Use] = {}
    for use in uses:
        key = use.pool, use.instance_type, use.spot, use.variant
        if (total := totals.get(key)) is None:
            totals[key] = use
            continue
        totals[key] = replace(
            total,
            jobs=total.jobs + use.jobs,
            new_workers=total.new_workers + use.new_workers,
            hourly_cost=total.hourly_cost + use.hourly_cost,
            cost=_sum(total.cost, use.cost),
            cost_at_max_runtime=_sum(total.cost_at_max_runtime, use.cost_at_max_runtime),
        )
    return list(totals.values())


def _sum(one: float | None, other: float | None) -> float | None:
    return None if one is None or other is None else one + other
