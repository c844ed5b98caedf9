"""Which variant runs on which type, by what is declared, learned, allowed and due."""

import heapq
import math
import random
from dataclasses import replace
from itertools import islice

import pytest

from benchmarks import variants as simulated
from dispatcher.core.submissions import Impossible
from dispatcher.documents.apps import read_apps
from dispatcher.model.hardware import Hardware, Host
from dispatcher.model.rules import PoolRules, Rules
from dispatcher.model.shape import GpuNeed, Shape
from dispatcher.model.states import Outcome
from dispatcher.model.units import GiB
from dispatcher.planner import trials
from dispatcher.planner.projections import describe, weigh
from dispatcher.planner.speeds import MOST_TERMS, Speeds
from dispatcher.sim.cloud import Settings
from dispatcher.sim.replay import Replay
from drivers.contract import NoCapacity, QuotaExceeded
from tests.support.world import cloud_pool, static_pool

CPU = {"cpus": 1, "memory": "8GiB", "price": 1}
GPU = CPU | {"price": 3, "gpu": {"model": "A10G", "cuda": "12.4"}}
TYPES = {"cpu": CPU, "gpu": GPU}


def both(speed, **job):
    variants = [{"name": "cpu"}, {"name": "gpu", "speed": speed, "resources": {"gpu": 1}}]
    return {"app": "a", "expected_runtime": "1h", "variants": variants, **job}


def ran_as(world, *jobs):
    world.boot()
    return [attempt.variant for job in jobs for attempt in world.job(job).attempts]


@pytest.mark.parametrize(
    ("speed", "job", "chosen"),
    [
        (8, {}, "gpu"),
        (2, {}, "cpu"),
        (2, {"optimize": "time"}, "gpu"),
        (1, {"optimize": "time"}, "cpu"),
        (2, {"deadline": "2h"}, "cpu"),
        (2, {"deadline": "60m30s"}, "gpu"),  # The boot counts.
        (2, {"deadline": "2027-01-15 08:45 UTC"}, "gpu"),
        (2, {"deadline": "1m"}, "gpu"),
    ],
)
def test_the_lowest_cost_wins_unless_time_counts(make_world, speed, job, chosen):
    world = make_world({"aws": cloud_pool(TYPES)})
    id = world.submit(job=both(speed, **job))

    assert ran_as(world, id) == world.launched() == [chosen]
    assert world.attempt(id).late == (job.get("deadline") == "1m")


def test_a_job_waits_for_what_meets_its_deadline_until_nothing_does(make_world):
    pools = {"gpus": cloud_pool({"gpu": GPU}, max_workers=0), "cpus": cloud_pool({"cpu": CPU})}
    world = make_world(pools)
    job = world.submit(job=both(4, deadline="30m"))
    assert "deadline" in world.why(job).message

    world.advance(800, step=100)
    assert not world.launched()
    world.advance(100)
    assert ran_as(world, job) == ["cpu"]


@pytest.mark.parametrize(
    "obstacle", [NoCapacity("none"), QuotaExceeded("none"), "max_workers", "limit"]
)
def test_when_the_best_is_not_to_be_had_the_next_variant_runs(make_world, obstacle):
    gpus = cloud_pool({"gpu": GPU}, max_workers=1 if obstacle == "max_workers" else 9)
    apps = {"a": {"limits": {"gpus": 1}}} if obstacle == "limit" else {}
    world = make_world({"gpus": gpus, "cpus": cloud_pool({"cpu": CPU})}, apps=apps)
    first = world.submit(job=both(30))
    if isinstance(obstacle, Exception):
        world.refuse = lambda launch: launch.pool == "gpus" and obstacle

    assert ran_as(world, first, *world.submit(2, job=both(30))) == ["gpu", "cpu", "cpu"]


def test_version_ranges_flags_labels_and_arch_rule_variants_out_and_order_breaks_ties(make_world):
    world = make_world({"aws": cloud_pool({"gpu": GPU}, labels={"site": "a"})})
    unfit = [
        {"name": "old", "resources": {"gpu": {"cuda": ">=11,<12"}}},
        {"name": "arm", "resources": {"arch": "arm64"}},
        {"name": "elsewhere", "requires": {"labels": {"site": "b"}}},
        {"name": "avx", "requires": {"cpu_flags": ["AVX512F"]}},
    ]
    fit = [{"name": name, "requires": {"cpu_flags": "avx2"}} for name in ("first", "second")]
    job = world.submit(job={"variants": [each | {"speed": 9} for each in unfit] + fit})

    world.boot(cpu_flags="sse2 avx2")

    assert (world.attempt(job).variant, world.launched()) == ("first", ["gpu"])
    with pytest.raises(
        Impossible, match=r"variant old: .*CUDA 12.4.*variant avx: .*without avx512f"
    ):
        world.submit(job={"variants": unfit})


