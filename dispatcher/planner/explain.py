"""Says why a container waits. The reason is worked out when someone asks, so it is current."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from dispatcher.model.records import Container
from dispatcher.model.shape import URGENT_LANE, GpuNeed, Shape
from dispatcher.model.states import Reason, WorkerMode, WorkerState
from dispatcher.model.units import (
    count,
    format_clock_time,
    format_duration,
    format_size,
    whole_cpus,
)
from dispatcher.model.worker import Worker
from dispatcher.planner.cluster.capacity import Group, WorkerCapacity
from dispatcher.planner.explain_gangs import why as why_gang_waits
from dispatcher.planner.offers.catalog import CatalogEntry
from dispatcher.planner.offers.disks import with_disk
from dispatcher.planner.offers.feasibility import gpu_fits, mismatches
from dispatcher.planner.offers.launch_limits import Obstacle
from dispatcher.planner.policy import expiry
from dispatcher.planner.policy.ranking import Ranking
from dispatcher.planner.policy.view import View
from dispatcher.planner.usage import left_in_array, limit_reached, limited_owners
from drivers.contract import Tenure

HELD = Reason("held", "Its priority is 0; raise it to let the job run.")
LATE = "Nothing is projected to meet its deadline, so it takes what is fastest."
NO_GRANT = Reason("no_grant", "Its user lacks a grant for something that it names.")
STARTING = Reason("starting", "It is leaving the queue at this moment.")

_MOST_CAUSES = 3
_MOST_SHAPES = 300
"""How many shapes one count of reasons works out. Others take the reason of a similar shape."""


class Explainer:
    """Explains any number of containers at one moment, and works on each shape only once."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._reasons: dict[Shape, Reason] = {}
        self._codes: dict[tuple[int, bool, str | None, str, bool], str] = {}

    def why(self, container: Container) -> Reason:
        """Return why a container of the queue has not started."""
        if not container.priority:
            return HELD
        if container.denied:
            return NO_GRANT
        if (group := self._view.queue.group_of(container)) is None:
            return STARTING
        if group.shape.nodes > 1 and group.types:
            reason = why_gang_waits(self._view, group, container)
            is_blocked = reason.code != "booting"
            ahead = self._who_is_ahead(container, group) if is_blocked else ""
            causes = [reason.message, *self._out_of_service(group.shape, reason)]
            return Reason(reason.code, _sentences(causes) + ahead)
        position = group.position(container.rank())
        if position < len(group.bookings):
            reason = self._awaiting(group.bookings[position].worker)
            unfit = islice(self._unfit_workers(container.shape), _MOST_CAUSES - 1)
            return Reason(reason.code, _sentences([reason.message, *unfit]))
        if position < group.covered:
            return self._slot_soon(group)
        if room := self._view.cluster.nominated.get(container.id):
            return _making_room(room, container)
        if group.waits_until:
            return self._with_slack(group, group.waits_until)
        reason = self._blocked(container.shape)
        message = reason.message
        if group.reserved and group.reserved.worker and position == group.covered:
            message += f" Room on {_label(group.reserved.worker)} is reserved for it."
        if reason.code != "unplaceable":
            message += self._who_is_ahead(container, group)
        if container.shape.urgent and group.blocked_rank:
            message += self._protected_victims(group)
        return Reason(reason.code, message)

    def _protected_victims(self, group: Group) -> str:
        """Return a sentence if an urgent job might get room once attempts have run long enough."""
        view, least = self._view, self._view.rules.minimum_run
        ends = [
            (attempt.started_at or view.now) + least
            for capacity in view.cluster.stoppable
            if capacity.worker and capacity.bit & group.types
            for attempt in capacity.worker.attempts.values()
            if attempt.shape.interruptible and not attempt.shape.urgent
        ]
        if (soonest := min((end for end in ends if end > view.now), default=None)) is None:
            return ""
        return (
            f" It may stop interruptible jobs once they have run for {format_duration(least)} "
            f"(minimum_run), which the next does in {format_duration(soonest - view.now)}."
        )

    def counts(self) -> Counter[str]:
        """Return how many containers wait for each reason code."""
        queue = self._view.queue
        counts = Counter({HELD.code: queue.held})
        if queue.denied:
            counts[NO_GRANT.code] = queue.denied
        for code, containers, _ in self._runs():
            counts[code] += containers
        return counts

    def examples(self) -> dict[str, Container]:
        """Return a waiting container for each reason code, other than `held` and `no_grant`."""
        found: dict[str, Container] = {}
        for code, _, first in self._runs():
            found.setdefault(code, first)
        return found

    def examples_by_user(self, code: str) -> dict[str, Container]:
        """Return, by user, a container that waits for this reason code."""
        return {first.shape.user: first for found, _, first in self._runs() if found == code}

    def _runs(self) -> Iterator[tuple[str, int, Container]]:
        """Yield each run of containers that wait for one reason: its code, length and first."""
        nominated: dict[Group | None, list[Container]] = {}
        for id in self._view.cluster.nominated:
            container = self._view.inputs.containers.get(id)
            if container and container.in_queue and container.priority and not container.denied:
                nominated.setdefault(self._view.queue.group_of(container), []).append(container)
        for group in self._view.queue.groups.values():
            if group.shape.nodes > 1 and group.types:
                yield from self._runs_of_gangs(group)
                continue
            booked = group.bookings[: len(group)]
            for position, capacity in enumerate(booked):
                yield _awaiting_code(capacity.worker), 1, group[position]
            if awaiting_slots := min(group.awaiting_slots, len(group) - len(booked)):
                yield "slot_soon", awaiting_slots, group[len(booked)]
            nominees = [
                each
                for each in nominated.get(group, ())
                if group.position(each.rank()) >= group.covered
            ]
            if nominees:
                yield "making_room", len(nominees), nominees[0]
            if (others := group.uncovered - len(nominees)) > 0:
                rest = (each for each in islice(group, group.covered, None) if each not in nominees)
                yield (
                    "slack" if group.waits_until else self._blocked_code(group),
                    others,
                    next(rest),
                )

    def _runs_of_gangs(self, group: Group) -> Iterator[tuple[str, int, Container]]:
        with_workers = min(len(group), math.ceil(len(group.bookings) / group.shape.nodes))
        if with_workers:
            yield "booting", with_workers, group[0]
        if others := len(group) - with_workers:
            first = group[with_workers]
            yield why_gang_waits(self._view, group, first).code, others, first

    def _with_slack(self, group: Group, until: float) -> Reason:
        slack = Ranking(self._view, group.shape, group.uncovered).slack
        wait = slack.wait(group.uncovered) if slack else None
        what = wait[1] if wait else "cheaper capacity"
        assert group.shape.deadline is not None
        at, by = (format_clock_time(each, self._view.now) for each in (until, group.shape.deadline))
        message = f"It is waiting for {what}; it goes on demand at {at} to finish by {by}."
        return Reason("slack", message)

    def _who_is_ahead(self, container: Container, group: Group) -> str:
        view, sentences = self._view, ""
        if container.shape.urgent:
            urgent = view.blocked.by_lane.get(URGENT_LANE, ())
            ahead = sum(each.position(container.rank()) for _, each in urgent)
        else:
            ahead = view.queue.ahead_of(container)
        if ahead:
            sentences += f" Ahead of it: {count(ahead, 'job')}."
        if group.blocked_rank:
            use = view.fair_share.weighted_use
            own = use(container.shape.lane)
            if URGENT_LANE in view.blocked.by_lane and not container.shape.urgent:
                sentences += " Urgent jobs come first."
            others_ahead = (use(each) < own for each in view.blocked.by_lane if each != URGENT_LANE)
            if users := sum(others_ahead):
                others = count(users, "other user")
                sentences += f" By fair share, the jobs of {others} come first for now."
        return sentences

    def _blocked_code(self, group: Group) -> str:
        """Plain shapes that the same types fit are blocked for the same kind of reason."""
        shape = group.shape
        is_special = (
            limited_owners(shape, self._view.rules)
            or shape.variants
            or shape.anti_affinity
            or shape.deadline
            or self._view.catalog.expiring
        )
        if is_special and len(self._reasons) < _MOST_SHAPES:
            return self._blocked(shape).code
        is_array_full = (
            left_in_array(shape, self._view.inputs.usage, self._view.cluster.booked) <= 0
        )
        key = group.types, bool(shape.gpu), shape.app, shape.user, is_array_full
        if key not in self._codes:
            self._codes[key] = self._blocked(shape).code
        return self._codes[key]

    def _slot_soon(self, group: Group) -> Reason:
        rules = self._view.rules
        within = max(map(self._view.estimates.boot_time, rules.pools)) + rules.patience
        also = " and its patience" if rules.patience else ""
        return Reason(
            "slot_soon",
            f"Running jobs should make room for {count(group.awaiting_slots, 'job')} like it "
            f"within {format_duration(within)}, which is the time of a boot{also}.",
        )

    def _awaiting(self, worker: Worker | None) -> Reason:
        """Return why a worker that a container waits for cannot take it yet."""
        assert worker
        since = worker.launched_at if worker.state.starting else worker.since
        age = format_duration(self._view.now - since)
        message = f"{_label(worker)} has been {worker.state} for {age}"
        if worker.strays:
            message = f"{_label(worker)} is stopping work that is no longer wanted"
        elif worker.state is WorkerState.READY:
            message = (
                f"{_label(worker)} is on probation, and gets more work once its latest attempts "
                "have run for a few seconds without failing"
            )
        elif worker.is_queued and worker.reason:
            message = f"{_label(worker)} {worker.reason.message}, and has done so for {age}"
        elif worker.reason:
            message += f" ({worker.reason.message})"
        return Reason(_awaiting_code(worker), message)

    def _blocked(self, shape: Shape) -> Reason:
        if shape not in self._reasons:
            self._reasons[shape] = self._work_out(shape)
        return self._reasons[shape]

    def _work_out(self, shape: Shape) -> Reason:
        view = self._view
        ranking = Ranking(view, shape, 1)
        if not (options := ranking.options_for_one):
            too_short = view.inputs.unknown_offers or expiry.why_no_launch(view, shape)
            return too_short or self._unplaceable(shape)
        obstacles = list(dict.fromkeys(self._obstacle(each.entry, each.shape) for each in options))
        # It is normal for the lab's machines to be full, so what stops a launch comes first.
        obstacles.sort(key=lambda obstacle: obstacle.code == "no_room")
        causes = [obstacle.message for obstacle in obstacles[:_MOST_CAUSES]]
        causes += self._out_of_service(shape, obstacles[0])
        causes += islice(self._unfit_workers(shape), _MOST_CAUSES)
        if too_short := expiry.why_no_launch(view, shape):
            causes.append(too_short.message)
        causes += self._backoffs(ranking)[:_MOST_CAUSES]
        if ranking.is_late:
            causes.append(LATE)
        elif shape.deadline is not None:
            causes.append("Only instance types that would meet its deadline are considered")
        return Reason(obstacles[0].code, _sentences(causes))

    def _unplaceable(self, shape: Shape) -> Reason:
        timeout = format_duration(self._view.rules.unplaceable_timeout)
        fate = f"The job fails if this lasts for {timeout} (unplaceable_timeout)."
        return Reason("unplaceable", f"{self._view.catalog.refusal(shape)} {fate}")

    def _backoffs(self, ranking: Ranking) -> list[str]:
        causes = (
            f"Variant {option.shape.variant} is skipped on {option.entry.host.model(option.shape)} "
            f"for {format_duration(backoff.until - self._view.now)}: this app failed there "
            f"{count(backoff.failures, 'time')} and never succeeded"
            for option, backoff in ranking.skipped()
        )
        return list(dict.fromkeys(causes))

    def _obstacle(self, entry: CatalogEntry, shape: Shape) -> Reason:
        """Return what keeps the variant from a worker of that entry."""
        view, launch_limits = self._view, self._view.inputs.launch_limits
        if limit := limit_reached(shape, view.rules, view.inputs.usage, view.cluster.booked):
            return limit
        entry = with_disk(entry, shape)
        if budget := view.budgets.why_not_launch(shape, entry, entry.price):
            return budget
        if paused := launch_limits.paused.get(entry.pool.name):
            return paused
        if entry.tenure is Tenure.OWNED:
            for worker in view.inputs.workers.values():
                if (worker.pool, worker.type_name) == (entry.pool.name, entry.name):
                    return self._obstacle_on_machine(worker, entry, shape)
        offer = launch_limits.offer_for(entry, view.cluster.load)
        if isinstance(offer, Obstacle):
            return offer.reason
        return view.budgets.why_not_launch(shape, entry, offer.price) or Reason(
            "no_room", f"{entry.label} is launched once the jobs ahead have their room"
        )

    def _obstacle_on_machine(self, worker: Worker, entry: CatalogEntry, shape: Shape) -> Reason:
        """Return what keeps the variant from one of the lab's own machines."""
        now, label = self._view.now, _label(worker)
        if worker.mode is not WorkerMode.RUN:
            resume = f"`dispatcher workers resume {worker.id}` ends that"
            return Reason("no_room", f"{label} is in {worker.mode} mode; {resume}")
        if worker.state is not WorkerState.READY or worker.strays:
            return Reason("worker_unreachable", self._awaiting(worker).message)
        if worker.backoff_until > now:
            rest = format_duration(worker.backoff_until - now)
            return Reason("worker_resting", f"{label} lost its last attempts, and rests for {rest}")
        if barred := _barred(worker, shape, now):
            return Reason("worker_resting", barred)
        if worker.machine in shape.anti_affinity:
            return Reason("no_room", f"{label} has run one of its replicas")
        if worker.id in shape.avoid:
            return Reason("no_room", f"{label} failed an earlier attempt")
        capacity = self._view.cluster.capacities.get(worker)
        return _no_room(
            capacity or WorkerCapacity(entry.pool, worker.offer, worker.hardware, worker), shape
        )

    def _out_of_service(self, shape: Shape, obstacle: Reason) -> Iterator[str]:
        """Yield a cause for the drained and the held workers that count against a launch limit."""
        if obstacle.code not in ("max_workers", "max_hourly_cost", "quota"):
            return
        cluster, catalog = self._view.cluster, self._view.catalog
        pools = {e.pool.name for each in shape.runnable_variants for e in catalog.eligible(each)}
        rented = [
            worker
            for worker in (*cluster.going, *cluster.permanent)
            if worker.pool in pools and not (worker.owned or worker.state.leaving)
        ]
        for mode in (WorkerMode.DRAIN, WorkerMode.HOLD):
            if found := [worker for worker in rented if worker.mode is mode]:
                yield _in_mode(found, mode)

    def _unfit_workers(self, shape: Shape) -> Iterator[str]:
        """Yield a cause for each worker of an eligible type that is barred or measured short."""
        view = self._view
        eligible = {
            (entry.pool.name, entry.name, entry.spot): variant
            for variant in shape.runnable_variants
            for entry in view.catalog.eligible(variant)
        }
        for worker, capacity in view.cluster.capacities.items():
            variant = eligible.get((worker.pool, worker.type_name, worker.offer.spot))
            if worker.ready_at is None or variant is None:
                continue
            if not worker.owned and (barred := _barred(worker, variant, view.now)):
                yield barred
            elif too_soon := expiry.why_not(view, variant, capacity):
                yield f"{_label(worker)} {too_soon}"
            elif not capacity.could_run(variant):
                found = mismatches(variant, worker.hardware, capacity.pool, worker.offer)
                if mismatch := next(found, None):
                    yield mismatch.sentence(f"{_label(worker)}, as measured,")


