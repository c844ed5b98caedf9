"""The policy, seen in small replays and in single decisions."""

from dispatcher.documents.workload import Job
from dispatcher.model.rules import PoolRules, Rules
from dispatcher.model.shape import Shape
from dispatcher.sim.cloud import Settings
from dispatcher.sim.replay import Replay
from dispatcher.sim.report import summarise
from drivers.contract import InstanceType
from tests.support.world import cloud_pool

GiB = 2**30


def machine(name, cpus, price):
    return InstanceType(name=name, cpus=cpus, memory=4 * cpus * GiB, price=price)


ONE, PAIR, HUGE = machine("one", 1, 0.05), machine("pair", 2, 0.07), machine("huge", 64, 2.3)


def replay(jobs, types=(ONE, PAIR, HUGE), max_workers=1000, **rules):
    """A job is its time of submission, its duration, and perhaps its CPUs."""
    listed = [
        Job(str(number), number, at, lasts, Shape(1000 * (cpus or [1])[0], GiB, app="a"), ())
        for number, (at, lasts, *cpus) in enumerate(sorted(jobs))
    ]
    pool = PoolRules("p", instance_types=types, max_workers=max_workers)
    return Replay(listed, Rules({"p": pool}, **rules), Settings()).run()


def types_launched(done, since=0):
    return [m.offer.instance_type.name for m in done.cloud.machines if m.launched >= since]


def test_a_batch_is_packed_only_once_its_jobs_are_known_to_take_equally_long():
    done = replay([(at, 3000) for at in (0, 10_000) for _ in range(10)])
    assert types_launched(done) == ["one"] * 10 + ["pair"] * 5


def test_a_batch_of_jobs_that_are_known_to_straggle_is_not_packed():
    done = replay([(at, 10 * 3**power) for at in (0, 100_000) for power in range(8)])
    assert set(types_launched(done)) == {"one"}


def test_a_steady_stream_is_packed_since_others_fill_the_slots():
    done = replay([(30 * n, 100 * 2 ** (n * 7 % 6)) for n in range(600)])
    late = types_launched(done, since=9000)
    assert late.count("pair") > late.count("one")


def test_under_max_workers_a_long_backlog_of_known_jobs_gets_larger_types():
    done = replay([(0, 300)] * 8 + [(10_000, 300)] * 1000, max_workers=2)
    assert types_launched(done, since=10_000) == ["huge"] * 2


def test_a_cheap_job_does_not_keep_a_dear_worker_alive():
    done = replay([(0, 600, 60), (650, 50_000)])
    huge, small = done.cloud.machines
    assert (huge.terminated, len(small.runs)) == (660, 1)


def test_a_short_job_rides_along_on_a_dear_worker_that_will_live_on_anyway():
    history = [(0, 50_000, 60)] + [(0, 10)] * 8 + [(60_000, 50_000, 60)]
    done = replay([*history, (61_000, 10)])
    assert (done.runs[-1].machine.offer.instance_type, done.runs[-1].waited) == (HUGE, 0)


def test_jobs_wait_for_a_slot_that_will_be_free_sooner_than_a_boot_would_end():
    warm_up = [(60 + 5 * n, 5) for n in range(1, 9)]
    done = replay([(0, 5), *warm_up, *[(105, 5)] * 6], types=(ONE,))
    assert len(done.cloud.machines) == 1
    assert max(run.waited for run in done.runs[1:]) == 25


def test_a_job_waits_only_so_long_for_a_slot_that_turns_out_to_stay_busy():
    warm_up = [(60 + 5 * n, 5) for n in range(1, 9)]
    done = replay([(0, 5), *warm_up, (105, 9000), (106, 5)], types=(ONE,))
    assert 60 < done.runs[-1].waited <= 120


def test_an_empty_worker_goes_at_once_unless_work_keeps_coming():
    alone = replay([(0, 100)])
    assert alone.cloud.machines[0].terminated == 160
    often = replay([(40 * n, 5) for n in range(50)], types=(ONE,))
    assert len(often.cloud.machines) <= 3
    seldom = replay([(1000 * n, 5) for n in range(20)], types=(ONE,))
    assert summarise(seldom)["spent_on"]["idle"] == 0


def test_patience_trades_a_wait_for_fewer_boots():
    jobs = [(at, 20) for at in (0, 20_000) for _ in range(60)]
    assert len(types_launched(replay(jobs), since=20_000)) == 30
    assert len(types_launched(replay(jobs, patience=240), since=20_000)) == 3


def test_patience_is_kept_to_when_jobs_take_far_longer_than_they_did():
    done = replay([(0, 20)] * 8 + [(20_000, 5000)] * 60, patience=240)
    assert 60 < max(run.waited for run in done.runs) <= 240 + 60 + 5


def test_a_job_that_waits_for_a_slot_is_told_so(make_world):
    world = make_world({"p": cloud_pool({"t": {"cpus": 1, "memory": "4G", "price": 1}})})
    job = world.submit()
    world.advance(60)
    world.boot()
    for _ in range(5):
        world.advance(2)
        job, ending = world.submit(), job
        world.end(ending)
    waiting = world.submit(3)[-1]
    assert world.why(waiting).code == "slot_soon"


def test_a_straggler_on_the_worker_that_makes_way_does_not_hold_up_the_large_job():
    types = machine("four", 4, 0.2), machine("sixteen", 16, 2)
    stream = [(20 * n, 100) for n in range(1, 500)]
    done = replay([(0, 20_000), (1000, 100, 16), *stream], types=types, max_workers=2)
    (large,) = (run for run in done.runs if run.job.shape.millicpus == 16_000)
    assert large.waited < 1000


def test_a_long_idle_timeout_is_billed_to_its_end():
    assert (
        replay([(0, 100)], idle_timeout=48 * 3600).cloud.machines[0].terminated == 160 + 48 * 3600
    )
