"""Gangs: on which workers all of a job's ranks can start together, or what it should wait for.

A rank has a worker to itself. All of a gang's workers are at one *site*: one pool, zone and market,
with like hardware.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from dispatcher.model.records import Attempt, Rank
from dispatcher.model.shape import Shape
from dispatcher.model.states import WorkerState
from dispatcher.planner.cluster.capacity import Group, Reservation, WorkerCapacity
from dispatcher.planner.offers.catalog import CatalogEntry
from dispatcher.planner.offers.launch_limits import Limit, Obstacle
from dispatcher.planner.offers.load import Load
from dispatcher.planner.offers.sites import Site, site_of
from dispatcher.planner.policy import backfill, budget_holds, expiry, precedence, scale_down
from dispatcher.planner.policy.cost import LaunchOption, time_until_ready
from dispatcher.planner.policy.ranking import Ranking
from dispatcher.planner.policy.view import View
from dispatcher.planner.usage import UsageTotals, limit_reached
from drivers.contract import Offer

GANG_REVIEW_INTERVAL = 30.0
"""The most seconds after which a gang that waits is looked at again."""

_FREED_BY_REMOVAL = Limit.MAX_WORKERS, Limit.COST_CAP, Limit.QUOTA, Limit.PREPAID


def _by_site(
    workers: Iterable[tuple[Shape, WorkerCapacity]],
) -> dict[Site, tuple[Shape, list[WorkerCapacity]]]:
    """Return each site's variant and workers: the ready ones first, then the smallest."""
    sites: dict[Site, tuple[Shape, list[WorkerCapacity]]] = {}
    for variant, each in workers:
        site = site_of(variant, each.pool.name, each.offer, each.hardware, each.host)
        sites.setdefault(site, (variant, []))[1].append(each)
    for _, capacities in sites.values():
        capacities.sort(
            key=lambda c: (not c.ready, len(c.hardware.gpus), c.hardware.millicpus, c.serial)
        )
    return sites