def _in_mode(workers: list[Worker], mode: WorkerMode) -> str:
    """Return a cause that names workers which take no jobs, and what an admin can do about it."""
    first = workers[0]
    subject = f"worker {first.id} is in {mode} mode and takes"
    if others := len(workers) - 1:
        subject = f"worker {first.id} and {count(others, 'other')} are in {mode} mode and take"
    if first.mode_reason and first.mode_reason.code != "operator":
        return f"{subject} no new jobs ({first.mode_reason.message})"
    return f"{subject} no new jobs; `dispatcher workers resume {first.id}` ends that"


def _making_room(capacity: WorkerCapacity, container: Container) -> Reason:
    assert capacity.worker
    nomination = next(each for each in capacity.nominations if each.container is container)
    stopping = count(sum(not each.outcome for each in nomination.awaits), "attempt")
    return Reason(
        "making_room", f"It starts on {_label(capacity.worker)} once that has stopped {stopping}."
    )


def _barred(worker: Worker, shape: Shape, now: float) -> str | None:
    if (rest := worker.health.barred_until(shape.work) - now) <= 0:
        return None
    return (
        f"{_label(worker)} is barred for {format_duration(rest)}, since "
        f"{worker.health.why_barred}; `dispatcher workers retest {worker.id}` ends that"
    )


