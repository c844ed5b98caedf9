"""At a limit, picks idle workers of the wrong type to go, before lower priorities can use them."""

from collections.abc import Collection, Iterable, Sequence

from dispatcher.model.records import Worker
from dispatcher.model.shape import Shape
from dispatcher.model.states import Reason, WorkerState
from dispatcher.planner.limits import Load, quota_scope
from dispatcher.planner.menu import Choice
from dispatcher.planner.room import copies
from dispatcher.planner.situation import Situation
from drivers.contract import Offer, Tenure


def make_way(
    situation: Situation,
    load: Load,
    stuck: Iterable[tuple[Shape, int]],
    idle: Collection[Worker],
    retiring: Collection[Worker],
) -> dict[Worker, Reason]:
    """`stuck` counts containers by shape. What is freed for them is added to `load`, to keep it.

    No worker goes unless that lets a launch through.
    """
    leaving = [w for w in situation.workers if w.state.leaving or w in retiring]
    going: dict[Worker, Reason] = {}
    if not leaving and not idle:
        return going
    for shape, waiting in stuck:
        unserved = waiting
        for choice in situation.menu.eligible(shape):
            while unserved > 0 and choice.tenure is not Tenure.OWNED:
                spare = [worker for worker in idle if worker not in going]
                found = _clear_path(situation, choice, load.without([*leaving, *going]), spare)
                if not found:
                    break
                going |= found[1]
                load.add(choice.pool.name, found[0], WorkerState.READY)
                unserved -= copies(shape, choice.hardware)
    return going


def _clear_path(
    situation: Situation, choice: Choice, load: Load, idle: Sequence[Worker]
) -> tuple[Offer, dict[Worker, Reason]] | None:
    going: dict[Worker, Reason] = {}
    while isinstance(obstacle := situation.offer(choice, load.without(going)), Reason):
        useful = [w for w in idle if w not in going and _relieves(w, obstacle.code, choice)]
        if not useful:
            return None
        message = f"waiting jobs need a {choice.name}, and there was no room under {obstacle.code}"
        going[max(useful, key=lambda worker: worker.offer.price)] = Reason("making_way", message)
    return obstacle, going


def _relieves(worker: Worker, limit: str, choice: Choice) -> bool:
    pool = choice.pool.name
    match limit:
        case "max_workers":
            return worker.pool == pool
        case "max_hourly_cost":
            return worker.offer.price > 0
        case "quota":
            return quota_scope(worker.pool, worker.offer) == quota_scope(pool, choice.offers[0])
    return False
