"""Keeps each pool in step with its config and with what its driver lists."""

from collections.abc import Sequence

from dispatcher.core import launches, workers
from dispatcher.core.effects import ListInstances, ListOffers, TerminateInstances
from dispatcher.core.events import InstancesListed, OffersListed
from dispatcher.core.jobs import Refused
from dispatcher.core.state import Launching, Poll, Pool, State
from dispatcher.model.records import Worker
from dispatcher.model.rules import Rules
from dispatcher.model.states import Reason, WorkerState
from dispatcher.model.units import count
from dispatcher.planner.blocks import Blocks
from drivers.contract import LAUNCH_TAG, STORE_TAG, DriverError, Instance, InstanceState

OFFERS_INTERVAL = 3600.0
CALM_INTERVAL = 15.0
BUSY_INTERVAL = 2.0
"""Between listings while an address or a termination is awaited."""
ERROR_INTERVAL = 10.0

_STAYING = (InstanceState.RUNNING, InstanceState.STOPPED)


def configure(state: State, rules: Rules) -> None:
    """Refuses rules under which we could no longer see, and so terminate, an instance of ours."""
    stranded = [
        worker
        for worker in state.workers.values()
        if worker.pool not in rules.pools or rules.pools[worker.pool].location != worker.location
    ]
    if at_risk := [worker for worker in stranded if worker.attempts or not worker.owned]:
        name = at_risk[0].pool
        raise Refused(
            f"pools.{name}: it still has {count(sum(w.pool == name for w in at_risk), 'worker')} "
            f"at {at_risk[0].location}; keep the pool as it was, with max_workers: 0, "
            "until `dispatcher workers` shows none"
        )
    for worker in stranded:
        workers.leave(state, worker, Reason("pool_removed", "its pool left the config"))
        workers.forget(state, worker, worker.reason)
    state.launches = {t: each for t, each in state.launches.items() if _is_live(state, each, rules)}
    state.pools = {name: _carry_over(state, name, rules) for name in rules.pools}
    state.rules = rules
    # The operator may just have mended whatever was in the way.
    state.blocks = Blocks()
    state.failed_boots.clear()
    state.rebuild_menu()
    for name, pool in rules.pools.items():
        staying = [w for w in state.workers.values() if w.pool == name and not w.state.leaving]
        staying.sort(key=lambda worker: -len(worker.attempts))
        for worker in staying[pool.max_workers :]:
            workers.drain(state, worker, f"max_workers is {pool.max_workers}")


def _is_live(state: State, launching: Launching, rules: Rules) -> bool:
    launching.workers = [worker for worker in launching.workers if worker.id in state.workers]
    if launching.launch.pool not in rules.pools:
        state.changes.launches[launching.launch.token] = None
    return launching.launch.pool in rules.pools


def _carry_over(state: State, name: str, rules: Rules) -> Pool:
    """Offers are always listed anew. They stand in meanwhile if the types are the same."""
    old, new = state.rules.pools.get(name), rules.pools[name]
    if old is None or old.location != new.location:
        return Pool()
    pool = state.pools[name]
    pool.offers_poll = Poll()
    if old.instance_types != new.instance_types:
        pool.offers = None
    return pool


def call_drivers(state: State) -> None:
    """Asks for the terminations that have built up, a call a pool, and for listings now due."""
    for name, instances in state.doomed.items():
        if instances:
            state.effects.append(TerminateInstances(name, list(dict.fromkeys(instances))))
    state.doomed.clear()
    changing = {
        worker.pool
        for worker in state.workers.values()
        if worker.state is WorkerState.TERMINATING
        or (worker.state is WorkerState.BOOTING and not worker.endpoint)
    }
    for name, pool in state.pools.items():
        if _ask(state, pool.offers_poll, OFFERS_INTERVAL):
            state.effects.append(ListOffers(name, state.now))
        if _ask(state, pool.instances_poll, BUSY_INTERVAL if name in changing else CALM_INTERVAL):
            state.effects.append(ListInstances(name, state.now))


