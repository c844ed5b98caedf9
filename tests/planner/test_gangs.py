"""Gangs: all ranks start together or none does, and the first cause of an end is the job's."""

from dataclasses import replace

import pytest

from dispatcher.core import effects, events
from dispatcher.model.states import Outcome, WorkerState
from dispatcher.model.units import GiB
from drivers.contract import InstanceState, NoCapacity, Prepaid, QuotaExceeded
from tests.support.postgresql import both_stores
from tests.support.world import cloud_pool, static_pool

TYPES = {"c": {"cpus": 4, "memory": "16GiB", "price": 1}}
THREE = {"nodes": 3}


@pytest.fixture
def world(make_world):
    return make_world({"aws": cloud_pool(TYPES)}, idle_timeout=0)


@pytest.fixture
def lab(make_world, tmp_path):
    world = make_world({"lab": static_pool(tmp_path, "a", "b", "c")})
    world.boot(millicpus=4000, memory=16 * GiB)
    return world


def ranks(world, job):
    """The attempts of the job's latest run."""
    attempts = world.job(job).attempts
    return [each for each in attempts if each.run == attempts[-1].run]


def end(world, rank, outcome=Outcome.SUCCEEDED, code=0, **details):
    world.now += 1
    world.send(events.AttemptEnded(rank.worker, rank.id, outcome, code, None, **details))


def running(world, **job):
    id = world.submit(retries=job.pop("retries", 0), job=THREE | job)
    world.boot()
    for rank in ranks(world, id):
        world.send(events.AttemptStarted(rank.worker, rank.id))
    return id


def staying(world):
    return world.workers(WorkerState.LAUNCHING, WorkerState.BOOTING, WorkerState.READY)


def test_ranks_start_only_once_all_their_workers_are_ready_and_have_them_alone(world):
    job = world.submit(job=THREE)
    first, second, last = world.workers()
    for worker in (first, second):
        world.connect(worker)
    small = world.submit()
    world.advance(120)
    assert not world.state.attempts
    assert world.why(job).message == "It needs 3 workers at once, and 2 of them are ready."

    world.connect(last)

    starts = world.seen(effects.StartAttempt)
    assert [(each.number, each.gang.rank) for each in starts] == [(1, 0), (1, 1), (1, 2)]
    assert {each.gang.workers for each in starts} == {tuple(each.worker for each in starts)}
    assert [each.offer.clustered for each in world.workers()] == [True, True, True, False]
    assert world.job(small).state == "queued"


def test_a_gang_succeeds_when_all_its_ranks_have_and_costs_their_sum(world):
    job = running(world)
    world.advance(3600, step=3600)
    for rank in reversed(ranks(world, job)):
        assert world.job(job).state == "running"
        end(world, rank)
    assert world.job(job).state == "succeeded"
    assert sum(each.cost for each in ranks(world, job)) == pytest.approx(3, abs=0.01)


def test_a_failed_boot_is_replaced_in_the_same_zone(world):
    offers = world._offers("aws")
    zones = [replace(each, zone=zone) for zone in "ab" for each in offers]
    world._offers = lambda pool: zones
    world.restart()
    job = world.submit(job=THREE)
    world.connect(world.workers()[0])
    world.send(events.BootFailed(world.workers()[1].id, "no disk"))
    world.boot()
    world.boot()
    assert (world.job(job).state, len(world.launched())) == ("running", 4)
    assert {each.offer.zone for each in staying(world)} == {"a"}


def test_a_partial_launch_that_cannot_be_completed_is_given_back(world):
    job = world.submit(job=THREE)
    world.connect(world.workers()[0])
    world.refuse = lambda launch: NoCapacity("none")
    world.send(events.BootFailed(world.workers()[1].id, "no disk"))
    world.advance(30)
    assert not staying(world)
    assert world.why(job).code == "no_capacity"

    world.refuse = lambda launch: None
    world.advance(300)
    world.boot()
    world.boot()
    assert world.job(job).state == "running"


def test_a_new_image_boots_a_few_workers_first_and_then_the_rest(make_world):
    world = make_world({"aws": cloud_pool(TYPES)}, defaults=True)
    job = world.submit(job={"nodes": 5})
    assert "The last 2 are launched once others have booted." in world.why(job).message
    world.boot()
    world.boot()
    assert (world.job(job).state, len(world.launched())) == ("running", 5)


