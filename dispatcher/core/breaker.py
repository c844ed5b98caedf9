"""Counts failed boots by type and by image, and pauses launches before they become a loop."""

from dispatcher.core.effects import ReadConsole
from dispatcher.core.state import State
from dispatcher.model.records import Worker
from dispatcher.model.states import Reason
from dispatcher.model.units import count
from dispatcher.planner.fit import misfits
from dispatcher.planner.limits import Block, Scope, image_scope, type_scope

FIRST_PAUSE, LONGEST_PAUSE = 300.0, 3600.0


def booted(state: State, worker: Worker) -> None:
    """A boot that cannot run what it was for counts as failed, or it would repeat without end."""
    shape, pool = worker.launched_for, state.rules.pools[worker.pool]
    misfit = shape and next(misfits(shape, worker.hardware, pool, worker.offer), None)
    if not worker.owned:
        state.forecast.booted(worker.pool, state.now - worker.launched_at)
    _report(state, worker, "unfit" if misfit else "ready")
    proven = [image_scope(worker.pool, worker.offer)]
    if misfit:
        _count_failure(state, worker, type_scope(worker.pool, worker.offer), misfit.sentence("it"))
    else:
        proven.append(type_scope(worker.pool, worker.offer))
    for scope in proven:
        state.refusals.failed_boots.pop(scope, None)
        state.refusals.blocks.pop(scope, None)


def boot_failed(state: State, worker: Worker, reason: Reason) -> None:
    assert worker.instance
    state.effects.append(ReadConsole(worker.pool, worker.id, worker.instance))
    _report(state, worker, reason.code)
    _count_failure(state, worker, type_scope(worker.pool, worker.offer), reason.message)
    if reason.code != "gpu_fault":  # Else the image has booted, and its driver may suit others.
        _count_failure(state, worker, image_scope(worker.pool, worker.offer), reason.message)


def _report(state: State, worker: Worker, outcome: str) -> None:
    state.notice(
        "boot ended",
        "info" if outcome == "ready" else "warning",
        worker=worker.id,
        pool=worker.pool,
        outcome=outcome,
        seconds=state.now - worker.launched_at,
    )


def _count_failure(state: State, worker: Worker, scope: Scope, why: str) -> None:
    if state.refusals.block(scope, state.now):
        return  # The rest of a batch fails for the same cause.
    state.refusals.failed_boots[scope] += 1
    failures, of_type = state.refusals.failed_boots[scope], scope[0] == "type"
    if (excess := failures - state.rules.max_failed_boots) >= 0:
        # A type pauses for longer than its image, so that the next try is of another type.
        pause = min(LONGEST_PAUSE, FIRST_PAUSE * (1 + excess)) * (2 if of_type else 1)
        subject = worker.type_name if of_type else f"image {worker.offer.image}"
        message = (
            f"{subject} failed {count(failures, 'boot')} in a row (the last, {worker.id}: {why})"
        )
        state.refusals.blocks[scope] = Block(Reason("boot_failures", message), state.now + pause)
        state.notice("launches paused", "error", pool=worker.pool, reason=message, seconds=pause)