def _ask(state: State, poll: Poll, interval: float) -> bool:
    wait = ERROR_INTERVAL if poll.error else interval
    if poll.asked_at is not None or (
        poll.replied_at is not None and state.now < poll.replied_at + wait
    ):
        return False
    poll.asked_at = state.now
    return True


def _take_reply(state: State, poll: Poll, event: OffersListed | InstancesListed) -> bool:
    """Whether the reply is to the current question."""
    if poll.asked_at != event.asked_at:
        return False
    poll.asked_at, poll.replied_at = None, state.now
    error = str(event.result) if isinstance(event.result, DriverError) else None
    if error and error != poll.error:
        state.notice("pool not answering", "error", pool=event.pool, error=error)
    poll.error = error
    poll.answered = poll.answered or not error
    poll.steady_since = None if error else poll.steady_since or state.now
    return True


def offers_listed(state: State, event: OffersListed) -> None:
    pool = state.pools.get(event.pool)
    if not pool or not _take_reply(state, pool.offers_poll, event):
        return
    if not isinstance(event.result, DriverError):
        pool.offers = event.result
        state.rebuild_menu()
        offered = {offer.instance_type.name for offer in pool.offers}
        for worker in state.workers.values():
            if worker.pool == event.pool and worker.type_name not in offered:
                workers.drain(state, worker, "its instance type is no longer offered")


def instances_listed(state: State, event: InstancesListed) -> None:
    pool = state.pools.get(event.pool)
    if not pool or not _take_reply(state, pool.instances_poll, event):
        return
    if isinstance(event.result, DriverError):
        return
    unclaimed = {instance.id: instance for instance in event.result}
    for worker in [w for w in state.workers.values() if w.pool == event.pool and w.instance]:
        instance = unclaimed.pop(worker.instance or "", None)
        _follow(state, worker, instance, event.asked_at)
        if instance and instance.state in _STAYING and worker.state.leaving:
            state.doomed[event.pool].append(instance.id)
    live = [each for each in unclaimed.values() if each.state in _STAYING]
    state.doomed[event.pool] += _sort_unclaimed(state, event.pool, live)


def _follow(state: State, worker: Worker, instance: Instance | None, asked_at: float) -> None:
    if (
        instance is None
        and asked_at <= worker.bound_at + state.rules.pools[worker.pool].listing_delay
    ):
        return  # Too new to be listed for certain.
    if instance and instance.state is InstanceState.RUNNING:
        if instance.endpoint and instance.endpoint != worker.endpoint:
            worker.endpoint = instance.endpoint
            state.changes.workers[worker.id] = worker
            workers.connect(state, worker)
        return
    if not worker.state.leaving:
        reason = Reason("disappeared", "its instance was stopped or terminated from outside")
        if worker.state is WorkerState.BOOTING:
            workers.note_failed_boot(state, worker, reason)
        workers.leave(state, worker, reason)
    if instance is None or instance.state is InstanceState.TERMINATED:
        workers.forget(state, worker, worker.reason)


def _sort_unclaimed(state: State, name: str, instances: Sequence[Instance]) -> list[str]:
    """Binds those of launches in flight, reports other stores', and returns our own orphans."""
    pool = state.pools[name]
    strangers, orphans = set(), []
    for instance in instances:
        launching = state.launches.get(instance.tags.get(LAUNCH_TAG, ""))
        if instance.tags.get(STORE_TAG) != state.store_id:
            strangers.add(instance.id)
        elif not launching or not launches.bind(state, launching, instance):
            orphans.append(instance.id)
    if new := sorted(strangers - pool.strangers):
        state.notice("instances of another store left alone", "warning", pool=name, instances=new)
    if new := sorted(set(orphans) - pool.orphans):
        state.notice("terminating orphaned instances", "warning", pool=name, instances=new)
    pool.strangers, pool.orphans = frozenset(strangers), frozenset(orphans)
    return orphans