def _awaiting_code(worker: Worker | None) -> str:
    if worker and worker.state is WorkerState.READY and not worker.strays:
        return "probation"
    return "worker_unreachable" if worker and not worker.state.starting else "booting"


def _no_room(capacity: WorkerCapacity, shape: Shape) -> Reason:
    assert capacity.worker
    label, held = _label(capacity.worker), capacity.reservation
    if held and len(held.group) and capacity.gpus_for(shape) is not None:
        return Reason("no_room", f"the room on {label} is reserved for {held.group[0].primary_job}")

    def amounts(millicpus: int, memory: int, disk: float, gpus: int) -> str:
        parts = [count(whole_cpus(max(millicpus, 0)), "CPU")]
        parts.append(f"{format_size(max(memory, 0))} of memory")
        if shape.disk:
            parts.append(f"{format_size(int(max(disk, 0)))} of disk")
        if shape.gpu:
            parts.append(count(whole_cpus(gpus), "GPU"))
        return ", ".join(parts)

    free = amounts(capacity.millicpus, capacity.memory, capacity.disk, capacity.largest_gpu_request)
    needs = amounts(shape.millicpus, shape.memory, shape.disk, shape.gpu_share)
    if shape.gpu:
        free += "".join(f" ({note})" for note in _gpu_notes(capacity, shape.gpu))
    return Reason("no_room", f"{label} has free: {free}; the job needs {needs}")


def _gpu_notes(capacity: WorkerCapacity, need: GpuNeed) -> Iterator[str]:
    """Yield why the job cannot have a GPU that other jobs have left enough of."""
    for gpu in capacity.hardware.gpus:
        if gpu.busy:
            yield f"{gpu.uuid} is used by {gpu.busy}"
    for free in capacity.gpus:
        if free.share < need.share:
            continue
        if not gpu_fits(need, free.gpu, capacity.hardware):
            yield f"{free.gpu.uuid} is not of the kind that the job asks for"
        elif free.memory < (memory := free.memory_for(need)):
            left, wanted = format_size(int(max(free.memory, 0))), format_size(int(memory))
            yield f"{free.gpu.uuid} has {left} of its memory left, and the job needs {wanted}"


def _label(worker: Worker) -> str:
    return f"worker {worker.id} ({worker.type_name}, pool {worker.pool})"


def _sentences(causes: list[str]) -> str:
    """Join clauses as sentences. One that starts with a type's name keeps that name's case."""
    sentences = []
    for cause in causes:
        first = cause[0].upper() if cause.startswith(("worker ", "pool ", "the ")) else cause[0]
        sentences.append(f"{first}{cause[1:].rstrip('.')}.")
    return " ".join(sentences)
