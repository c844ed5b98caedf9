"""Slack: the time that a job with a deadline can spare, and spends on cheaper capacity.

All of it is measured against the *fallback*, the cheapest on-demand worker that would meet the
deadline. A job takes spot while the fallback could still make up for an interruption. It waits for
spot or for a lab machine while that leaves it the slack for the interruptions to come.
"""

import math
from collections.abc import Sequence

from dispatcher.estimate.lognormal import RunTime
from dispatcher.model.hardware import Host
from dispatcher.model.rules import PoolRules
from dispatcher.model.shape import Shape
from dispatcher.model.states import WorkerMode, WorkerState
from dispatcher.planner.policy.cost import LaunchOption
from dispatcher.planner.policy.view import View
from dispatcher.planner.usage import has_limits
from drivers.contract import Offer, Tenure

SLACK_CONFIDENCE = 0.95
"""How likely a job must be to end in time, when it gives up time of its own accord."""


def is_on_demand(offer: Offer) -> bool:
    """Return whether the offer is paid for, at the price that is never interrupted."""
    if offer.allocation:  # It cannot be had on demand.
        return False
    is_cheaper = offer.spot or offer.prepaid or offer.tenure is Tenure.OWNED
    return bool(offer.price) and not is_cheaper


def saved_seconds(view: View, variant: Shape, host: Host) -> float:
    """Return the seconds on that host that the job's checkpoint spares it."""
    return variant.progress and variant.progress * math.exp(view.estimates.pace(variant, host))


class Slack:
    """The slack of one shape. `options` are the types that would meet its deadline."""

    def __init__(self, view: View, fallback: LaunchOption, options: Sequence[LaunchOption]) -> None:
        assert fallback.shape.deadline is not None
        self._view, self._options, self._deadline = view, options, fallback.shape.deadline
        self.fallback = fallback
        pool = fallback.entry.pool
        self._seconds_left = self._seconds_on(
            fallback.shape, fallback.entry.host, fallback.run_time
        )
        # That leaves time for one boot that fails.
        margin = pool.boot_timeout + self._boot(pool)
        self.last_launch = self._deadline - self._seconds_left - margin
        """The last time at which to launch the fallback."""

    @classmethod
    def of(cls, view: View, options: Sequence[LaunchOption]) -> "Slack | None":
        """Return the slack, or None if there is no fallback or its run time is a mere guess."""
        on_demand = (each for each in options if is_on_demand(each.entry.offers[0]))
        fallback = min(on_demand, key=lambda option: option.cost, default=None)
        if fallback is None or not (fallback.run_time.known or fallback.shape.expected_runtime):
            return None
        return cls(view, fallback, options)

    def last_spot_start(self, variant: Shape, host: Host, run_time: RunTime) -> float:
        """Return the last start on spot after which an interruption would not make the job late."""
        seconds = self._seconds_on(variant, host, run_time)
        if variant.checkpoint_interval is None:
            return self.last_launch - seconds
        slower_by = max(0, seconds - self._seconds_left)
        return self.last_launch - slower_by - min(variant.checkpoint_interval, seconds)

    def wait(self, containers: int) -> tuple[float, str] | None:
        """Return until when so many containers wait, and for what, or None if they do not."""
        shape = self.fallback.shape
        if shape.optimize_time or shape.urgent or shape.replicas or shape.has_dependents:
            return None
        waits = [wait for option in self._options if (wait := self._wait_for(option))]
        if not waits or has_limits(shape, self._view.rules) or not self._has_room(containers):
            return None
        return max(until for until, _ in waits), " or ".join(sorted({what for _, what in waits}))

    def _wait_for(self, option: LaunchOption) -> tuple[float, str] | None:
        entry, view = option.entry, self._view
        if option.cost >= self.fallback.cost:
            return None
        if entry.tenure is Tenure.OWNED and self._is_at_work(option):
            seconds = self._seconds_on(option.shape, entry.host, option.run_time)
            until, what = min(self.last_launch, self._deadline - seconds), "a lab machine"
        elif entry.spot and not is_off_spot(view, option.shape):
            boot = self._boot(entry.pool)
            until = self.last_spot_start(option.shape, entry.host, option.run_time) - boot
            if option.shape.checkpoint_interval is not None:
                # With no slack left it could not use spot again, so it keeps a boot for each loss.
                interruptions = view.estimates.interruptions
                rate = interruptions.cautious_rate(entry.pool.name, entry.offers[0], view.now)
                until -= boot * rate * self._seconds_left
            what = "spot"
        else:
            return None
        is_open = entry.pool.name not in view.inputs.launch_limits.paused
        return (until, what) if is_open and until > view.now else None

    def _is_at_work(self, option: LaunchOption) -> bool:
        """Return whether a lab machine of that entry takes work, and could run the variant."""
        cluster = self._view.cluster
        return any(
            (worker.state, worker.mode) == (WorkerState.READY, WorkerMode.RUN)
            and cluster.capacities[worker].bit == option.entry.bit
            and cluster.capacities[worker].could_run(option.shape)
            for worker in cluster.permanent
        )

    def _has_room(self, containers: int) -> bool:
        """Return whether the fallback's pool could take all that waits for it at once.

        Otherwise jobs that had all waited until their last moment would queue for workers then.
        """
        view, fallback = self._view, self.fallback
        offer = view.inputs.launch_limits.offer_for(fallback.entry_with_disk, view.cluster.load)
        if not isinstance(offer, Offer):
            return False
        sharing = containers - math.ceil(containers / max(1, fallback.copies))
        return has_room_for_all(view, fallback.entry.pool, offer.price, sharing)

    def _boot(self, pool: PoolRules) -> float:
        estimates = self._view.estimates
        return (
            estimates.boot_time(pool.name) if estimates.has_booted(pool.name) else pool.boot_timeout
        )

    def _seconds_on(self, variant: Shape, host: Host, run_time: RunTime) -> float:
        """Return the seconds to allow for the rest of the job. A declared time is taken as true."""
        whole = run_time.mean
        if run_time.known:
            whole = max(whole, run_time.remaining(0, SLACK_CONFIDENCE))
        return max(0, whole - saved_seconds(self._view, variant, host))


def is_off_spot(view: View, shape: Shape) -> bool:
    """Return whether a job that prefers spot has lost its work there too often in a row."""
    return shape.interruptions > view.rules.max_fault_retries


def has_room_for_all(
    view: View, pool: PoolRules, price: float, sharing: int = 0, more: int = 0
) -> bool:
    """Return whether the pool could launch a worker at that price for each container in the queue.

    `sharing` of them need none, since they would share another's. A dry run needs `more` workers.
    """
    waiting, workers, hourly_cost = _demand_on(view, pool)
    wanted, cap = max(1, waiting - sharing + more), view.rules.max_hourly_cost
    is_within_cap = cap is None or not pool.capped or hourly_cost + wanted * price <= cap
    return workers + wanted <= pool.max_workers and is_within_cap


def _demand_on(view: View, pool: PoolRules) -> tuple[int, int, float]:
    """Return the containers that could want the pool, its workers, and capped workers' price."""
    if pool.name not in view.demand_memo:
        types = sum(entry.bit for entry in view.catalog.entries if entry.pool.name == pool.name)
        groups, load = view.queue.groups.values(), view.cluster.load
        view.demand_memo[pool.name] = (
            sum(max(0, group.uncovered) for group in groups if group.types & types),
            load.workers(pool.name),
            load.price(each.name for each in view.rules.pools.values() if each.capped),
        )
    return view.demand_memo[pool.name]
