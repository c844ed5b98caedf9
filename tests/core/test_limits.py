"""Limits, quotas, breakers and markets."""

from collections import Counter

import pytest

from dispatcher.core import effects, events
from dispatcher.core.events import Impossible
from drivers.contract import InstanceState, NoCapacity, QuotaExceeded, RetryLater
from tests.support.world import cloud_pool

GiB = 2**30
CPU = {"cpus": 4, "memory": "8GiB", "price": 1, "spot_price": 0.3}
GPU = {"cpus": 4, "memory": "8GiB", "price": 3, "gpu": {"count": 1}}
TYPES = {"c": CPU, "g": GPU}


def quota_of(world, cpus, applies=lambda offer: True):
    def refuse(launch):
        used = sum(4 for w in world.workers() if w.instance and applies(w.offer))
        return applies(launch.offer) and used + 4 * launch.count > cpus and QuotaExceeded("full")

    world.refuse = refuse


def test_the_hourly_cap_and_max_workers_count_launches_in_flight(make_world):
    pools = {"p": cloud_pool({"c": CPU}, max_workers=2), "q": cloud_pool({"c": CPU})}
    world = make_world(pools, max_hourly_cost=3.5)
    world.launches_are_answered = world.lists_are_answered = False
    jobs = [world.submit(cpus=4) for _ in range(5)]
    assert Counter(worker.pool for worker in world.workers("launching")) == {"p": 2, "q": 1}
    assert (
        "cost $3.00/h, c would add $1/h, and max_hourly_cost is $3.5" in world.why(jobs[4]).message
    )


def test_a_job_that_a_lowered_cap_can_never_allow_says_so_and_blocks_no_other(make_world):
    world = make_world({"p": cloud_pool(TYPES)}, max_hourly_cost=0)
    dear = world.submit(gpu=1, priority=200)
    world.reload({"p": cloud_pool(TYPES)}, max_hourly_cost=2)
    cheap = world.submit()
    world.boot()
    assert (world.why(dear).code, world.job(cheap).state) == ("max_hourly_cost", "running")


def test_a_spot_job_without_capacity_says_when_it_tries_next_and_blocks_no_other(make_world):
    world = make_world({"p": cloud_pool(TYPES)})
    world.refuse = lambda launch: launch.offer.spot and NoCapacity("none")
    head, behind = world.submit(spot="only"), world.submit()
    world.boot()
    assert world.job(behind).state == "running"
    assert world.why(head).message == "No capacity for c on spot: none; next try in 3m."


def test_a_spot_quota_is_filled_in_few_calls_and_the_rest_goes_on_demand(make_world):
    world = make_world({"p": cloud_pool(TYPES)})
    quota_of(world, 8, lambda offer: offer.spot)
    world.submit(10, cpus=4, spot="prefer")
    assert Counter(worker.offer.spot for worker in world.workers()) == {True: 2, False: 8}
    assert len(world.log_events("launch refused")) <= 5


def test_at_quota_equal_priorities_keep_their_order_and_nothing_churns(make_world):
    world = make_world({"p": cloud_pool({"c": CPU})})
    quota_of(world, 8)
    jobs = world.submit(5, cpus=4)
    world.advance(200)
    world.boot()
    world.advance(1800)
    urgent = world.submit(cpus=4, priority=200)
    assert [world.job(job).state for job in jobs] == ["running"] * 2 + ["queued"] * 3
    world.end(jobs[0])
    world.end(jobs[1])
    assert [world.job(job).state for job in (urgent, *jobs[2:4])] == ["running"] * 2 + ["queued"]
    assert (len(world.instances), world.seen(effects.TerminateInstances)) == (2, [])
    assert len(world.log_events("launch refused")) <= 2000 / 60 + 5


@pytest.mark.parametrize("limit", ["quota", "max_workers", "max_hourly_cost"])
def test_at_a_limit_an_idle_worker_makes_way_for_a_higher_priority(make_world, limit):
    types = {"c1": CPU, "c2": {**CPU, "memory": "64GiB", "price": 1.6}}
    pool = cloud_pool(types, max_workers=1 if limit == "max_workers" else 9)
    cap = 1.9 if limit == "max_hourly_cost" else None
    world = make_world({"p": pool}, idle_timeout="1h", max_hourly_cost=cap)
    quota_of(world, 4 if limit == "quota" else 99)
    first = world.submit(cpus=4)
    world.boot()
    urgent = world.submit(cpus=4, memory="32GiB", priority=200)
    second = world.submit(cpus=4)
    world.end(first)
    world.advance(10)
    world.boot()
    assert world.job(urgent).state == "running"
    assert world.job(second).state == "queued"