def test_a_variant_that_ran_out_of_memory_gets_more(make_world):
    world = make_world({"aws": cloud_pool(TYPES)})
    job = world.submit(memory="1GiB", retries=1, job=both(8))
    world.boot()
    world.end(job, Outcome.OUT_OF_MEMORY, 137)

    assert (world.attempt(job).variant, world.attempt(job).shape.memory) == ("gpu", 2 * GiB)


@pytest.mark.parametrize(
    ("limits", "most"), [({"containers": 3}, 3), ({"cpus": 1}, 2), ({"gpus": 0}, 0)]
)
def test_an_apps_limit_holds_back_its_jobs_and_their_launches_but_nobody_else(
    make_world, limits, most
):
    world = make_world({"aws": cloud_pool({"gpu": GPU})}, apps={"a": {"limits": limits}})
    jobs, other = world.submit(5, cpus=0.5, gpu=1, job={"app": "a"}), world.submit(gpu=1)
    world.boot()
    assert (len(world.launched()), len(world.state.attempts)) == (most + 1,) * 2
    assert (
        world.why(jobs[-1]).code == "app_limit"
        and f"limits.{next(iter(limits))}" in world.why(jobs[-1]).message
    )

    world.end(other)
    assert len(world.state.attempts) == most
    for job in jobs if most else ():
        world.end(job)
        world.boot()
        assert len(world.state.attempts) <= most


def test_a_job_that_is_larger_than_its_apps_limit_is_refused(make_world):
    world = make_world({"aws": cloud_pool(TYPES)}, apps={"a": {"limits": {"cpus": 0.5}}})
    with pytest.raises(Impossible, match=r"apps\.a\.limits\.cpus is 0\.5"):
        world.submit(job={"app": "a"})


@pytest.mark.parametrize(
    ("accept", "taken", "refused"),
    [
        ({"apps": ["align*"]}, {"job": {"app": "aligner"}}, {}),
        ({"work": "gpu"}, {"gpu": 1}, {}),
        ({"work": "CPU"}, {}, {"gpu": 1}),
        ({}, {}, {"job": {"beta": True}}),
        ({"users": "genomics"}, None, {}),
    ],
)
def test_a_pool_takes_only_what_it_accepts(make_world, accept, taken, refused):
    world = make_world({"aws": cloud_pool({"gpu": GPU}, accept=accept)})
    with pytest.raises(Impossible, match="accepts"):
        world.submit(**refused)
    if taken is not None:
        assert ran_as(world, world.submit(**taken)) == ["default"]


def test_a_pool_that_opts_in_takes_beta_jobs_first(make_world, tmp_path):
    world = make_world({"lab": static_pool(tmp_path, "a") | {"accept": {"beta": True}}})
    world.boot(millicpus=1000, memory=8 * GiB)
    running, plain, beta = world.submit(), world.submit(), world.submit(job={"beta": True})

    world.end(running)

    assert [world.job(job).state for job in (plain, beta)] == ["queued", "running"]


def run_one(world, seconds, **job):
    id = world.submit(**job)
    world.boot()
    world.now += seconds[world.attempt(id).instance_type]
    world.end(id)
    world.advance(600, step=300)
    return world.attempt(id).instance_type


def test_a_job_with_one_variant_learns_its_cheapest_type_and_that_outlasts_a_restart(make_world):
    types = {"slow": GPU | {"price": 1, "gpu": {"model": "T4"}}, "fast": GPU}
    world, job = make_world({"aws": cloud_pool(types)}), {"gpu": 1, "job": {"app": "a"}}
    used = [run_one(world, {"slow": 8000, "fast": 1000}, **job) for _ in range(12)]
    assert used[0] == "slow" and used[4:] == ["fast"] * 8

    world.restart()
    situation = world.state.situation(world.now)
    shape = world.state.container_of[world.submit(**job)].shape

    best = describe(situation, weigh(situation, shape)[0][0])
    assert (world.launched()[-1], best["basis"]) == ("fast", "instance_type")
    assert best["projected_runtime"] == pytest.approx(1000, rel=0.15)


