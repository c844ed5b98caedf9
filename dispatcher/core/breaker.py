"""Counts failed boots per type and image, and pauses launches before they become a loop."""

from dispatcher.core.effects import ReadConsole
from dispatcher.core.state import State
from dispatcher.model.records import Worker
from dispatcher.model.states import Reason
from dispatcher.model.units import count
from dispatcher.planner.fit import misfits
from dispatcher.planner.limits import Block, image_scope

FIRST_PAUSE, LONGEST_PAUSE = 300.0, 3600.0


def booted(state: State, worker: Worker) -> None:
    """A boot that cannot run what it was for counts as failed, or it would repeat without end."""
    shape, pool = worker.launched_for, state.rules.pools[worker.pool]
    misfit = shape and next(misfits(shape, worker.hardware, pool, worker.offer), None)
    _report(state, worker, "unfit" if misfit else "ready")
    if misfit:
        _count_failure(state, worker, misfit.sentence("it"))
    else:
        scope = image_scope(worker.pool, worker.offer)
        state.refusals.failed_boots.pop(scope, None)
        state.refusals.blocks.pop(scope, None)


def boot_failed(state: State, worker: Worker, reason: Reason) -> None:
    assert worker.instance
    state.effects.append(ReadConsole(worker.pool, worker.id, worker.instance))
    _report(state, worker, reason.code)
    _count_failure(state, worker, reason.message)


def _report(state: State, worker: Worker, outcome: str) -> None:
    state.notice(
        "boot ended",
        "info" if outcome == "ready" else "warning",
        worker=worker.id,
        pool=worker.pool,
        outcome=outcome,
        seconds=state.now - worker.launched_at,
    )


def _count_failure(state: State, worker: Worker, why: str) -> None:
    scope = image_scope(worker.pool, worker.offer)
    if state.refusals.block(scope, state.now):
        return  # The rest of a batch fails for the same cause.
    state.refusals.failed_boots[scope] += 1
    failures = state.refusals.failed_boots[scope]
    if (excess := failures - state.rules.max_failed_boots) >= 0:
        pause = min(LONGEST_PAUSE, FIRST_PAUSE * (1 + excess))
        message = (
            f"{worker.type_name} failed {count(failures, 'boot')} in a row "
            f"(the last, {worker.id}: {why})"
        )
        state.refusals.blocks[scope] = Block(Reason("boot_failures", message), state.now + pause)
        state.notice("launches paused", "error", pool=worker.pool, reason=message, seconds=pause)