def test_a_throttled_launch_costs_no_idle_or_booting_worker(make_world):
    world = make_world({"p": cloud_pool(TYPES)}, idle_timeout="1h")
    done = world.submit(cpus=4)
    world.boot()
    world.submit(cpus=4)
    world.refuse = lambda launch: RetryLater("throttled")
    world.submit(gpu=1, priority=200)
    world.end(done)
    world.advance(300)
    assert (world.seen(effects.TerminateInstances), world.state.provisioning.backoff.blocks) == (
        [],
        {},
    )


def test_a_launch_that_never_gets_an_answer_is_given_up_for_the_next_type(make_world):
    world = make_world({"p": cloud_pool({"a": CPU, "b": {**CPU, "price": 1.1}})})
    world.refuse = lambda launch: launch.offer.price == 1 and RetryLater("no answer")
    world.submit()
    world.advance(640)
    assert [worker.type_name for worker in world.workers()] == ["b"]


def test_a_disk_that_boots_smaller_than_listed_costs_one_boot(make_world):
    world = make_world({"p": cloud_pool({"c": {**CPU, "disk": "100GiB"}})})
    job = world.submit(disk="100GiB")
    for _ in range(10):
        world.boot(disk=int(98.5 * GiB))
        world.advance(100)
    assert world.launched() == ["c"]
    assert "has 98.5 GiB of disk; the job needs 100 GiB" in world.why(job).message


def test_the_root_volume_is_sized_for_as_many_jobs_as_fit(make_world):
    world = make_world({"p": cloud_pool({"c": CPU})})
    world.extras = {"max_disk": 2**44}
    world.restart()
    world.submit(2, cpus=2, disk="300GiB")
    (call,) = world.seen(effects.LaunchInstances)
    assert (call.launch.count, call.launch.disk) == (1, 600 * GiB)


def test_an_open_breaker_lets_one_boot_through_at_a_time_and_a_reset_closes_it(make_world):
    world = make_world({"p": cloud_pool({"c": CPU}, boot_timeout="1m")})
    world.submit(10, cpus=4)
    world.advance(300)
    assert len(world.launched()) == len(world.seen(effects.ReadConsole)) == 10
    world.advance(400)
    assert len(world.launched()) == 11
    world.advance(100)
    assert world.workers() == []
    world.send(events.PoolCommand(["p"], "reset"))
    assert len(world.workers()) == 10


@pytest.mark.parametrize(
    ("failure", "minutes", "boots"), [("never answers", 8, 5), ("dies on spot", 6, 3)]
)
def test_a_bad_image_under_many_types_is_soon_paused(make_world, failure, minutes, boots):
    """Three boots of one type count as one against the image. Spot moves on after each."""
    types = {f"t{number}": {**CPU, "price": 1 + number / 100} for number in range(10)}
    world = make_world({"p": cloud_pool(types, boot_timeout="1m")})
    job = world.submit(spot="prefer")

    def wait(minutes):
        for _ in range(minutes):
            if failure == "dies on spot":
                for id in world.running_instances():
                    world.set_instance(id, state=InstanceState.TERMINATED)
            world.advance(60, step=20)

    wait(minutes)
    assert (len(world.launched()), world.why(job).code) == (boots, "boot_failures")
    wait(6 * 60)
    assert boots < len(world.launched()) < 20


def test_a_type_that_never_boots_gives_way_to_another_on_the_same_image(make_world):
    world = make_world({"p": cloud_pool({"a": CPU, "b": {**CPU, "price": 1.1}}, boot_timeout="1m")})
    world.submit()
    world.advance(260)
    assert world.launched() == ["a", "a", "a", "b"]


def test_older_cpu_jobs_do_not_make_a_gpu_job_launch_more_than_its_own_worker(make_world):
    world = make_world({"p": cloud_pool(TYPES)})
    world.refuse = lambda launch: not launch.offer.instance_type.gpu and NoCapacity("none")
    world.submit(20, cpus=4, priority=200)
    job = world.submit(gpu=1)
    world.advance(60)
    assert [worker.type_name for worker in world.boot()] == ["g"]
    assert world.job(job).state == "running"


@pytest.mark.parametrize(("types", "rest"), [(4, "1 other type fits"), (5, "2 other types fit")])
def test_a_refusal_counts_the_types_that_it_does_not_name(make_world, types, rest):
    world = make_world({"p": cloud_pool({f"t{number}": CPU for number in range(types)})})
    with pytest.raises(Impossible, match=f"{rest} no better"):
        world.submit(cpus=999)
