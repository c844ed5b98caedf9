"""The core's interface: events go in with the time, and changes and effects come out."""

from itertools import islice

from dispatcher.core import (
    accounts,
    adoption,
    attempts,
    cancelling,
    commands,
    denials,
    dependencies,
    events,
    gpu_quarantine,
    idle,
    jobs,
    launches,
    liveness,
    measurements,
    pools,
    priorities,
    publishing,
    queued_workers,
    readiness,
    replicas,
    requeuing,
    restart,
    restore_holds,
    reuse,
    stopping,
    submissions,
    traffic,
    worker_health,
    workers,
)
from dispatcher.core.changes import Changes, Stored
from dispatcher.core.effects import Effect
from dispatcher.core.inputs import inputs_at
from dispatcher.core.queries import Queries
from dispatcher.core.state import State
from dispatcher.model.rules import Rules
from dispatcher.model.states import Reason
from dispatcher.planner import Changed

STEPS_AT_ONCE = 2000
"""How many steps of deferred work one call of `Core.work` does."""


class Core:
    """The state machine. Call `handle` for each event of a batch, and then `settle` once."""

    def __init__(self, stored: Stored, rules: Rules, now: float, clock_step: float = 0) -> None:
        """Rebuild the state from the store. Raise `Refused` if a worker's pool has left the rules.

        `clock_step` is how far the clock was set forward since these records were stored.
        """
        self.state = State(stored, rules, now)
        """The core's private state. Only simulations read it; all others use `queries`."""
        self.queries = Queries(self.state)
        restart.shift_times(self.state, stored, clock_step)
        restart.restore(self.state, stored)
        pools.configure(self.state, rules)
        for worker in self.state.workers.values():
            workers.connect(self.state, worker)
            pools.note_listing_need(self.state, worker)

    def handle(self, event: events.Event, now: float) -> object:
        """Process one event in full, and return the answer for its sender, or raise `Refused`."""
        answer = self.begin(event, now)
        while self.work():
            pass
        return answer

    def work(self) -> bool:
        """Do a little of the work that `begin` has deferred, and return whether there is more."""
        state = self.state
        if not state.deferred and state.jobs.ended:
            state.deferred.append(dependencies.propagate_ends(state))
        if state.deferred:
            steps_taken = sum(1 for _ in islice(state.deferred[0], STEPS_AT_ONCE))
            if steps_taken < STEPS_AT_ONCE:
                state.deferred.popleft()
        return bool(state.deferred or state.jobs.ended)

    def begin(self, event: events.Event, now: float) -> object:
        """Process an event as `handle` does, but defer its long work so as not to block.

        The caller must then call `work` until that returns False.
        """
        state = self.state
        state.now = now
        match event:
            case events.AttemptStarted() | events.AttemptEnded():  # Cases are tried in order.
                self._from_worker(event)
            case events.Submitted():
                return submissions.submit(state, event)
            case events.Cancelled():
                return cancelling.cancel(state, event.jobs, event.by, event.discard)
            case events.Requeued():
                return requeuing.requeue(state, event.jobs, event.by)
            case events.Released():
                return restore_holds.release(state, event.jobs)
            case events.Reprioritised():
                priorities.change(state, event.job, event.priority)
            case events.QueuedReprioritised():
                return priorities.change_queued(state, event.jobs, event.priority)
            case events.WorkerCommand():
                commands.command_worker(state, event)
            case events.PoolCommand():
                commands.command_pools(state, event)
            case events.Configured():
                right_sized_before = state.rules.right_sized_apps
                pools.configure(state, event.rules)
                state.deferred.append(denials.replace(state, event.denials))
                if event.rules.right_sized_apps != right_sized_before:
                    state.deferred.append(jobs.resize(state, list(state.containers.values())))
            case events.WindDown():
                cancelling.wind_down(state)
            case events.Tick():
                self._tick()
            case events.OffersListed():
                pools.offers_listed(state, event)
            case events.InstancesListed():
                pools.instances_listed(state, event)
            case events.Launched():
                launches.answered(state, event)
            case events.InstanceInherited():
                return adoption.adopt_instance(state, event)
            case events.AttemptInherited():
                return adoption.adopt_attempt(state, event)
            case events.ConsoleRead():
                state.changes.consoles[event.worker] = event.text
            case events.Resolved():
                reuse.resolved(state, event)
            case events.Published():
                publishing.published(state, event)
            case events.StorageFailed():
                publishing.storage_failed(state, event)
            case events.Delivered():
                reuse.delivered(state, event)
            case _:
                self._from_worker(event)
        return None

    def settle(self, now: float) -> tuple[Changes, list[Effect]]:
        """Plan, and return the changes and effects since the last call.

        The caller must commit the changes before it performs any effect.
        """
        state = self.state
        state.now = now
        accounts.review_if_new_day(state)
        while self._plan():
            while self.work():  # A job may have ended, and what waits for it is committed with it.
                pass
        pools.call_drivers(state)
        outbox = state.changes, state.effects
        state.changes, state.effects = Changes(), []
        return outbox

    def _plan(self) -> bool:
        """Make one plan and carry it out. Return True if an attempt ended as soon as it began.

        That attempt's capacity is then free again, which calls for another plan.
        """
        state = self.state
        state.estimates.refresh(state.now)
        state.provisioning.backoff.expire(state.now)
        changed = Changed(state.changes.workers.values(), state.accounting.usage.take_released())
        plan = state.planner.plan(inputs_at(state, state.now), changed)
        began = [attempts.begin(state, start) for start in plan.starts]
        for stop in plan.stops:
            stopping.stop(state, stop.attempt, stop.reason, stop.message)
        for drain in plan.drains:
            workers.drain(state, drain.worker, drain.reason)
        for termination in plan.terminations:
            workers.terminate(state, termination.worker, termination.reason)
        state.planner.applied(launches.begin(state, plan.launches))
        return not all(began)

    @property
    def wake_at(self) -> float:
        """The time at which `settle` may have something to do even if nothing happens."""
        return self.state.planner.wake_at

    @property
    def last_id(self) -> int:
        """The number of the latest id, which is committed so that none is given out twice."""
        return self.state.last_id

    def _from_worker(self, event: events.FromWorker) -> None:
        state = self.state
        worker = state.workers.get(event.worker)
        if worker is None or worker.state.leaving:
            return
        match event:
            case events.AttemptStarted():
                attempts.started(state, event)
            case events.AttemptEnded():
                workers.attempt_ended(state, worker, event)
            case events.HostKeyProved():
                workers.pin_host_key(state, worker, event.host_key)
            case events.BootFailed():
                workers.fail_boot(state, worker, Reason("boot_script", event.error))
            case events.LinkUp():
                workers.link_up(state, worker, event)
            case events.Measured():
                workers.measured_again(state, worker, event.hardware)
            case events.LinkDown():
                workers.link_down(state, worker, event.error)
            case events.Unfit():
                workers.drain(state, worker, event.reason)
            case events.PreemptionNotice():
                workers.preempt(state, worker)
            case events.AttemptOrigins():
                attempts.record_origins(state, worker, event)
            case events.AttemptUsage():
                attempts.record_usage(state, worker, event)
            case events.AttemptUploading():
                attempts.uploading(state, event)
            case events.AttemptIdle():
                idle.note_warning(state, worker, event)
            case events.AttemptGpuIdle():
                idle.note_gpu_flag(state, worker, event)
            case events.DataMoved():
                traffic.record(state, worker, event)
            case events.GpusRead():
                gpu_quarantine.apply_readings(state, worker, event)
                workers.drain_if_defective(state, worker)
            case events.Cached():
                worker.cached = event.cache_keys
                state.changes.workers[worker.id] = worker

    def _tick(self) -> None:
        state = self.state
        workers.give_expiry_notices(state)
        queued_workers.review(state)
        liveness.check_deadlines(state)
        launches.retry_due(state)
        readiness.measure_again(state)
        measurements.renew(state)
        worker_health.expire_bars(state)
        replicas.review(state)
        if state.now >= state.accounting.review_at:
            accounts.review_budgets(state)
        # Apps' histories are large and change with every job, so they are saved only at ticks.
        # A crash loses only the last few samples.
        apps, state.unsaved_apps = state.unsaved_apps, {}
        state.changes.apps |= {app: state.estimates.apps[app] for app in apps}
        kinds, state.sizing.unsaved = state.sizing.unsaved, {}
        state.changes.needs |= {kind: state.sizing.needs.get(kind) for kind in kinds}
        state.deferred.append(cancelling.fail_unplaceable(state))
