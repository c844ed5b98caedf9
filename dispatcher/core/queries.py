"""The core's read side: all that the API, the metrics and the daemon's shells may ask of it.

No query changes anything, so watching the daemon never alters what it decides. The records that
queries return are the core's own, and callers must not change them.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from dispatcher.core import (
    accounts,
    attempts,
    gangs,
    pools,
    spending,
    stats,
    stopping,
    submissions,
)
from dispatcher.core.events import NewJob, Submitted
from dispatcher.core.inputs import inputs_at, why_closed
from dispatcher.core.reasons import Reasons as Reasons
from dispatcher.core.state import State
from dispatcher.model.hardware import Host
from dispatcher.model.money import day_of, days_of
from dispatcher.model.records import Attempt, Container
from dispatcher.model.rules import PoolRules, Rules
from dispatcher.model.shape import Shape
from dispatcher.model.states import JobState, Reason, WorkerState
from dispatcher.model.users import Account
from dispatcher.model.worker import PendingLaunch, Worker
from dispatcher.planner import (
    Block,
    Budgets,
    FairShare,
    Forecaster,
    Free,
    Launchable,
    Projection,
    Request,
    free_capacity,
    launchable_types,
    project,
    rank_options,
)
from dispatcher.planner import Forecast as Forecast
from dispatcher.planner import Use as Use
from drivers.contract import Offer


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolStatus:
    """How one pool stands."""

    rules: PoolRules
    paused: bool
    closed: Reason | None
    """Why the pool may launch nothing."""
    is_failing: bool
    """Whether the driver's latest listing of offers or of instances failed."""
    network_suspect: bool
    foreign_instances: Collection[str]
    blocks: Sequence[Block]
    offers: Sequence[Offer] | None
    """The driver's offers, once it has listed them."""
    has_replied: bool
    """Whether the driver has replied to the request for its offers, even with an error."""


@dataclass(frozen=True, slots=True, kw_only=True)
class UserStatus:
    """What one user holds and has spent. CPUs, GPUs and `recent_use` are in thousandths."""

    containers: int
    cpus: int
    gpus: int
    queued: int
    recent_use: float
    spent: float
    on_hold: float


class Spending(NamedTuple):
    """What one user's work has cost up to this moment."""

    accruing: float
    """What work under way has cost in the period of `UserStatus.spent`, which leaves it out."""
    today: float
    """All that the user has cost since midnight UTC."""


def check_keeps_workers(rules: Rules, workers: Iterable[Worker]) -> None:
    """Raise `Refused` if the rules have no pool for a worker that must not be lost track of."""
    pools.stranded_workers(workers, rules)