def review_bookings(group: Group) -> tuple[list[WorkerCapacity], list[list[WorkerCapacity]]]:
    """Return the booked workers on which whole gangs can start, and the sets that are too small.

    The largest of those sets comes first.
    """
    nodes, ready, partial = group.shape.nodes, [], []
    for _, workers in _by_site(
        (each.bookings[0].variant, each) for each in group.bookings
    ).values():
        ready += workers[: sum(each.ready for each in workers) // nodes * nodes]
        if left_over := len(workers) % nodes:
            partial.append(workers[-left_over:])
    return ready, sorted(partial, key=len, reverse=True)


class Arrangement(NamedTuple):
    """The workers for one gang: some that exist, and any that are to be launched now."""

    variant: Shape
    workers: list[WorkerCapacity]
    launches: list[tuple[CatalogEntry, Offer]]

    @property
    def is_whole(self) -> bool:
        """Whether no rank lacks a worker. If one does, its launch must wait for others' boots."""
        return len(self.workers) + len(self.launches) == self.variant.nodes

    @property
    def can_start(self) -> bool:
        """Whether every rank has a worker that is ready."""
        return sum(each.ready for each in self.workers) == self.variant.nodes


class GangPlacer:
    """Decides for the container of that rank in a group of gangs."""

    def __init__(self, view: View, group: Group, rank: Rank, begun: list[WorkerCapacity]) -> None:
        """`begun` are the workers that the gang has booked already."""
        self._view, self._group, self._rank = view, group, rank
        self._begun = {each: each.bookings[0].variant for each in begun}
        less_its_own = UsageTotals()
        for variant in self._begun.values():
            less_its_own.add(variant, -1)
        self._nodes = group.shape.nodes
        self._ranking = Ranking(view, group.shape, 1)
        totals = view.inputs.usage, view.pending.usage, view.cluster.booked, less_its_own
        self._variants = [
            each
            for each in group.shape.runnable_variants
            if not limit_reached(each, view.rules, *totals)
        ]
        self.is_limited = not self._variants
        """Whether a limit or a budget has ruled out what the gang could otherwise have had."""

    def arrangement(self) -> Arrangement | None:
        """Return workers for the whole gang, or None. Those that exist come before new ones."""
        free = _by_site(self._free_workers())
        whole = [Arrangement(v, ws[: self._nodes], []) for v, ws in free.values()]
        whole = sorted((each for each in whole if each.is_whole), key=self._preference)
        for arrangement in chain(whole, self._with_launches(free)):
            if self._is_affordable(arrangement):
                self.is_limited = False
                return arrangement
            self.is_limited = True
        return None

    def reservations(self) -> dict[WorkerCapacity, Reservation]:
        """Return the lab machines to keep as they come free, if enough of them take work.

        Only the first of the gangs that want the same machines keeps any, so two never deadlock.
        """
        view, group = self._view, self._group
        if any(each.gang_reserved and each.types & group.types for each in self._gangs_ahead()):
            return {}
        machines = (view.cluster.capacities[each] for each in view.cluster.permanent if each.owned)
        usable = [
            (variant, capacity)
            for capacity in machines
            for variant in self._variants
            if self._could_serve(variant, capacity)
        ]
        choices = [
            self._soonest(variant, capacities)
            for variant, capacities in _by_site(usable).values()
            if len(capacities) >= self._nodes
        ]
        return min(choices, key=lambda each: next(iter(each.values())).likely, default={})

    def launch_claim(self) -> tuple[str, Offer] | None:
        """Return the launches to claim, if only other workers stand in their way."""
        load, least = self._load(), Load(self._view.cluster.permanent)
        for option, entry in self._zones():
            obstacle = whole_obstacle(self._view, entry, load, self._nodes)
            is_crowded_out = obstacle and obstacle.limit in _FREED_BY_REMOVAL
            if is_crowded_out and not whole_obstacle(self._view, entry, least, self._nodes):
                launches = [(entry, entry.offers[0])] * self._nodes
                if self._is_affordable(Arrangement(option.shape, [], launches)):
                    return entry.pool.name, entry.offers[0]
        return None

    def _free_workers(self) -> Iterator[tuple[Shape, WorkerCapacity]]:
        cluster, ahead = self._view.cluster, self._gangs_ahead()
        claims = self._view.blocked.launch_claims
        claimed_pools = {claims[each][0] for each in ahead if each in claims}
        for capacity, variant in self._begun.items():
            if variant in self._variants:
                yield variant, capacity
        for variant in self._variants:
            rows = chain(cluster.ready.rows_for(variant), cluster.coming.rows_for(variant))
            for capacity in chain.from_iterable(rows):
                if capacity.gpus_for(variant) is None or capacity.pool.name in claimed_pools:
                    continue
                if not expiry.lasts(self._view, variant, capacity):
                    continue
                wait = time_until_ready(self._view, capacity)
                if self._ranking.accepts(variant, capacity.host, wait) and self._may_take(capacity):
                    yield variant, capacity

    def _may_take(self, capacity: WorkerCapacity) -> bool:
        """Return whether no reservation on the worker holds against this gang."""
        held = capacity.reservation
        if held is None or held.group is self._group:
            return True
        if held.group.shape.nodes > 1:
            return held.group not in self._gangs_ahead()
        return not precedence.claim_holds(self._view, held.group, self._group, self._rank)

    def _could_serve(self, variant: Shape, capacity: WorkerCapacity) -> bool:
        """Return whether a lab machine could run a rank, once its attempts have ended."""
        return (
            capacity in self._view.cluster.index_of(capacity)
            and capacity.could_run(variant)
            and capacity.with_only(()).gpus_for(variant) is not None
            and self._ranking.accepts(variant, capacity.host, 0)
            and self._may_take(capacity)
        )

    def _gangs_ahead(self) -> list[Group]:
        """Return the blocked gangs that come first. No two gangs are level in this order."""
        use = self._view.fair_share.weighted_use
        own = use(self._group.shape.lane), self._rank
        return [
            each
            for each in self._view.blocked.gangs
            if each is not self._group and (use(each.shape.lane), each.blocked_rank) < own
        ]

    def _preference(self, arrangement: Arrangement) -> tuple[object, ...]:
        last = arrangement.workers[-1]
        wait = time_until_ready(self._view, last)
        return self._ranking.score_of_capacity(arrangement.variant, last, wait), wait

    def _zones(self) -> Iterator[tuple[LaunchOption, CatalogEntry]]:
        """Yield what may be launched, best first, each as an entry with the one offer of a zone."""
        if not self._variants:
            return
        for option in self._ranking.options:
            if option.shape in self._variants:
                entry = self._ranking.cost_models[option.shape.variant].best_zones_first(option)
                for offer in entry.offers:
                    yield option, in_one_zone(entry, offer)

    def _with_launches(
        self, free: dict[Site, tuple[Shape, list[WorkerCapacity]]]
    ) -> Iterator[Arrangement]:
        """Yield the sites at which the gang can be made whole, those with most workers first."""
        view = self._view
        if not (free or view.can_launch_anything()):
            return
        load, sites = self._load(), []
        for option, entry in self._zones():
            site = site_of(
                option.shape, entry.pool.name, entry.offers[0], entry.hardware, entry.host
            )
            sites.append((option.shape, entry, free[site][1] if site in free else []))
        for variant, entry, workers in sorted(sites, key=lambda each: -len(each[2])):
            missing = self._nodes - len(workers)
            if missing <= 0:
                continue
            if not whole_obstacle(view, entry, load, missing):
                now, _ = _launches(view, entry, load, missing, WorkerState.LAUNCHING)
                yield Arrangement(variant, workers, [(entry, entry.offers[0])] * now)
            elif self._is_worth_clearing(variant, entry, load):
                return

    def _is_worth_clearing(self, variant: Shape, entry: CatalogEntry, load: Load) -> bool:
        """Return whether to wait for prepaid capacity that only unused workers keep from the gang.

        Workers that were launched for other jobs are not clustered, so they have to go first.
        """
        view = self._view
        if not entry.prepaid or self._begun or not self._can_wait(variant, entry):
            return False
        unused = [
            worker
            for worker, capacity in view.cluster.capacities.items()
            if worker.offer.prepaid_id == entry.prepaid.id
            and (worker.state.leaving or scale_down.is_idle(view, capacity))
        ]
        return bool(unused) and not whole_obstacle(view, entry, load.without(unused), self._nodes)

    def _can_wait(self, variant: Shape, entry: CatalogEntry) -> bool:
        """Return whether the gang would still be in time if it launched only at its next review."""
        ranking = self._ranking
        if ranking.is_by_time:
            return False
        if ranking.slack:
            return self._view.now + GANG_REVIEW_INTERVAL <= ranking.slack.last_launch
        # As in a slack, there must be time for a boot that fails and for one more.
        wait = GANG_REVIEW_INTERVAL + 2 * entry.pool.boot_timeout
        return ranking.accepts(variant, entry.host, wait)

    def _load(self) -> Load:
        """Return the load on the launch limits. No claim holds against a gang that has begun.

        Its bookings count towards its user's share, so it might otherwise lose its place by them.
        """
        if self._begun:
            return self._view.cluster.load
        return precedence.load_seen_by(self._view, self._group, self._rank)

    def _is_affordable(self, arrangement: Arrangement) -> bool:
        inputs, (variant, workers, launches) = self._view.inputs, arrangement
        if not inputs.rules.user(variant.user).budget:
            return True
        holds = [budget_holds.for_one_more(inputs, each, variant, ()) for each in workers]
        holds += [budget_holds.for_launch(inputs, variant, e, offer.price) for e, offer in launches]
        # The ranks whose launches must wait will cost as much as the dearest.
        total = sum(holds) + (self._nodes - len(holds)) * max(holds, default=0)
        total -= sum(each.budget_holds.get(variant.user, 0) for each in self._begun)
        return not any(holds) or self._view.budgets.affords(variant, total)

    def _soonest(
        self, variant: Shape, capacities: list[WorkerCapacity]
    ) -> dict[WorkerCapacity, Reservation]:
        """Return reservations on the machines that should be empty first.

        Leaving a reserved machine forfeits what has been kept free, so another must halve the wait.
        """
        view, group = self._view, self._group
        times = {each: backfill.time_until_empty(view, each) for each in capacities}

        def wait(capacity: WorkerCapacity) -> float:
            return times[capacity][1] / (2 if capacity in group.gang_reserved else 1)

        chosen = sorted(capacities, key=wait)[: self._nodes]
        earliest, likely = (view.now + max(times[each][at] for each in chosen) for at in (0, 1))
        return {
            each: Reservation(group, variant, frozenset(_attempts_on(each)), earliest, likely)
            for each in chosen
        }


def _attempts_on(capacity: WorkerCapacity) -> Iterable[Attempt]:
    return capacity.worker.attempts.values() if capacity.worker else ()


def in_one_zone(entry: CatalogEntry, offer: Offer) -> CatalogEntry:
    """Return the entry with only that offer, as it is launched for a gang."""
    return replace(entry, offers=(replace(offer, clustered=True),))


def whole_obstacle(view: View, entry: CatalogEntry, load: Load, count: int) -> Obstacle | None:
    """Return what rules out so many launches, leaving aside what only makes some wait a moment."""
    return _launches(view, entry, load.at_rest(), count, WorkerState.READY)[1]


def _launches(
    view: View, entry: CatalogEntry, load: Load, count: int, state: WorkerState
) -> tuple[int, Obstacle | None]:
    """Return how many of the launches are allowed beside the load, and what forbids the next."""
    load = load.without()
    for launched in range(count):
        offer = view.inputs.launch_limits.offer_for(entry, load)
        if isinstance(offer, Obstacle):
            return launched, offer
        load.add(entry.pool.name, offer, state)
    return count, None