def test_two_gangs_under_one_limit_run_one_after_the_other(make_world):
    world = make_world({"aws": cloud_pool(TYPES, max_workers=4)})
    first, second = world.submit(job=THREE), world.submit(job=THREE, cpus=2)
    world.boot()
    assert (world.job(first).state, len(world.launched())) == ("running", 3)
    assert "pool aws has 3 workers, and max_workers is 4" in world.why(second).message
    for rank in ranks(world, first):
        end(world, rank)
    world.boot()
    assert world.job(second).state == "running"


def serve_small_jobs_until_it_runs(world, gang):
    """End one small job at a time, and return how many that took."""
    for ended in range(100):
        if world.job(gang).state == "running":
            return ended
        world.advance(20)
        world.boot()
        if small := [each for each in world.state.attempts.values() if each.job != gang]:
            end(world, small[0])
    raise AssertionError(world.why(gang))


def test_small_jobs_do_not_starve_a_gang_of_lab_machines(lab):
    lab.submit(12)
    lab.advance(600, step=60)  # They have all started once their machines' probation is over.
    gang = lab.submit(job=THREE)
    lab.submit(200)
    assert "has 3 machines that could take it, 0 empty, and keeps 3" in lab.why(gang).message
    assert serve_small_jobs_until_it_runs(lab, gang) == 12


def test_small_jobs_do_not_starve_a_gang_under_a_limit(make_world):
    world = make_world({"aws": cloud_pool(TYPES, max_workers=3)})
    world.submit(12)
    world.boot()
    gang = world.submit(job=THREE)
    world.submit(200)
    assert serve_small_jobs_until_it_runs(world, gang) < 40


def test_a_short_job_may_use_a_machine_that_is_kept_for_a_gang(lab):
    lab.submit(job={"max_runtime": "10h"})
    lab.submit(job=THREE)
    short, long = (lab.submit(job={"max_runtime": each}, cpus=4) for each in ("1h", "20h"))
    assert [lab.job(each).state for each in (short, long)] == ["running", "queued"]


def test_a_gang_keeps_no_machine_while_too_few_take_work(lab):
    lab.submit(cpus=4)
    gang = lab.submit(job=THREE)
    small = lab.submit(cpus=4)
    assert lab.job(small).state == "queued"
    lab.command(next(each for each in lab.workers() if each.attempts), "drain")
    assert (lab.job(small).state, lab.job(gang).state) == ("running", "queued")


def test_a_ranks_failure_stops_the_rest_and_is_the_jobs(world):
    job = running(world)
    first, second, third = ranks(world, job)
    end(world, second, Outcome.FAILED, 7)
    assert {each.attempt for each in world.seen(effects.StopAttempt)} == {first.id, third.id}
    end(world, first, Outcome.FAILED, 1)
    end(world, third, Outcome.IDLE, 143)
    assert (world.job(job).state, world.job(job).exit_code) == ("failed", 7)
    assert "rank 1" in world.job(job).reason.message.lower()
    assert world.outcomes(job) == ["failed", "failed", "cancelled"]


def test_the_ranks_of_a_cancelled_gang_end_as_cancelled_and_keep_their_outputs(world):
    job = running(world, outputs=[{"path": "logs/", "rank": "all", "when": "always"}])
    world.send(events.Cancelled([job]))
    assert [each.keep_outputs for each in world.seen(effects.StopAttempt)] == [True] * 3
    first, *others = ranks(world, job)
    for rank in (first, *others):
        end(world, rank, Outcome.IDLE, 143, uploaded=1)
    peers = tuple((each.id, 1) for each in others)
    assert world.seen(effects.Publish) == [
        effects.Publish(first.container, first.id, 1, peers, True)
    ]
    world.send(events.Published(first.container, job))
    assert (world.job(job).state, world.job(job).reason.code) == ("cancelled", "cancelled")
    assert world.outcomes(job) == ["cancelled"] * 3