def test_a_faster_cpu_is_found_too(make_world):
    world = make_world({"aws": cloud_pool({"old": CPU, "new": CPU | {"price": 1.2}})})
    used = [run_one(world, {"old": 6000, "new": 3000}, job={"app": "a"}) for _ in range(30)]
    assert used[0] == "old" and used[-10:] == ["new"] * 10


def test_a_wrong_declared_speed_is_overruled(make_world):
    world = make_world({"aws": cloud_pool(TYPES)})
    used = [run_one(world, {"cpu": 3600, "gpu": 3000}, job=both(8)) for _ in range(16)]
    assert used[0] == "gpu" and used[8:] == ["cpu"] * 8


def run_failing_on(world, broken, **job):
    id = world.submit(**job)
    while not world.job(id).state.final:
        world.boot()
        world.now += 300
        world.end(
            id, Outcome.FAILED if world.attempt(id).instance_type == broken else Outcome.SUCCEEDED
        )
    world.advance(40, step=20)
    return world.job(id).state


def test_a_trial_that_fails_costs_the_job_nothing_and_is_not_soon_repeated(make_world):
    world = make_world(
        {"aws": cloud_pool({"new": GPU, "old": GPU | {"price": 3.5, "gpu": {"model": "V100"}}})},
        idle_timeout=0,
    )

    states = {run_failing_on(world, "old", gpu=1, job={"app": "a"}) for _ in range(10)}

    assert (states, world.launched().count("old")) == ({"succeeded"}, 1)


def test_a_variant_that_has_only_ever_failed_is_passed_over(make_world):
    world = make_world({"aws": cloud_pool(TYPES)})

    states = [run_failing_on(world, "gpu", job=both(8)) for _ in range(10)]

    assert states == ["failed"] * 3 + ["succeeded"] * 7


def test_a_lost_start_is_not_sent_again_where_it_would_now_be_late(make_world):
    world = make_world({"aws": cloud_pool(TYPES)})
    job = world.submit(job=both(2, deadline="65m"))
    (worker,) = world.boot()
    world.now += 400
    world.connect(worker)

    assert ran_as(world, job) == ["cpu", "gpu"]


def test_trials_stop_at_their_allowance_and_become_rare(make_world, monkeypatch):
    types = {f"g{n}": GPU | {"price": 1.3**n, "gpu": {"model": f"G{n}"}} for n in range(6)}
    monkeypatch.setattr(trials, "ALLOWANCE", (1, 0.05))
    world = make_world({"aws": cloud_pool(types)})

    used = [run_one(world, dict.fromkeys(types, 3000), gpu=1, job={"app": "a"}) for _ in range(40)]

    excess = sum(types[name]["price"] - 1 for name in used)
    assert 0 < excess <= 1 + 0.05 * 40
    assert used[:20].count("g0") < used[20:].count("g0")


MODELS = {f"g{n}": GPU | {"price": 1.5**n, "gpu": {"model": f"G{n}"}} for n in range(8)}


@pytest.mark.parametrize("count", [1, 2, 3, 6, 40])
def test_a_burst_is_spread_over_models_at_once_as_far_as_its_size_warrants(make_world, count):
    world = make_world({"aws": cloud_pool(MODELS, max_workers=100)})

    world.submit(gpu=1, job={"app": "a", "array": count})
    world.boot()

    used = world.launched()
    assert (len(used), used[0]) == (count, "g0")
    assert len(set(used)) == 1 if count < 3 else len(set(used)) > 1
    assert sum(MODELS[name]["price"] - 1 for name in used) <= min(count, 20)


def test_variants_without_gpus_are_tried_before_any_job_has_finished(make_world):
    world = make_world({"aws": cloud_pool({"cpu": CPU}, max_workers=100)})
    jobs = world.submit(20, job={"app": "a", "variants": [{"name": "x"}, {"name": "y"}]})
    assert set(ran_as(world, *jobs)) == {"x", "y"}


def test_nothing_is_rented_for_a_trial_while_the_lab_has_room(make_world, tmp_path):
    world = make_world({"lab": static_pool(tmp_path, "lab"), "aws": cloud_pool(MODELS)})
    gpus = Hardware.listed(world.config.rules.pools["aws"].instance_types[0]).gpus
    world.boot(millicpus=8000, memory=64 * GiB, gpus=gpus)
    seconds = dict.fromkeys([*MODELS, "lab"], 3000)

    assert {run_one(world, seconds, gpu=1, job={"app": "a"}) for _ in range(8)} == {"lab"}


