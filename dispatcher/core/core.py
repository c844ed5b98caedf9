"""The core's face: events go in with the time, and changes and effects come out."""

from dispatcher.core import (
    attempts,
    commands,
    events,
    jobs,
    launches,
    measurements,
    pools,
    silence,
    workers,
)
from dispatcher.core.changes import Changes, Stored
from dispatcher.core.effects import Effect
from dispatcher.core.state import Launching, State
from dispatcher.model.rules import Rules
from dispatcher.model.shape import Shape
from dispatcher.model.states import JobState, Reason, WorkerState
from dispatcher.planner.plan import Plan, make_plan
from dispatcher.planner.why import Explainer


class Core:
    """Call `handle` for each event of a batch, then `settle` once."""

    def __init__(self, stored: Stored, rules: Rules, now: float) -> None:
        """Raises `Refused` if the rules would strand a stored worker."""
        self.state = State(stored, rules, now)
        self._plan = Plan()
        self._unplaceable_since: dict[Shape, float] = {}
        _restore(self.state, stored)
        pools.configure(self.state, rules)
        for worker in self.state.workers.values():
            workers.connect(self.state, worker)

    def handle(self, event: events.Event, now: float) -> object:
        """Returns the answer for whoever sent the event, or raises `Refused`."""
        state = self.state
        state.now = now
        match event:
            case events.Submitted():
                return jobs.submit(state, event)
            case events.Cancelled():
                return sum(jobs.cancel(state, job) for job in event.jobs)
            case events.Reprioritised():
                jobs.reprioritise(state, event.job, event.priority)
            case events.WorkerCommand():
                commands.command_worker(state, event)
            case events.PoolCommand():
                commands.command_pools(state, event)
            case events.Configured():
                pools.configure(state, event.rules)
            case events.WindDown():
                self._wind_down()
            case events.Tick():
                self._tick()
            case events.OffersListed():
                pools.offers_listed(state, event)
            case events.InstancesListed():
                pools.instances_listed(state, event)
            case events.Launched():
                launches.answered(state, event)
            case events.ConsoleRead():
                state.changes.consoles[event.worker] = event.text
            case _:
                self._from_worker(event)
        return None

    def settle(self, now: float) -> tuple[Changes, list[Effect]]:
        """Plans, and hands over all that has built up. Commit the changes before any effect."""
        state = self.state
        state.now = now
        self._plan = plan = make_plan(state.situation(now))
        for start in plan.starts:
            attempts.begin(state, start)
        for worker, reason in plan.retirements.items():
            workers.terminate(state, worker, reason)
        launches.begin(state, plan.launches)
        self._fail_unplaceable(plan)
        pools.call_drivers(state)
        outbox = state.changes, state.effects
        state.changes, state.effects = Changes(), []
        return outbox

    def explainer(self, now: float) -> Explainer:
        return Explainer(self.state.situation(now), self._plan)

    def knows_its_machines(self) -> bool:
        """Whether each of our own machines has been measured, or tried without success."""
        state = self.state
        for name, pool in state.pools.items():
            polls = (pool.offers_poll, pool.instances_poll)
            if not state.rules.pools[name].cloud and None in (p.replied_at for p in polls):
                return False
        return not any(
            worker.owned
            and (worker.state.starting or worker.state is WorkerState.UNREACHABLE)
            and not (worker.reason and worker.reason.code == "no_contact")
            for worker in state.workers.values()
        )

    def _from_worker(self, event: events.FromWorker) -> None:
        state = self.state
        worker = state.workers.get(event.worker)
        if worker is None or worker.state.leaving:
            return
        match event:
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
            case events.PreemptionNotice():
                workers.preempt(state, worker)
            case events.AttemptStarted():
                attempts.started(state, event)
            case events.AttemptEnded():
                attempts.ended(state, worker, event)
                workers.drain_if_useless(state, worker)

    def _tick(self) -> None:
        silence.check_deadlines(self.state)
        launches.retry_due(self.state)
        measurements.renew(self.state)

    def _wind_down(self) -> None:
        state = self.state
        state.winding_down = True
        for job in list(state.container_of):
            jobs.cancel(state, job)
        for worker in state.workers.values():
            workers.drain(state, worker, Reason("stopping", "the dispatcher is stopping"))

    def _fail_unplaceable(self, plan: Plan) -> None:
        state = self.state
        self._unplaceable_since = {
            shape: self._unplaceable_since.get(shape, state.now) for shape in plan.unplaceable
        }
        for shape, since in self._unplaceable_since.items():
            if state.now >= since + state.rules.unplaceable_timeout:
                reason = Reason("unplaceable", state.menu.refusal(shape))
                for container in reversed(state.queue.by_shape[shape].copy()):
                    if container not in plan.awaiting and not container.displaced:
                        jobs.finish(state, container, JobState.FAILED, reason)


def _restore(state: State, stored: Stored) -> None:
    """Nothing is known of any worker yet, and no time spent stopped counts against one."""
    state.measurements = {measurement.key: measurement for measurement in stored.measurements}
    state.spent.update(stored.spent)
    for launch in stored.launches:
        state.launches[launch.token] = Launching(launch, [], retry_at=state.now)
    for worker in stored.workers:
        state.workers[worker.id] = worker
        worker.since = worker.idle_since = state.now
        if worker.state is WorkerState.LAUNCHING:
            state.launches[worker.launch].workers.append(worker)
        elif worker.state is WorkerState.READY:
            worker.state = WorkerState.UNREACHABLE
            worker.reason = Reason("reconnecting", "the dispatcher has just started")
    for container in stored.containers:
        jobs.admit(state, container)
    for attempt in stored.attempts:
        state.attempts[attempt.id] = state.workers[attempt.worker].attempts[attempt.id] = attempt
        if wanted_by := state.containers.get(attempt.container):
            wanted_by.attempt = attempt
