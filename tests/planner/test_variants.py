"""Which variant runs on which type, by what is declared and allowed, and by deadlines."""

import pytest

from dispatcher.core.events import Impossible
from dispatcher.model.states import Outcome
from dispatcher.model.units import GiB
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


def test_a_lost_start_is_not_sent_again_where_it_would_now_be_late(make_world):
    world = make_world({"aws": cloud_pool(TYPES)})
    job = world.submit(job=both(2, deadline="65m"))
    (worker,) = world.boot()
    world.now += 400
    world.connect(worker)

    assert ran_as(world, job) == ["cpu", "gpu"]


@pytest.mark.parametrize(("job", "is_projected"), [({}, False), ({"app": "a"}, True)])
def test_no_time_is_projected_from_jobs_that_share_no_app(make_world, job, is_projected):
    world = make_world({"p": cloud_pool({"cpu": CPU})})
    first = world.submit(job=job)
    world.boot()
    world.start(first)
    world.now += 600
    world.end(first)

    [option] = world.projections(world.state.jobs.container_of[world.submit(job=job)].shape)

    assert (option.projected_runtime is not None) is is_projected
    assert (option.projected_cost is not None) is is_projected