def test_a_model_that_is_out_of_stock_neither_blocks_other_trials_nor_is_charged(make_world):
    world = make_world({"aws": cloud_pool(MODELS)})
    world.refuse = lambda launch: launch.offer.instance_type.name != "g0" and NoCapacity("none")
    seconds = dict.fromkeys(MODELS, 8000) | {"g2": 500}
    for _ in range(4):
        run_one(world, seconds, gpu=1, job={"app": "a"})
    assert len(set(world.launched())) > 1
    assert world.state.forecast.speeds["a"].explored == pytest.approx(0)

    world.refuse = lambda launch: launch.offer.instance_type.name == "g1" and NoCapacity("none")
    assert "g2" in [run_one(world, seconds, gpu=1, job={"app": "a"}) for _ in range(4)]


def test_a_burst_that_failed_does_not_put_off_later_trials(make_world):
    types = {name: MODELS[name] for name in ("g0", "g1")}
    world = make_world({"aws": cloud_pool(types, max_workers=100)})
    jobs = world.submit(60, gpu=1, job={"app": "a"})
    world.boot()
    world.now += 3000
    for job in jobs:
        while not world.job(job).state.final:
            world.boot()
            world.end(job, Outcome.FAILED, 1)
    world.advance(86400, step=43200)
    before = len(world.launched())

    world.submit(20, gpu=1, job={"app": "a"})

    assert set(world.launched()[before:]) == {"g0", "g1"}


def test_a_restart_before_the_first_result_does_not_renew_the_allowance(make_world):
    world = make_world({"aws": cloud_pool(MODELS, max_workers=100)})
    world.submit(20, gpu=1, job={"app": "a"})
    world.boot()
    world.advance(100)
    world.restart()
    for worker in world.workers():
        world.connect(worker, list(worker.attempts))

    world.submit(20, gpu=1, job={"app": "a"})

    assert sum(MODELS[name]["price"] - 1 for name in world.launched()) <= 20


def test_running_jobs_of_many_sizes_are_weighed_with_a_bounded_number_of_terms(make_world):
    world = make_world({"aws": cloud_pool({"big": CPU | {"cpus": 2}}, max_workers=100)})
    jobs = [world.submit(cpus=n / 100, job={"app": "a"}) for n in range(101, 161)]
    world.boot()
    world.now += 100
    world.end(jobs[0])

    world.state.forecast.weigh_unfinished("a", world.now)

    assert 0 < len(world.state.forecast.speeds["a"].shifts) <= MOST_TERMS


def test_the_first_of_many_to_finish_does_not_pass_for_typical(make_world):
    world = make_world({"aws": cloud_pool({"only": GPU}, max_workers=100)})
    forecast = world.state.forecast
    first, *rest = (world.submit(gpu=1, job={"app": "a"}) for _ in range(9))
    world.boot()
    attempt = world.state.attempts[world.attempt(first).id]
    shape, where = attempt.shape, world.state.workers[attempt.worker].host
    world.now += 100
    world.end(first)

    def seconds():
        forecast.weigh_unfinished("a", world.now)
        speeds = forecast.speeds["a"]
        return math.exp(speeds.usual(shape)[0] + speeds.estimate(shape, where))

    soon = seconds()
    world.now += 900
    assert 150 < soon < 1000 < seconds()

    for job in rest:
        world.end(job, Outcome.FAILED)
    assert seconds() == pytest.approx(100)


ON_GPU = Shape(1000, GiB, gpu=GpuNeed(1), app="a")


def host(model, type="t", worker=None):
    return Host("cpu", model, type, worker)


def test_a_projection_goes_by_the_worker_else_the_type_else_the_model_else_the_declaration():
    speeds = Speeds()
    for _ in range(30):
        for where, seconds in (
            (host("T4", "small", "w1"), 100),
            (host("L4", "big", "w2"), 25),
            (host("L4", "big", "w3"), 50),
        ):
            speeds.learn(ON_GPU, where, math.log(seconds))

    def speed(where):
        return math.exp(
            speeds.slowness(ON_GPU, host("T4", "small")) - speeds.slowness(ON_GPU, where)
        )

    places = host("L4", "big", "w2"), host("L4", "big", "new"), host("L4", "untried"), host("H100")
    assert [(speeds.basis(ON_GPU, where) or ["declared"])[0] for where in places] == [
        "worker",
        "type",
        "gpu",
        "declared",
    ]
    assert speed(places[0]) > 3.3 > speed(places[1]) > 2.5 and 2.5 < speed(places[2]) < 3.3
    assert speeds.slowness(ON_GPU, places[3]) == 0


