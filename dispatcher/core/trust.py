"""Tells a worker that fails everything from jobs that fail everywhere.

A run of failures counts against a worker only if it would be unlikely on the others.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from itertools import islice

from dispatcher.core.state import State
from dispatcher.model.conduct import PROVEN_AFTER, QUOTA, Conduct, Work
from dispatcher.model.records import Attempt, Worker
from dispatcher.model.states import Outcome

UNLIKELY = 0.001
FIRST_REST, LONGEST_REST = 600.0, 86400.0

_WITNESSES, _RESULTS, _KINDS = 32, 32, 10_000
_BLAMEABLE = (Outcome.FAILED, Outcome.SETUP_FAILED, Outcome.LOST)


def note(state: State, worker: Worker, attempt: Attempt, outcome: Outcome) -> None:
    """Takes an ending that the worker itself has reported."""
    conduct, work = worker.conduct, (attempt.shape.app, attempt.variant)
    if outcome is Outcome.SUCCEEDED:
        _witness(state, worker, work, failed=False)
        worker.successes += 1
        if conduct.streak or conduct.streaks or conduct.offences:
            conduct.streaks.pop(work, None)
            conduct.streak, conduct.excused, conduct.held_until = {}, False, 0
            conduct.offences *= bool(conduct.streaks)
    elif outcome in _BLAMEABLE:
        _witness(state, worker, work, failed=True)
        worker.successes, conduct.failed_at = 0, state.now
        # A job that fails again and again is one failure.
        if len(conduct.streak) < _RESULTS:
            conduct.streak[attempt.container] = work
        if len(containers := conduct.streaks.setdefault(work, set())) < _RESULTS:
            containers.add(attempt.container)
        for suspect in list(state.suspects):
            _reconsider(state, suspect)
        _judge(state, worker, work)


def _witness(state: State, worker: Worker, work: Work, failed: bool) -> None:
    if work not in state.witnesses and len(state.witnesses) >= _KINDS:
        del state.witnesses[next(iter(state.witnesses))]
    witnesses = state.witnesses.setdefault(work, {})
    witnesses[worker.id] = results = witnesses.pop(worker.id, None) or deque(maxlen=_RESULTS)
    results.append(failed)
    if len(witnesses) > _WITNESSES:
        del witnesses[next(iter(witnesses))]


def _failure_rate(state: State, worker: Worker, work: Work) -> float | None:
    """On the middling other worker. An attempt that is still running counts as a success."""
    results = {id: list(each) for id, each in state.witnesses.get(work, {}).items()}
    for kind in state.forecast.busy:
        if next(iter(kind.running)).shape.app == work[0]:
            for attempt in islice(kind.running, 4 * _WITNESSES):
                if attempt.variant == work[1] and state.now >= attempt.assigned_at + PROVEN_AFTER:
                    results.setdefault(attempt.worker, []).append(False)
    rates = [sum(each) / len(each) for id, each in results.items() if id != worker.id]
    return statistics.median(rates) if rates else None


def _is_unlikely(state: State, worker: Worker, failures: Iterable[Work]) -> bool:
    failures = list(failures)
    rates = {work: _failure_rate(state, worker, work) for work in set(failures)}
    known = [rate for work in failures if (rate := rates[work]) is not None]
    return len(known) >= QUOTA and math.prod(known) < UNLIKELY


def _failures(conduct: Conduct, work: Work | None) -> list[Work]:
    return [work] * len(conduct.streaks.get(work, ())) if work else list(conduct.streak.values())


def _judge(state: State, worker: Worker, work: Work | None) -> None:
    conduct = worker.conduct
    # One that has only ever failed one kind of work may be good for the rest.
    narrow = work is not None and _is_good_for_other_work(state, worker, work)
    for scope in (work,) if narrow else (None, work):
        if len(failures := _failures(conduct, scope)) >= QUOTA and _is_unlikely(
            state, worker, failures
        ):
            _bar(state, worker, scope)
            return
    if len(conduct.streak) >= QUOTA and not conduct.excused and state.now >= conduct.held_until:
        others = (other for other in state.workers.values() if other is not worker)
        if conduct.held_until or not any(
            other.attempts or other.state.starting for other in others
        ):
            conduct.excused = True
        else:
            conduct.held_until = state.now + 2 * PROVEN_AFTER
            state.suspects[worker] = None


def _is_good_for_other_work(state: State, worker: Worker, work: Work) -> bool:
    failed = set(worker.conduct.streak.values())
    latest = (
        each[worker.id][-1]
        for kind, each in state.witnesses.items()
        if kind != work and worker.id in each
    )
    return len(worker.conduct.streaks[work]) >= QUOTA and failed <= {work} and not all(latest)


def _bar(state: State, worker: Worker, scope: Work | None) -> None:
    conduct = worker.conduct
    if scope in conduct.barred:
        return  # It had more under way.
    rest = min(LONGEST_REST, FIRST_REST * 4 ** min(conduct.offences, 10))
    conduct.barred[scope], conduct.offences = state.now + rest, conduct.offences + 1
    if scope:
        conduct.streak = {}
    state.suspects[worker] = None
    app, variant = scope or (None, None)
    state.notice(
        "worker barred", "warning", worker=worker.id, app=app, variant=variant, seconds=rest
    )


def _reconsider(state: State, worker: Worker) -> None:
    """Once the same work fails on others too, the fault was not this one's."""
    conduct = worker.conduct
    for scope in list(conduct.barred):
        if not _is_unlikely(state, worker, _failures(conduct, scope)):
            del conduct.barred[scope]
            conduct.offences, conduct.excused = 0, True
            _changed(state, worker)
            state.notice("worker cleared", worker=worker.id)


def review(state: State) -> None:
    """Ends the holds and bars whose time is up."""
    for worker in list(state.suspects):
        conduct = worker.conduct
        if over := [scope for scope, until in conduct.barred.items() if until <= state.now]:
            conduct.barred = {k: until for k, until in conduct.barred.items() if k not in over}
            _changed(state, worker)
        elif not conduct.barred and conduct.held_until <= state.now:
            del state.suspects[worker]
            if conduct.held_until and conduct.streak and not conduct.offences:
                _judge(state, worker, next(reversed(conduct.streak.values())))
                _changed(state, worker)


def forgive(state: State, worker: Worker) -> None:
    worker.conduct, worker.strikes, worker.rests_until = Conduct(), 0, 0
    _changed(state, worker)


def _changed(state: State, worker: Worker) -> None:
    if worker.id in state.workers:
        state.changes.workers[worker.id] = worker
