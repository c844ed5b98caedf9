"""Runs the simulation on many seeds, and checks that it catches bugs that are planted."""

import inspect
import textwrap
from collections import Counter
from pathlib import Path

import pytest

from dispatcher.core import dependencies, jobs, listings, liveness, recovery, restart, reuse
from dispatcher.core.queries import Queries
from dispatcher.model.states import Outcome
from dispatcher.planner import bookings, transaction, usage
from dispatcher.planner.cluster import capacity
from dispatcher.planner.policy import budgets, ranking, slack
from tests.simulation.simulation import (
    DEADLINES_FROM,
    DISKS_FROM,
    GANGS_FROM,
    SHARING_FROM,
    SIZING_FROM,
    STOPS_FROM,
    SWEEPS_FROM,
    USERS_FROM,
    VARIANTS_FROM,
    Simulation,
    failures,
    simulation_of,
)
from tests.simulation.stops import CHOSEN
from tests.simulation.store import SqliteStore

ONCE_FAILED = list(map(int, Path(__file__).with_name("failed-seeds.txt").read_text().split()))
"""Every seed that has ever failed. Add to it, and never remove one."""


@pytest.mark.parametrize(
    ("first", "count"),
    [
        (0, 50),
        (SHARING_FROM, 50),
        (VARIANTS_FROM, 20),
        (USERS_FROM, 9),
        (DISKS_FROM, 6),
        (SWEEPS_FROM + 5, 4),
        (STOPS_FROM, 6),
        (DEADLINES_FROM, 3),
        (GANGS_FROM, 3),
    ],
)
def test_the_promises_hold(first, count):
    assert list(failures(range(first, first + count))) == []


def test_some_seeds_have_every_kind_of_chosen_stop():
    runs = (Simulation(STOPS_FROM + n, is_watched=False).run() for n in range(6))
    assert {kind for run in runs for kind in run.promises.stops.counts} == set(CHOSEN)


def test_jobs_are_right_sized_amid_faults():
    assert sum(len(simulation_of(SIZING_FROM + n).run().cut) for n in range(3))


def test_deadlines_are_met_through_every_kind_of_stop_and_through_restarts():
    runs = (simulation_of(DEADLINES_FROM + n, is_watched=False).run() for n in range(12))
    counts = sum((run.counts for run in runs), Counter())
    assert counts.keys() >= {*CHOSEN, Outcome.PREEMPTED, "restart"}
    assert counts["promised"] > counts["not promised"]


@pytest.mark.parametrize("share", range(12))
def test_the_seeds_that_once_failed_pass(share):
    assert list(failures(ONCE_FAILED[share::12], also_unwatched=False)) == []


@pytest.mark.parametrize(
    "seed",
    [first + n for first in (0, SHARING_FROM, VARIANTS_FROM) for n in (0, 1)] + [SWEEPS_FROM + 5],
)
def test_the_real_store_gives_the_same_history(seed, tmp_path):
    def history(simulation):
        attempts = simulation.run().promises.attempts.values()
        return simulation.promises.jobs, [(a.id, a.worker, a.outcome, a.ended_at) for a in attempts]

    with SqliteStore(tmp_path) as store:
        assert history(Simulation(seed, store)) == history(Simulation(seed))


BUGS = {
    "a worker's own list of attempts is ignored": (
        recovery.reconcile,
        ("attempt.id in present", "False"),
        "6: an attempt was given up",
    ),
    "a GPU that is in use is offered again": (
        capacity.WorkerCapacity.deduct,
        ("free.gpu.uuid in gpus", "False"),
        "2: GPUs",
    ),
    "an instance that is not listed yet is taken for gone": (
        listings._reconcile_worker,
        ("worker.bound_at + delay", "worker.bound_at"),
        "5: an instance is recorded as gone",
    ),
    "a termination is asked for only once": (
        listings.reconcile,
        ("and worker.state.leaving", "and False"),
        "it never ends",
    ),
    "our own outage counts against workers": (
        liveness._is_listed,
        ("return not", "return True or not"),
        "6: an attempt was given up",
    ),
    "a restart forgets which attempt a container wants": (
        restart._restore_attempts,
        ("container.wanted += (attempt,)", "pass"),
        "it never ends",
    ),
    "a success that came while the store was being asked is missed": (
        reuse.resolved,
        ("state.reuse.succeeded.get(key, 0) > asked", "False"),
        "reuse: a success was overlooked",
    ),
    "cancelling one job cancels those that share its container": (
        jobs.cancel,
        ("len(container.jobs) > 1", "False"),
        "1: nobody cancelled it",
    ),
    "a budget overlooks what is running": (
        budgets.Budgets.affords,
        ("self.on_hold(user)", "0"),
        "a start passes the budget",
    ),
    "a booking is left out of the undo log": (
        bookings.Bookings.add,
        ("self._save(capacity)", "pass"),
        "rollback: the state is not restored",
    ),
    "a worker keeps its place in the index when it is given work": (
        transaction.Transaction._note_taken,
        ("self._cluster.index_of(capacity).put(capacity)", "pass"),
        "index: ",
    ),
    "an array's limit overlooks its running attempts": (
        usage.left_in_array,
        ("in totals)", "in totals[1:])"),
        "max_running",
    ),
    "a failure cancels the jobs that wait for any end": (
        dependencies.propagate_ends,
        ("parent not in gate.after_any", "True"),
        "1: nobody cancelled it",
    ),
    "a job waits for spot with no margin for a boot": (
        slack.Slack.__init__,
        ("self._seconds_left - margin", "self._seconds_left"),
        "11: ",
    ),
    "a job takes spot although it could not make up for an interruption": (
        ranking.Ranking.is_risky,
        ("return self._now + wait >", "return False and self._now + wait >"),
        "11: ",
    ),
    "a question refreshes the estimates": (
        Queries.reasons,
        ("return Reasons", "self._state.estimates.refresh(now + 60); return Reasons"),
        "watching: ",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    function, (right, wrong), symptom = BUGS[bug]
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1
    planted = {}
    exec(source.replace(right, wrong), function.__globals__, planted)
    monkeypatch.setattr(function, "__code__", planted[function.__name__].__code__)

    first = SHARING_FROM if function.__module__ in (reuse.__name__, jobs.__name__) else 0
    first = USERS_FROM + 10 if function.__module__ == budgets.__name__ else first
    first = SWEEPS_FROM if function.__module__ in (usage.__name__, dependencies.__name__) else first
    first = DEADLINES_FROM if symptom == "11: " else first
    assert any(
        symptom in why for _, why in failures(range(first, first + 300), "watching" in symptom)
    )