def test_speeds_are_not_fooled_by_jobs_that_differ_and_grow_in_size():
    """The slow model gets most of the early, small jobs, and now and then a job hangs."""
    speeds, chance = Speeds(), random.Random(0)
    for number in range(600):
        fast = chance.random() < 0.1 + number / 750
        size = (
            100 * 1.005**number * chance.lognormvariate(0, 0.5) * (1000 if number % 97 == 50 else 1)
        )
        speeds.learn(
            ON_GPU,
            host("L4", "b") if fast else host("T4", "a"),
            math.log(size / (2 if fast else 1)),
        )

    learned = speeds.slowness(ON_GPU, host("T4", "a")) - speeds.slowness(ON_GPU, host("L4", "b"))
    assert math.exp(learned) == pytest.approx(2, rel=0.2)


def test_runs_of_jobs_of_like_size_are_not_taken_for_a_difference_in_speed():
    """Two equal models take turns of 100 jobs, while sizes wander."""
    errors = []
    for seed in range(10):
        speeds, chance, size = Speeds(), random.Random(seed), 7
        for number in range(300):
            size += chance.gauss(0, 0.1)
            model = "AB"[number // 100 % 2]
            speeds.learn(ON_GPU, host(model, model), size + chance.gauss(0, 0.1))
        a, b = (speeds.estimate(ON_GPU, host(model, model)) for model in "AB")
        errors.append(abs(a - b))
    assert sum(errors) / len(errors) < 0.2


def sizes_after(run_length, seed):
    """Fourteen run at a time, and so the quick ones finish first."""
    speeds, chance = Speeds(), random.Random(seed)
    sizes = (size for _ in range(120) for size in [chance.gauss(0, 0.8)] * run_length)
    running = sorted((math.exp(size), size) for size in islice(sizes, 14))
    for size in islice(sizes, 100):
        now, ended = heapq.heappop(running)
        speeds.learn(ON_GPU, host("T4"), ended)
        heapq.heappush(running, (now + math.exp(size), size))
    return speeds.sizes


def test_sizes_that_merely_scatter_are_seldom_taken_for_runs():
    alone, in_runs = ([sizes_after(length, seed) for seed in range(100)] for length in (1, 30))
    assert alone.count("scattered") >= 90
    assert in_runs.count("scattered") <= 10


def test_a_jump_in_size_is_not_blamed_on_the_cpu_that_came_with_it():
    speeds, chance, shape = Speeds(), random.Random(0), Shape(1000, GiB, app="a")
    for number in range(60):
        model, size = ("c1", 4) if number < 30 else ("c2", 7)
        speeds.learn(shape, Host(model, None, model), size + chance.gauss(0, 0.05))
    assert not speeds.convinced


@pytest.mark.parametrize("seed", [12, 15, 19])
def test_in_a_full_pool_no_cpu_job_rides_along_on_a_trials_dear_worker(seed):
    *others, dearest = simulated.TYPES
    types = *others, replace(dearest, price=2.5)  # Low enough to be tried early.
    rules = Rules({"p": PoolRules("p", instance_types=types, max_workers=40)})
    jobs, settings = (
        simulated.workload(2000, 0, seed, 0.25)[:200],
        Settings(apps=read_apps(simulated.APPS)),
    )
    runs = Replay(jobs, rules, settings).run().runs
    on_dearest = [run.shape for run in runs if run.machine.offer.instance_type.name == "p5.4xlarge"]
    assert on_dearest
    assert all(shape.gpu for shape in on_dearest)


def test_in_a_full_pool_workers_make_way_for_better_hardware_and_a_replay_repeats():
    jobs = [job for job in simulated.workload(750, 0, 0, 0.25) if job.shape.app == "gpu-only"]

    learned, again, told, ignored = (
        simulated.bill_for(jobs, 4, speeds) for speeds in ("learned", "learned", "told", "ignored")
    )

    assert told < learned == again < 0.65 * ignored
