"""The lives of workers: boot, contact, silence and termination."""

from dispatcher.core import attempts, measurements
from dispatcher.core.effects import Connect, Disconnect
from dispatcher.core.events import LinkUp
from dispatcher.core.state import State
from dispatcher.model.records import Worker
from dispatcher.model.states import Outcome, Reason, WorkerMode, WorkerState
from dispatcher.model.units import format_duration
from dispatcher.planner.blocks import image_scope
from dispatcher.planner.fit import misfits

GIVE_UP_AFTER = 600.0
"""Of silence, from a worker whose pool's driver still answers."""

FAILED_BOOTS_ALLOWED = 3
"""In a row, per type and image, before launches pause."""

FIRST_PAUSE, LONGEST_PAUSE = 300.0, 3600.0


def enter(state: State, worker: Worker, new: WorkerState, reason: Reason | None = None) -> None:
    worker.state, worker.since, worker.reason = new, state.now, reason
    state.changes.workers[worker.id] = worker
    state.notice(
        f"worker {new}",
        "warning" if new is WorkerState.UNREACHABLE else "info",
        worker=worker.id,
        pool=worker.pool,
        instance_type=worker.type_name,
        instance=worker.instance,
        reason=reason and reason.message,
    )


def connect(state: State, worker: Worker) -> None:
    if worker.endpoint and not worker.state.leaving:
        state.effects.append(
            Connect(worker.id, worker.endpoint, worker.offer, worker.launch, worker.host_key)
        )


def pin_host_key(state: State, worker: Worker, host_key: str) -> None:
    worker.host_key = worker.host_key or host_key
    state.changes.workers[worker.id] = worker


def link_up(state: State, worker: Worker, event: LinkUp) -> None:
    first_contact = worker.ready_at is None
    measurements.accept(state, worker, event.hardware)
    hardware = worker.hardware
    if first_contact and worker.offer.instance_type.gpu and not hardware.healthy_gpus:
        fail_boot(state, worker, Reason("gpu_fault", "; ".join(hardware.gpu_faults)))
        return
    worker.idle_since = state.now
    enter(state, worker, WorkerState.READY)
    attempts.reconcile(state, worker, event.attempts)
    if first_contact:
        worker.ready_at = state.now
        _judge_boot(state, worker)


def link_down(state: State, worker: Worker, error: str) -> None:
    reason = Reason("no_contact", error)
    if worker.state is WorkerState.READY:
        enter(state, worker, WorkerState.UNREACHABLE, reason)
    elif worker.reason != reason:
        worker.reason = reason
        state.changes.workers[worker.id] = worker


def _judge_boot(state: State, worker: Worker) -> None:
    """A boot that cannot run what it was for counts as failed, or it would repeat without end."""
    shape, pool = worker.launched_for, state.rules.pools[worker.pool]
    misfit = shape and next(misfits(shape, worker.hardware, pool, worker.offer.tenure), None)
    _report_boot(state, worker, "unfit" if misfit else "ready")
    if misfit:
        _count_failed_boot(state, worker, misfit.sentence("it"))
    else:
        scope = image_scope(worker.pool, worker.offer)
        state.failed_boots.pop(scope, None)
        state.blocks.lift(scope)


def fail_boot(state: State, worker: Worker, reason: Reason) -> None:
    note_failed_boot(state, worker, reason)
    terminate(state, worker, reason)


def note_failed_boot(state: State, worker: Worker, reason: Reason) -> None:
    _report_boot(state, worker, reason.code)
    _count_failed_boot(state, worker, reason.message)


def _report_boot(state: State, worker: Worker, outcome: str) -> None:
    state.notice(
        "boot ended",
        "info" if outcome == "ready" else "warning",
        worker=worker.id,
        pool=worker.pool,
        outcome=outcome,
        seconds=state.now - worker.launched_at,
    )


def _count_failed_boot(state: State, worker: Worker, why: str) -> None:
    scope = image_scope(worker.pool, worker.offer)
    state.failed_boots[scope] += 1
    failures = state.failed_boots[scope]
    if failures >= FAILED_BOOTS_ALLOWED:
        pause = min(LONGEST_PAUSE, FIRST_PAUSE * (1 + failures - FAILED_BOOTS_ALLOWED))
        message = f"{worker.type_name} failed {failures} boots in a row (the last: {why})"
        state.blocks.add(scope, Reason("boot_failures", message), state.now + pause)
        state.notice("launches paused", "error", pool=worker.pool, reason=message, seconds=pause)


def check_deadlines(state: State, worker: Worker) -> None:
    # While the driver cannot be reached either, the trouble may well be on our side.
    steady_since = state.pools[worker.pool].instances_poll.steady_since
    if steady_since is None:
        return
    waited = state.now - max(worker.since, steady_since)
    last_error = f" ({worker.reason.message})" if worker.reason else ""
    boot_timeout = state.rules.pools[worker.pool].boot_timeout
    if worker.state is WorkerState.BOOTING and not worker.owned and waited > boot_timeout:
        message = f"no contact within the boot_timeout of {format_duration(boot_timeout)}"
        fail_boot(state, worker, Reason("timeout", message + last_error))
    elif worker.state is WorkerState.UNREACHABLE and waited > GIVE_UP_AFTER:
        message = f"no contact for {format_duration(GIVE_UP_AFTER)}"
        terminate(state, worker, Reason("unreachable", message + last_error))


def drain(state: State, worker: Worker, why: str) -> None:
    if worker.mode is not WorkerMode.DRAIN and not worker.state.leaving:
        worker.mode = WorkerMode.DRAIN
        state.changes.workers[worker.id] = worker
        state.notice("worker draining", worker=worker.id, reason=why)


def terminate(state: State, worker: Worker, reason: Reason) -> None:
    """This is never taken back. It is asked again at each listing that still shows the instance."""
    assert worker.instance
    leave(state, worker, reason)
    state.doomed[worker.pool].append(worker.instance)


def leave(state: State, worker: Worker, reason: Reason) -> None:
    for attempt in list(worker.attempts.values()):
        message = f"Worker {worker.id} was given up: {reason.message}."
        attempts.end(state, attempt, Outcome.LOST, message)
    state.effects.append(Disconnect(worker.id))
    enter(state, worker, WorkerState.TERMINATING, reason)


def forget(state: State, worker: Worker, reason: Reason | None) -> None:
    """Its instance is confirmed gone, or never came to be."""
    enter(state, worker, WorkerState.GONE, reason)
    del state.workers[worker.id]
    for use, cost in worker.costs(state.now).items():
        state.spent[worker.pool, use] += cost