class Queries:
    """Answers questions about the core as it is at the moment of each call."""

    def __init__(self, state: State) -> None:
        self._state = state

    @property
    def rules(self) -> Rules:
        """The config's rules that are in force."""
        return self._state.rules

    @property
    def is_winding_down(self) -> bool:
        """Whether all jobs and workers are being ended."""
        return self._state.provisioning.winding_down

    def stats(self) -> stats.Stats:
        """Return the queue and the fleet in a few numbers."""
        return stats.of(self._state)

    # Jobs, containers and attempts

    @property
    def container_count(self) -> int:
        """How many containers are unfinished."""
        return len(self._state.containers)

    @property
    def unbound_job_count(self) -> int:
        """How many jobs have no container yet."""
        return len(self._state.jobs.unbound)

    @property
    def jobs_held_by_restore(self) -> Collection[str]:
        """The jobs that wait for an admin's `release`."""
        return self._state.jobs.restore_holds.keys()

    def container(self, id: str) -> Container | None:
        """Return the container, unless it has ended."""
        return self._state.containers.get(id)

    def container_of(self, job: str) -> Container | None:
        """Return the unfinished container to which the job is bound, if there is one."""
        return self._state.jobs.container_of.get(job)

    def awaits_lookup(self, job: str) -> bool:
        """Return whether the job waits to be pinned, or for its inputs to be measured."""
        return job in self._state.reuse.resolving

    def awaits_copies(self, job: str) -> bool:
        """Return whether the job waits for copies of another job's outputs."""
        return job in self._state.jobs.deliveries

    def is_blocked(self, container: Container) -> bool:
        """Return whether the container has no capacity, and no worker can be launched for it."""
        return self._state.planner.is_blocked(container)

    def covered_and_blocked(self) -> tuple[int, int]:
        """Return how many queued containers have capacity on its way, and how many are blocked."""
        return self._state.planner.covered_and_blocked()

    def attempt(self, id: str) -> Attempt | None:
        """Return the attempt, if it still holds capacity on a worker."""
        return self._state.attempts.get(id)

    def wanted_attempt(self, id: str) -> Attempt | None:
        """Return the attempt, if it runs and its result is wanted."""
        attempt = self.attempt(id)
        return attempt if attempt and attempts.wanted_by(self._state, attempt) else None

    def ranks_with(self, id: str) -> list[tuple[Attempt, Worker | None]]:
        """Return the gang of a wanted rank, each attempt with its worker. Other ids have none."""
        attempt, state = self.wanted_attempt(id), self._state
        if not attempt or attempt.shape.nodes == 1:
            return []
        ranks = gangs.ranks_of(state.containers[attempt.container])
        return [(each, state.workers.get(each.worker)) for each in ranks]

    def attempt_that_may_save(self, id: str) -> Attempt | None:
        """Return the attempt, if it may save a checkpoint. One that is stopping often may."""
        attempt = self.attempt(id)
        return attempt if attempt and stopping.policy_of(attempt).saves_checkpoint else None

    def reasons(self, now: float) -> Reasons:
        """Return an object that explains jobs. It serves only until the core next changes."""
        return Reasons(self._state, now)

    def projections(self, shape: Shape, now: float) -> tuple[list[Projection], bool]:
        """Return a job's options, best first, and whether all would miss its deadline."""
        inputs = inputs_at(self._state, now)
        options, is_late = rank_options(inputs, shape)
        return [project(inputs, option) for option in options], is_late

    def check_submission(self, request: Submitted) -> None:
        """Raise `Refused` if the core would refuse the submission."""
        submissions.check(self._state, request)

    def forecaster(
        self, jobs: Iterable[tuple[NewJob, int]], submission: Submitted, now: float
    ) -> Forecaster:
        """Return what forecasts these jobs of a submission, each of which stands for so many."""

        def is_gated(job: NewJob) -> bool:
            if job.gate is None:
                return False
            may_fail = set(submission.after_any.get(job.gate, ()))
            for parent in submission.gates[job.gate]:
                state = submission.earlier.get(str(parent))
                has_ended = state is not None and state.final
                if not (state is JobState.SUCCEEDED or (has_ended and parent in may_fail)):
                    return True
            return False

        awaited = _awaited(submission)
        requests = []
        for index, (job, count) in enumerate(jobs):
            shape = job.shape
            if shape.deadline is not None and id(job) in awaited:
                shape = shape.with_changes(has_dependents=True)
            if limit := shape.array_limit:  # Each array has a limit of its own.
                shape = shape.with_changes(array_limit=replace(limit, array=f"forecast {index}"))
            requests.append(Request(shape, count, job.priority, is_gated(job)))
        return Forecaster(self._state.planner.view(inputs_at(self._state, now)), requests)

    # Workers and pools

    def available(self, user: str | None, now: float) -> tuple[list[Free], list[Launchable]]:
        """Return what is free and what can be launched in the user's pools, or with None in all."""
        view = self._state.planner.view(inputs_at(self._state, now))
        return free_capacity(view, user), list(launchable_types(view, user))

    @property
    def workers(self) -> Mapping[str, Worker]:
        """The workers that are not yet confirmed gone, by id."""
        return self._state.workers

    def pool(self, name: str, now: float) -> PoolStatus:
        """Return how one of the config's pools stands."""
        state = self._state
        pool, rules = state.pools[name], state.rules.pools[name]
        return PoolStatus(
            rules=rules,
            paused=name in state.provisioning.paused_pools,
            closed=why_closed(state, name),
            is_failing=bool(pool.instances_poll.error or pool.offers_poll.error),
            network_suspect=pool.network_suspect,
            foreign_instances=pool.foreign,
            blocks=state.provisioning.backoff.in_force(rules, now),
            offers=pool.offers,
            has_replied=pool.offers_poll.replied_at is not None,
        )

    def is_offered(self, pool: str, instance_type: str) -> bool:
        """Return whether the offer catalog has that type of that pool."""
        return bool(self._state.catalog.named(pool, instance_type))

    def pending_launch(self, token: str) -> PendingLaunch | None:
        """Return the launch that has this token, if its call has no answer yet."""
        launching = self._state.provisioning.launches.get(token)
        return launching.launch if launching else None

    def has_measured_machines(self) -> bool:
        """Return whether each of the lab's machines has been measured, or tried without success."""
        state = self._state
        for name, pool in state.pools.items():
            polls = (pool.offers_poll, pool.instances_poll)
            if not state.rules.pools[name].cloud and None in (poll.replied_at for poll in polls):
                return False
        return not any(
            worker.owned
            and (worker.state.starting or worker.state is WorkerState.UNREACHABLE)
            and not worker.has_failed_to_connect
            for worker in state.workers.values()
        )

    # Users, apps and money

    @property
    def spent_on_past_workers(self) -> Mapping[tuple[str, str], float]:
        """The dollars spent on workers that are gone, by pool and use."""
        return self._state.accounting.spent

    def users(self, names: Collection[str], now: float) -> dict[str, UserStatus]:
        """Return how each of these users stands."""
        inputs = inputs_at(self._state, now)
        fair_share, budgets = FairShare(inputs), Budgets(inputs)
        statuses = {}
        for name in names:
            held = inputs.usage.of(("users", name))
            statuses[name] = UserStatus(
                containers=held.containers,
                cpus=held.cpus,
                gpus=held.gpus,
                queued=self._state.planner.queued_by(name),
                recent_use=fair_share.recent_use(name),
                spent=budgets.spent(name),
                on_hold=budgets.on_hold(name),
            )
        return statuses

    def spending(self, names: Collection[str], now: float) -> dict[str, Spending]:
        """Return what each of these users has cost up to now. This looks at every attempt."""
        accruing, today = spending.accruing(self._state, now), day_of(now)
        found = {}
        for name in names:
            budget = self.rules.user(name).budget
            period = budget.days(now) if budget else days_of("month", today)
            charged, live = self._state.accounting.accounts.get(name, Account()), accruing[name]
            found[name] = Spending(
                accruing=live.spent_in(period),
                today=charged.spent.get(today, 0) + live.spent.get(today, 0),
            )
        return found

    def bill_today(self, now: float) -> float:
        """Return the dollars that all workers and all traffic have cost since midnight UTC."""
        return spending.bill_today(self._state, now)

    def uncharged(self, now: float) -> Mapping[str, float]:
        """Return, by user with a budget, what work under way has cost beyond their `spent`."""
        return accounts.uncharged_by_user(self._state, now)

    def running_of_app(self, app: str) -> int:
        """Return how many of the app's attempts are running."""
        return self._state.accounting.usage.of(("apps", app)).containers

    def slowness(self, shape: Shape, host: Host) -> float:
        """Return the log of the factor by which such a job has been learned to be slower there."""
        history = self._state.estimates.apps.of(shape)
        return history.speeds.slowness(shape, host) if history else 0


def _awaited(submission: Submitted) -> set[int]:
    """Return the `id` of each job or array for which another job of the submission waits."""
    ends = list(accumulate(job.count for job in submission.jobs))  # Gates count an array's jobs.
    parents = (each for gate in submission.gates for each in gate if isinstance(each, int))
    return {id(submission.jobs[bisect_right(ends, parent)]) for parent in parents}


def ranks_that_ended_gang(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Return, of a job's attempts, the cause of each run of its gang that did not succeed."""
    return gangs.causes(attempts)