@both_stores
def test_a_lost_worker_restarts_the_gang_though_its_peers_fail_first(world):
    job = running(world)
    first, second, third = ranks(world, job)
    end(world, first, Outcome.FAILED, 1)
    world.restart_and_reconnect()
    end(world, second, Outcome.FAILED, 1)
    assert world.job(job).state == "running"
    world.set_instance(world.state.workers[third.worker].instance, state=InstanceState.TERMINATED)
    world.advance(400)
    world.boot()
    assert [(each.run, each.rank) for each in ranks(world, job)] == [(2, 0), (2, 1), (2, 2)]
    assert world.state.jobs.container_of[job].faults == 1


def test_a_retry_may_use_every_lab_machine_again(lab):
    job = running(lab, retries=1)
    for rank in ranks(lab, job):
        end(lab, rank, Outcome.FAILED, 1)
    assert [each.run for each in ranks(lab, job)] == [2, 2, 2]


def test_emptying_one_worker_moves_the_whole_gang_at_no_cost_in_retries(world):
    job = running(world)
    world.send(events.WorkerCommand(ranks(world, job)[1].worker, "drain", move=True))
    first, second, third = ranks(world, job)
    end(world, first, Outcome.FAILED, 1)
    for rank in (second, third):
        end(world, rank, Outcome.CANCELLED, 143)
    world.boot()
    assert (ranks(world, job)[0].run, world.state.jobs.container_of[job].faults) == (2, 0)


@both_stores
def test_the_uploads_of_all_ranks_are_published_together_even_after_a_restart(world):
    job = running(world)
    first, second, third = ranks(world, job)
    for rank, files in ((first, 0), (second, 2), (third, 0)):
        end(world, rank, uploaded=files)
    world.restart()
    publish = effects.Publish(first.container, first.id, 0, ((second.id, 2),))
    assert world.seen(effects.Publish) == [publish, publish]
    world.send(events.Published(first.container, job))
    assert world.job(job).state == "succeeded"
    assert {each.phase for each in ranks(world, job)} == {"ended"}


def test_limits_and_budgets_count_a_gang_whole(make_world):
    users = {"ann": {"limits": {"cpus": 4}}, "bob": {"budget": {"amount": 2.5, "per": "day"}}}
    world = make_world({"aws": cloud_pool(TYPES)}, users=users)
    world.submit(2, user="ann")
    limited = world.submit(user="ann", job=THREE)
    poor = world.submit(user="bob", job=THREE | {"max_runtime": "1h"})
    assert [world.why(each).code for each in (limited, poor)] == ["user_limit", "budget"]
    assert not any(each.offer.clustered for each in world.workers())
    with pytest.raises(events.Impossible, match=r"users\.ann\.limits\.cpus is 4"):
        world.submit(user="ann", job={"nodes": 5})


def test_a_gang_that_no_pool_could_hold_is_refused(lab):
    with pytest.raises(events.Impossible, match="needs 4 nodes, and could have at most 3"):
        lab.submit(job={"nodes": 4})


def test_a_gang_that_the_cost_cap_could_never_allow_is_refused(make_world):
    world = make_world({"aws": cloud_pool(TYPES)}, max_hourly_cost=4)
    world.submit(job={"nodes": 4})
    with pytest.raises(events.Impossible, match=r"max_hourly_cost is \$4"):
        world.submit(job={"nodes": 5})


def test_a_gang_takes_no_worker_that_would_expire_under_it(world):
    world.extras = {"lifetime": 3 * 3600}
    world.reload({"aws": cloud_pool(TYPES)}, idle_timeout="1h")
    world.restart()
    first = running(world, max_runtime="150m")
    world.advance(2 * 3600, step=3600)
    old = ranks(world, first)
    for rank in old:
        end(world, rank)
    second = running(world, max_runtime="150m")
    assert not {each.worker for each in old} & {each.worker for each in ranks(world, second)}


@pytest.mark.parametrize("other", [{"price": 9}, {"gpu": {"count": 1}}])
def test_a_type_of_which_there_could_be_too_few_hides_no_other(make_world, other):
    large = cloud_pool({"d": TYPES["c"] | other})
    world = make_world({"small": cloud_pool(TYPES, max_workers=2), "large": large})
    assert world.job(running(world)).state == "running"
    assert world.launched() == ["d"] * 3


def test_a_gang_that_a_reload_has_made_impossible_fails_in_time(world):
    world.refuse = lambda launch: NoCapacity("none")
    job = world.submit(job=THREE)
    world.reload({"aws": cloud_pool(TYPES, max_workers=2)})
    world.advance(3500, step=500)
    assert world.why(job).code == "unplaceable"
    world.advance(200, step=100)
    assert (world.job(job).state, world.job(job).reason.code) == ("failed", "unplaceable")
    assert "at most 2: pools.aws.max_workers is 2" in world.job(job).reason.message


