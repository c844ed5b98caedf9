"""Decides when a worker that does not answer is given up. The trouble may be on our side.

Time counts against a worker only while there is evidence that our own network works.
"""

from collections.abc import Sequence

from dispatcher.core import workers
from dispatcher.core.state import State
from dispatcher.model.records import Worker
from dispatcher.model.states import Reason, WorkerMode, WorkerState
from dispatcher.model.units import format_duration
from drivers.contract import SshEndpoint

FRESH_FOR = 60.0
"""A listing is evidence for so long. A longer gap between ticks means that we were suspended."""


def check_deadlines(state: State) -> None:
    elapsed = min(FRESH_FOR, max(0, state.now - state.ticked_at))
    state.ticked_at = state.now
    members: dict[str, list[Worker]] = {name: [] for name in state.pools}
    for worker in state.workers.values():
        members[worker.pool].append(worker)
    connected = _something_answers(state)
    for name, pool in state.pools.items():
        _judge_network(state, name, members[name])
        if not _is_listed(state, name):
            continue
        for worker in members[name]:
            remote = isinstance(worker.endpoint, SshEndpoint)
            if worker.state is WorkerState.BOOTING:
                _await_boot(state, worker, elapsed)
            elif worker.state is WorkerState.UNREACHABLE and (remote or not worker.owned):
                doubtful = pool.network_suspect or (remote and not connected)
                _await_return(state, worker, elapsed, doubtful)


def _is_listed(state: State, pool: str) -> bool:
    poll = state.pools[pool].instances_poll
    return not poll.error and state.now <= (poll.replied_at or 0) + FRESH_FOR


def _something_answers(state: State) -> bool:
    pools = state.rules.pools.values()
    return any(pool.cloud and _is_listed(state, pool.name) for pool in pools) or any(
        worker.state is WorkerState.READY and isinstance(worker.endpoint, SshEndpoint)
        for worker in state.workers.values()
    )


def _judge_network(state: State, name: str, members: Sequence[Worker]) -> None:
    """Machines fail one by one. When most of those at work fall silent, it is more likely us."""
    pool = state.pools[name]
    failing = [w for w in members if w.reason and w.reason.code == "no_contact" and w.attempts]
    silent = sum(worker.state is WorkerState.UNREACHABLE for worker in failing)
    suspect = silent > max(1, sum(worker.state is WorkerState.READY for worker in members))
    if suspect and not pool.network_suspect:
        state.notice("most workers are silent; waiting", "error", pool=name, silent=silent)
    pool.network_suspect = suspect


def _await_boot(state: State, worker: Worker, elapsed: float) -> None:
    if worker.owned or worker.mode is WorkerMode.HOLD:
        return
    worker.waited += elapsed
    if worker.waited > state.rules.pools[worker.pool].boot_timeout:
        workers.fail_boot(state, worker, _no_contact(state, "timeout", worker))


def _await_return(state: State, worker: Worker, elapsed: float, doubtful: bool) -> None:
    bound = worker.since + state.rules.pools[worker.pool].orphan_timeout.with_results
    # An empty worker is cheaper to replace than to wait for.
    if doubtful and worker.attempts and state.now <= bound:
        return
    worker.waited += elapsed
    if worker.waited <= state.rules.unreachable_timeout:
        return
    reason = _no_contact(state, "unreachable", worker)
    if worker.owned or worker.mode is WorkerMode.HOLD:
        workers.give_up_attempts(state, worker, reason)
    else:
        workers.terminate(state, worker, reason)


def _no_contact(state: State, code: str, worker: Worker) -> Reason:
    last_error = f" ({worker.reason.message})" if worker.reason else ""
    return Reason(code, f"no contact for {format_duration(state.now - worker.since)}{last_error}")
