"""Checks the promises of docs/internals/architecture.md, by comparing commits with the facts."""

import copy
from collections import Counter

import pytest

from dispatcher.model.shape import WHOLE_GPU
from dispatcher.model.states import JobState, Outcome, WorkerState
from dispatcher.planner.offers.feasibility import gpu_fits
from drivers import contract
from tests.simulation.ledger import Ledger
from tests.simulation.planner_properties import check_indexes
from tests.simulation.stops import Stops
from tests.simulation.sweeps import Sweeps, jobs_of
from tests.support.oracle import check_nothing_is_overlooked

_COMMITTED = (
    "jobs attempts bindings outputs containers _latest _leaving _primary_jobs _priorities ledger"
)


class Promises:
    """The invariant checker. A failure's message starts with the number of the broken promise."""

    def __init__(self, sim):
        self._sim = sim
        self.jobs = {}
        """The committed state of each accepted job."""
        self.attempts = {}
        """A copy of each attempt, as last committed."""
        self.forgotten = set()
        """Attempts of which a machine has lost all trace."""
        self.restored = False
        self.keys, self.bindings, self.outputs, self.containers = {}, {}, {}, {}
        """The committed records. Each container has its reuse key and its state."""
        self.cancelled, self.uploaded_for, self.outputs_deleted_at = set(), {}, None
        self._latest = {}
        self._primary_jobs, self._priorities, self._spot = {}, {}, {}
        self._shapes, self._first_users, self._made_apart = {}, {}, {}
        self._executed = set()
        self._real_outcomes = {}
        self._leaving = set()
        self._workers = set()
        self.ledger = Ledger()
        self.sweeps = Sweeps()
        self.stops = Stops()

    def back_up(self):
        self._backup = {name: copy.copy(getattr(self, name)) for name in _COMMITTED.split()}

    def restore(self):
        """Go back to the backup. What was committed since is lost by design."""
        vars(self).update(self._backup)
        self.forgotten |= self._executed | set(self.attempts)
        self.restored = True
        self._priorities = dict.fromkeys(self._priorities, 0)  # They are held.

    def committed(self, changes, core):
        for submission in changes.submissions:
            self.jobs |= dict.fromkeys(submission.jobs, JobState.QUEUED)
            self.bindings |= zip(submission.jobs, submission.containers, strict=True)
            for id, job, parents in jobs_of(submission):
                self.sweeps.accepted(id, job, parents)
                self.keys[id], self._spot[id] = job.name, job.shape.spot
                self._priorities[id] = job.priority
        self.bindings |= changes.bindings
        for container in changes.containers.values():
            self._container_changed(container)
        self.outputs |= {job: files[0].sha256 for job, files in changes.outputs.items()}
        self.ledger.record(changes, core.state.now)
        if not self.restored:
            self.stops.committed(changes, self.attempts, core.state)
        for attempt in changes.attempts.values():
            if attempt.id not in self.attempts and not (attempt.outcome or self.restored):
                self.ledger.check_start(attempt, core.state)
            self._attempt_changed(attempt, changes)
        for job, status in changes.jobs.items():
            assert not self.jobs[job].final, "1: a job changed after its final state"
            self.jobs[job], self._priorities[job] = status.state, status.priority
        for job, status in changes.jobs.items():
            self._job_changed(job, status.state)
        for container in changes.containers.values():
            if container.state is JobState.SUCCEEDED and container.shape.replicas:
                self._check_vote(container)
            elif container.state is JobState.SUCCEEDED and container.shape.nodes == 1:
                real = self._real_outcomes.get(self._latest[container.id])
                assert real is Outcome.SUCCEEDED, "3: the result is not that of the wanted attempt"
        for worker in changes.workers.values():
            self._worker_changed(worker, core.state)
        self._check_state(core)
        if self._sim.is_watched:
            check_nothing_is_overlooked(core, core.state.now)
            if changes:
                check_indexes(core)
                self._check_reasons(core)

    def _check_vote(self, container):
        own = (a for a in self.attempts.values() if a.container == container.id)
        agreed = [
            a
            for a in own
            if a.digest and a.phase == "ended" and a.outcome is Outcome.SUCCEEDED and not a.outvoted
        ]
        right = [a for a in agreed if a.digest == "right"]
        assert len({a.worker for a in right}) >= container.shape.replicas.quorum, (
            "replicas: no quorum"
        )
        assert len({a.variant for a in right}) == 1, "replicas: they differ in variant"

    def _container_changed(self, container):
        key = container.sharing and container.sharing.key
        if (
            key
            and container.id not in self.containers
            and not (self.outputs_deleted_at or self.restored)
        ):
            assert not self._sim.storage.intact_success(key), "reuse: a success was overlooked"
        self.containers[container.id] = key, container.state
        self._primary_jobs[container.id] = container.primary_job
        self._first_users.setdefault(container.id, container.shape.user)

    def _job_changed(self, job, state):
        if state is JobState.CANCELLED and not self.sweeps.has_lost_a_dependency(job, self.jobs):
            assert job in self.cancelled, "1: nobody cancelled it"
        if state is JobState.SUCCEEDED and self.keys[job]:
            maker = self.outputs.get(job)
            assert maker, "1: it succeeded before its outputs were published"
            assert maker == self._latest[self.bindings[job]], "3: its outputs are another attempt's"
            assert self._real_outcomes[maker] is Outcome.SUCCEEDED, "reuse: a failure was reused"

    def transfers_of(self, run):
        """Return how many files the run has uploaded, and whether a transfer failed."""
        if not self.containers.get(run.start.container, [None])[0]:
            return 0, False
        self.uploaded_for.setdefault(run.start.attempt, self._primary_jobs[run.start.container])
        toss = sum(run.start.attempt.encode()) % 3
        uploads = run.outcome is Outcome.SUCCEEDED or (run.outcome is Outcome.FAILED and toss == 1)
        return int(uploads), run.outcome is Outcome.FAILED and toss == 2

    def has_saved(self, run):
        """Return whether the run has saved a checkpoint, or None if its job has none."""
        shape = self._shapes[run.start.attempt]
        stops_well = run.outcome in (Outcome.CANCELLED, Outcome.PREEMPTED)
        return stops_well if shape.checkpoint_interval else None

    def output_written(self, job, attempt):
        winner = self.attempts[attempt]
        assert winner.outcome and self._latest[winner.container] == attempt, (
            "3: it is not the winner"
        )
        assert self.containers[winner.container][0] == self.keys[job], "reuse: it is not identical"

    def _check_sharing(self, state):
        kinds = Counter()
        for container in (each for each in state.containers.values() if each.sharing):
            assert {self.bindings[job] for job in container.jobs} == {container.id}
            highest = max(self._priorities[job] for job in container.jobs)
            assert container.priority == highest, "reuse: it lacks its jobs' highest priority"
            for job in container.jobs:
                assert self._spot[job] in ("prefer", container.shape.spot), "reuse: spot policy"
            # A job that others' URLs have failed twice gets a container of its own.
            first_job = next(iter(container.jobs.values()), None)
            is_apart = bool(first_job and first_job.shared_failures >= 2)
            if container.shape.array_limit:  # Not every job may join such a container.
                self._made_apart[container.id] = True
            if self._made_apart.setdefault(container.id, is_apart):
                continue
            if container.id not in state.jobs.publishing and container.shape.spot != "prefer":
                # No job joins a container that waits on another user's budget or limits.
                kinds[
                    container.sharing.key, container.shape.spot, self._first_users[container.id]
                ] += 1
        assert max(kinds.values(), default=1) == 1, "reuse: identical jobs run side by side"

    def _attempt_changed(self, attempt, changes):
        earlier = self.attempts.get(attempt.id)
        published = (
            earlier and earlier.phase in ("vote", "publish") and earlier.outcome is attempt.outcome
        )
        assert published or not (earlier and earlier.outcome), "1: a committed result changed"
        if not earlier:
            is_alone = not attempt.shape.replicas and attempt.shape.nodes == 1
            if (previous := self._latest.get(attempt.container)) and is_alone:
                outcome = changes.attempts.get(previous, self.attempts[previous]).outcome
                assert outcome not in (None, Outcome.SUCCEEDED), "1: it runs again without cause"
            self._latest[attempt.container] = attempt.id
            self._shapes[attempt.id] = attempt.shape
        self.attempts[attempt.id] = copy.copy(attempt)
        is_new_fault = attempt.outcome and attempt.outcome.fault and not published
        if is_new_fault and attempt.id not in self.forgotten:
            machine = self._sim.cloud.rentals[changes.workers[attempt.worker].instance].machine
            assert machine.troubled or _would_start_too_late(attempt), (
                "6: an attempt was given up on a machine that was fine"
            )

    def _worker_changed(self, worker, state):
        if worker.id not in self._workers and not worker.adopted:
            self._workers.add(worker.id)
            pool = state.rules.pools[worker.pool]
            assert sum(w.pool == pool.name for w in state.workers.values()) <= pool.max_workers
            total = sum(w.offer.price for w in state.workers.values())
            assert not worker.offer.price or total <= (state.rules.max_hourly_cost or total) + 1e-6
        assert worker.state.leaving or worker.id not in self._leaving, "5: a termination was undone"
        if worker.state.leaving:
            self._leaving.add(worker.id)
        if worker.state is WorkerState.GONE and worker.instance:
            rental = self._sim.cloud.rentals[worker.instance]
            assert rental.ended, "5: an instance is recorded as gone, and is not"
            self._check_bill(worker, rental)

    def _check_bill(self, worker, rental):
        costs = worker.costs(worker.since)
        bill = self.ledger.bill(worker.id, worker.launched_at, worker.since)
        jobs = sum(a.cost for a in self.attempts.values() if a.worker == worker.id)
        assert jobs + costs["boot"] + costs["idle"] == pytest.approx(bill, abs=1e-9), "8"
        self.ledger.check_charges(worker, self.attempts.values())
        if not worker.adopted:
            assert bill >= self.ledger.bill(worker.id, rental.born, rental.ended) - 1e-9, "8"

    def _check_state(self, core):
        state = core.state
        for worker in state.workers.values():
            if worker.attempts:
                self._check_capacity(
                    worker.hardware, [(a.shape, a.gpus) for a in worker.attempts.values()]
                )
        alone = (each for each in state.attempts.values() if not each.shape.replicas)
        tries = Counter((each.container, each.rank) for each in alone)
        if not self.restored:
            self._check_limits(state)
            self.sweeps.check_limits(state)
        assert max(tries.values(), default=1) == 1, "3: a container has two attempts"
        open_jobs = {job for job, job_state in self.jobs.items() if not job_state.final}
        known = [*state.jobs.container_of, *state.jobs.unbound, *state.jobs.deliveries]
        assert sorted(open_jobs) == sorted(known), "1: the core and the store disagree"
        self._check_sharing(state)
        self.sweeps.check_order(self.jobs, state)

    @staticmethod
    def _check_limits(state):
        for app, limits in state.rules.app_limits.items():
            shapes = [a.shape for a in state.attempts.values() if a.shape.app == app]
            assert len(shapes) <= limits.containers, "an app is over its limit"
            assert sum(shape.gpu_share for shape in shapes) <= limits.gpus * WHOLE_GPU
        for name, user in state.rules.users.items():
            if not user.limits:
                continue
            shapes = [a.shape for a in state.attempts.values() if a.shape.user == name]
            amounts = {
                "containers": len(shapes),
                "cpus": sum(shape.millicpus for shape in shapes) / 1000,
                "gpus": sum(shape.gpu_share for shape in shapes) / WHOLE_GPU,
            }
            for key, has in amounts.items():
                assert has <= (getattr(user.limits, key) or has), "a user is over a limit"

    @staticmethod
    def _check_reasons(core):
        reasons = core.queries.reasons(core.state.now)
        for container in core.state.containers.values():
            if container.in_queue:
                assert reasons.of_container(container).message.strip("."), (
                    "7: it waits without a reason"
                )

    @staticmethod
    def _check_capacity(hardware, uses):
        assert sum(shape.millicpus for shape, _ in uses) <= hardware.millicpus, "2: CPUs"
        assert sum(shape.memory for shape, _ in uses) <= hardware.usable_memory, "2: memory"
        shares = Counter()
        for shape, gpus in uses:
            assert len(set(gpus)) == shape.gpu_count, "2: GPUs"
            shares.update(dict.fromkeys(gpus, shape.gpu and shape.gpu.share))
        assert max(shares.values(), default=0) <= WHOLE_GPU, "2: GPUs"

    def execution_began(self, machine, run):
        id, shape = run.start.attempt, self._shapes[run.start.attempt]
        assert id not in self._executed - self.forgotten, "1: an attempt was started twice"
        self._executed.add(id)
        if not (self.restored or shape.replicas or shape.nodes > 1):
            self.stops.execution_began(machine, run)
        uses = [(self._shapes[r.start.attempt], r.start.gpus) for r in machine.running]
        self._check_capacity(machine.hardware, uses)
        devices = {gpu.uuid: gpu for gpu in machine.hardware.gpus}
        for uuid in run.start.gpus:
            assert uuid in machine.passed_gpus, "4: the device was never measured as healthy"
            gpu = devices[uuid]
            assert gpu.fault or gpu_fits(shape.gpu, gpu, machine.hardware), (
                "4: it is the wrong device"
            )

    def real_outcome(self, attempt):
        return self._real_outcomes.get(attempt)

    def execution_ended(self, run):
        self._real_outcomes[run.start.attempt] = run.outcome

    def termination_asked(self, rental):
        assert rental.tags.get(contract.STORE_TAG) == self._sim.store_id, "5: it is not ours"
        wanted = [run for run in rental.machine.running if run.start.attempt in self.attempts]
        unended = [run for run in wanted if not self.attempts[run.start.attempt].outcome]
        # A lab machine outlives its instance, and a call may outlive the store that made it.
        if rental.pool != "lab" and not self.restored:
            assert not (unended and rental.machine.on), "5: an instance in use was terminated"


def _would_start_too_late(attempt):
    """Return whether the attempt never started, and would now miss its deadline if sent again."""
    if attempt.started_at is not None or attempt.shape.deadline is None or attempt.late:
        return False
    return attempt.ended_at + (attempt.projected or 0) > attempt.shape.deadline