def test_lab_machines_that_are_yet_to_be_measured_may_be_alike(make_world, tmp_path):
    world = make_world({"lab": static_pool(tmp_path, "a", "b", "c")})
    with pytest.raises(events.Impossible, match="at most 3"):
        world.submit(job={"nodes": 4})
    job = world.submit(job=THREE)
    for worker, arch in zip(world.workers(), ("amd64", "amd64", "arm64"), strict=True):
        assert world.why(job).code != "unplaceable"
        world.connect(worker, millicpus=4000, memory=16 * GiB, arch=arch)
    assert world.why(job).code == "unplaceable"


@pytest.mark.parametrize("cap", [2, "unlimited"])
def test_idle_workers_give_up_a_reservation_to_a_gang(make_world, cap):
    world = make_world({"aws": cloud_pool(TYPES)}, max_hourly_cost=cap, idle_timeout="10h")
    (offer,) = world._offers("aws")
    prepaid = replace(offer, price=0.01, prepaid=Prepaid(id="cr-1", count=3))
    world._offers = lambda pool: [offer, prepaid]
    world.restart()
    small = world.submit(2, cpus=4)
    world.boot()
    for each in small:
        world.end(each)
    gang = world.submit(job=THREE)
    world.advance(60)
    world.boot()
    assert world.job(gang).state == "running"
    assert [each.offer.prepaid_id for each in world.workers()] == ["cr-1"] * 3


def test_min_workers_does_not_take_back_the_room_that_was_made_for_a_gang(make_world):
    world = make_world({"aws": cloud_pool(TYPES, min_workers=2, max_workers=4)})
    world.boot()
    gang = world.submit(job=THREE)
    world.advance(60)
    world.boot()
    assert (world.job(gang).state, len(world.launched())) == ("running", 5)


def test_a_quota_that_is_too_low_for_a_gang_costs_no_instance_and_admits_a_smaller(world):
    def refuse(launch):
        return QuotaExceeded("vCPUs") if len(world.running_instances()) + launch.count > 2 else None

    world.refuse = refuse
    large = world.submit(job=THREE)
    world.advance(200)
    assert (world.why(large).code, world.instances) == ("quota", {})
    small = world.submit(job={"nodes": 2})
    world.boot()
    assert world.job(small).state == "running"


def test_each_gang_has_a_launch_of_its_own(world):
    world.submit(2, job=THREE)
    assert [each.launch.count for each in world.seen(effects.LaunchInstances)] == [3, 3]


@both_stores
def test_a_restart_between_two_ranks_ends_keeps_the_first_ones_excuse(world):
    job = running(world)
    first, *others = ranks(world, job)
    end(world, first, Outcome.LOST, None, blameless=True)
    world.restart_and_reconnect()
    for rank in others:
        end(world, rank, Outcome.FAILED, 1)
    world.boot()
    assert (ranks(world, job)[0].run, world.state.jobs.container_of[job].faults) == (2, 0)


def test_a_restart_between_two_ranks_ends_keeps_an_expiry_free(world):
    world.extras = {"lifetime": 3600}
    world.restart()
    job = running(world, checkpoint={"path": "saved/", "every": "10m"}, max_runtime="5h")
    first, *others = ranks(world, job)
    world.advance(3300, step=300)
    end(world, first, Outcome.PREEMPTED, 143, checkpoint_saved=False)
    world.restart_and_reconnect()
    for rank in others:
        end(world, rank, Outcome.PREEMPTED, 143)
    container = world.state.jobs.container_of[job]
    assert (container.faults, container.progress) == (0, 0)
    assert container.shape.outlasted


def test_a_gang_that_cannot_be_whole_does_not_keep_the_next_from_reserving(lab):
    lab.command(lab.workers()[0], "drain")
    lab.submit(cpus=4)
    lab.submit(job=THREE)
    pair = lab.submit(job={"nodes": 2})
    small = lab.submit(cpus=4)
    assert "keeps 2 for it" in lab.why(pair).message
    assert lab.job(small).state == "queued"
