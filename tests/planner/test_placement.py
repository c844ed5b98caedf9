import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from dispatcher.core import events
from dispatcher.model.hardware import Gpu
from dispatcher.model.spec import JobSpec
from dispatcher.model.states import Outcome, WorkerState
from dispatcher.planner import planner
from dispatcher.planner.policy import precedence
from tests.support.world import cloud_pool, open_world

SMALL = {"cpus": 2, "memory": "8GiB", "price": 0.1}
LARGE = {"cpus": 16, "memory": "64GiB", "price": 0.8}
GPU = {"cpus": 8, "memory": "64GiB", "price": 4, "gpu": {"count": 4, "memory": "16GiB"}}
CATALOG = {"small": SMALL, "large": LARGE, "gpu": GPU}


def states(world, jobs):
    return [world.job(job).state for job in jobs]


def test_containers_start_by_priority_then_age_whatever_their_shape(make_world):
    world = make_world({"p": cloud_pool({"small": SMALL}, max_workers=1)})
    old = world.submit(cpus=2)
    young = world.submit(cpus=2, memory="1GiB")
    youngest = world.submit(cpus=2)
    urgent = world.submit(cpus=2, memory="2GiB", priority=500)
    world.boot()
    for job in (urgent, old, young, youngest):
        assert len(world.state.attempts) == 1
        assert world.job(job).state == "running"
        world.end(job)


def test_room_on_workers_that_exist_or_are_booting_is_used_before_a_launch(make_world):
    world = make_world({"p": cloud_pool({"large": LARGE})})
    jobs = [world.submit(cpus=10), world.submit(cpus=2)]
    world.boot()
    jobs += world.submit(2, cpus=2)
    assert (world.launched(), states(world, jobs)) == (["large"], ["running"] * 4)
    world.submit(cpus=1)
    assert world.launched() == ["large", "large"]


def test_a_burst_is_one_launch_of_just_enough_workers(make_world):
    world = make_world({"p": cloud_pool(CATALOG)})
    world.submit(21, cpus=1)
    world.advance(60)
    assert world.launched() == ["small"] * 11
    assert len({worker.launch for worker in world.workers()}) == 1


def test_containers_that_share_a_worker_each_get_their_own_gpus(make_world):
    world = make_world({"p": cloud_pool(CATALOG, max_workers=1)})
    two, one, another, waiting = (world.submit(gpu=count) for count in (2, 1, 1, 2))
    (worker,) = world.boot()
    held = [uuid for job in (two, one, another) for uuid in world.attempt(job).gpus]
    assert sorted(held) == [gpu.uuid for gpu in worker.hardware.gpus]
    world.end(one)
    assert world.job(waiting).state == "queued"
    world.end(another)
    assert set(world.attempt(waiting).gpus) == set(held[2:])


def test_a_cpu_job_prefers_room_on_a_worker_without_gpus(make_world):
    world = make_world({"p": cloud_pool(CATALOG, max_workers=2)})
    world.submit(cpus=10), world.submit(gpu=1)
    world.boot()
    assert world.attempt(world.submit(cpus=1)).instance_type == "large"


def test_older_small_jobs_do_not_crowd_a_job_out_of_the_worker_launched_for_it(make_world):
    world = make_world({"p": cloud_pool(CATALOG)})
    world.submit(4, cpus=2)
    gpu_job = world.submit(cpus=6, gpu=1)
    world.connect(next(worker for worker in world.workers() if worker.type_name == "gpu"))
    assert world.job(gpu_job).state == "running"
    assert world.launched().count("gpu") == 1


def test_an_idle_worker_is_terminated_after_the_idle_timeout_and_a_busy_one_never(make_world):
    world = make_world({"p": cloud_pool(CATALOG)}, idle_timeout="5m")
    job = world.submit()
    world.boot()
    world.advance(1000)
    world.end(job)
    world.advance(299)
    assert world.running_instances()
    world.advance(1)
    assert not world.running_instances()


def test_min_workers_are_kept_of_the_cheapest_type(make_world):
    world = make_world({"p": cloud_pool(CATALOG, min_workers=2)})
    world.submit(cpus=16)
    world.boot()
    world.advance(1000)
    assert sorted(worker.type_name for worker in world.workers()) == ["large", "small"]


def test_a_long_plan_keeps_its_order_across_slices_and_takes_up_each_shape_once(
    make_world, monkeypatch
):
    monkeypatch.setattr(planner, "STEPS_AT_ONCE", 3)
    world = make_world({"p": cloud_pool(CATALOG, max_workers=1)})
    first = world.submit(cpus=1)
    world.boot()
    ordered, order = [], precedence.turn_of
    monkeypatch.setattr(precedence, "turn_of", lambda *given: ordered.append(1) or order(*given))
    specs = [
        JobSpec(image="i", resources={"cpus": 1, "memory": f"{100 + n}MiB"}, priority=n)
        for n in range(1, 61)
    ]
    jobs = world.send(events.Submitted("admin", list(map(events.NewJob.of, specs)))).jobs
    assert states(world, [first, *jobs]) == ["running", *["queued"] * 59, "running"]
    assert len(ordered) < 2 * len(jobs)


def test_in_a_full_pool_a_cpu_job_leaves_a_dear_gpu_worker_to_go(make_world):
    types = {"cpu": {"cpus": 1, "memory": "4GiB", "price": 0.1}}
    types["gpu"] = {"cpus": 8, "memory": "64GiB", "price": 9, "gpu": {"count": 1}}
    world = make_world({"p": cloud_pool(types, max_workers=1)})
    on_gpu, on_cpu = world.submit(gpu=1), world.submit(cpus=1)
    world.boot()
    assert states(world, [on_gpu, on_cpu]) == ["running", "queued"]


def test_a_cpu_job_does_not_drain_the_worker_that_higher_priorities_wait_for(make_world):
    types = {"cpu": {"cpus": 1, "memory": "4GiB", "price": 0.1}}
    types["gpu"] = {"cpus": 8, "memory": "64GiB", "price": 9, "gpu": {"count": 1}}
    world = make_world({"p": cloud_pool(types, max_workers=1)})
    for _ in range(3):
        world.submit(gpu=1, priority=900)
    world.submit(cpus=1, priority=1)
    world.boot()
    assert [worker.mode for worker in world.state.workers.values()] == ["run"]


def test_a_long_plan_ends_though_many_groups_are_under_way_at_once(make_world, monkeypatch):
    monkeypatch.setattr(planner, "STEPS_AT_ONCE", 5)
    world = make_world({"p": cloud_pool({"four": {"cpus": 4, "memory": "8GiB", "price": 1}})})
    sweep = [JobSpec(image="i", resources={"memory": f"{100 + n}MiB"}) for n in range(20)]
    world.send(events.Submitted("admin", list(map(events.NewJob.of, sweep * 2))))
    assert len(world.state.workers) == 10


def test_a_full_pool_says_so_and_a_job_that_fits_goes_past_one_that_does_not(make_world):
    world = make_world({"p": cloud_pool(CATALOG, max_workers=1)})
    world.submit(cpus=1)
    world.boot()
    large, other_large, small = world.submit(cpus=8), world.submit(cpus=8), world.submit(cpus=1)
    assert states(world, [large, small]) == ["queued", "running"]
    assert world.why(other_large).code == "max_workers"
    assert world.why(other_large).message == (
        "Pool p has 1 worker, and max_workers is 1. Ahead of it: 1 job."
    )


def test_in_a_full_pool_an_idle_worker_of_the_wrong_type_makes_way_for_priority(make_world):
    world = make_world({"p": cloud_pool(CATALOG, max_workers=1)}, idle_timeout="1h")
    first, second = world.submit(2, cpus=2)
    world.boot()
    urgent = world.submit(gpu=1, priority=500)
    world.end(first)
    world.advance(10)
    world.boot()
    assert world.launched() == ["small", "gpu"]
    assert states(world, [urgent]) == ["running"]
    assert world.attempt(second).instance_type == "gpu"


def test_our_own_machine_fills_before_the_cloud_and_is_never_terminated(make_world):
    world = make_world({"here": {"driver": "local"}, "cloud": cloud_pool({"small": SMALL})})
    world.boot(millicpus=2000, memory=2**33, arch="arm64")
    first, second = world.submit(2, cpus=2)
    world.boot()
    assert [world.attempt(job).instance_type for job in (first, second)] == ["local", "small"]
    world.end(first), world.end(second)
    world.advance(1000)
    assert [worker.pool for worker in world.workers()] == ["here"]


def test_a_job_that_waits_for_our_own_machine_is_told_what_is_free(make_world):
    world = make_world({"here": {"driver": "local"}})
    (worker,) = world.boot(millicpus=4000, memory=2**33)
    _, waiting = world.submit(2, cpus=3, memory="1GiB")
    assert world.why(waiting).message == (
        f"Worker {worker.id} (local, pool here) has free: 1 CPU, 6,912 MiB of memory; "
        "the job needs 3 CPUs, 1 GiB of memory."
    )


def test_a_job_that_waits_beside_a_free_gpu_is_told_why_it_cannot_have_that(make_world):
    world = make_world({"here": {"driver": "local"}})
    large, small = Gpu("GPU-1", memory=80 * 2**30), Gpu("GPU-2", memory=16 * 2**30)
    world.boot(millicpus=4000, memory=2**33, gpus=(large, small))
    world.submit(gpu={"count": 0.5, "memory": "40GiB"})
    waiting = world.submit(gpu={"count": 0.25, "memory": "50GiB"})
    assert (
        "1 GPU (GPU-1 has 40 GiB of its memory left, and the job needs 50 GiB) "
        "(GPU-2 is not of the kind that the job asks for); the job needs"
    ) in world.why(waiting).message


def test_priority_zero_holds_a_job_until_it_is_raised(make_world):
    world = make_world({"p": cloud_pool(CATALOG)})
    job = world.submit(priority=0)
    assert (world.launched(), world.why(job).code) == ([], "held")
    world.send(events.Reprioritised(job, 1))
    assert (world.launched(), world.why(job).code) == (["small"], "booting")


JOBS = st.fixed_dictionaries(
    {
        "cpus": st.sampled_from([0, 0.5, 1, 2, 8]),
        "memory": st.sampled_from(["1GiB", "7GiB", "50GiB"]),
        "disk": st.sampled_from(["0", "600GiB"]),
        "gpu": st.sampled_from([0, 0, 1, 3]),
        "priority": st.integers(1, 3),
    }
)
ACTIONS = st.lists(
    JOBS | st.sampled_from(["boot", "end", "cancel", "wait", "restart"]), max_size=40
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(ACTIONS)
def test_whatever_happens_nothing_is_overcommitted_and_all_comes_to_an_end(actions):
    """The world checks the workers' capacity and the waiting reasons after every event."""

    def report_in():
        for worker in world.workers(WorkerState.BOOTING, WorkerState.UNREACHABLE):
            world.connect(worker, attempts=list(worker.attempts))

    def end(attempts):
        for attempt in attempts:
            world.send(events.AttemptEnded(attempt.worker, attempt.id, Outcome.SUCCEEDED, 0))

    pools = {"p": cloud_pool(CATALOG, max_workers=3)}
    with tempfile.TemporaryDirectory() as directory, open_world(Path(directory), pools) as world:
        jobs = []
        for action in actions:
            match action:
                case "boot":
                    report_in()
                case "end":
                    end(list(world.state.attempts.values())[:1])
                case "cancel":
                    world.send(events.Cancelled(jobs[-1:]))
                case "wait":
                    world.advance(70, step=35)
                case "restart":
                    world.restart()
                case _:
                    jobs.append(world.submit(**action))
            assert len(world.running_instances()) <= 3
        for _ in range(2 * len(jobs) + 3):
            report_in()
            end(list(world.state.attempts.values()))
            world.advance(70, step=35)
        assert set(states(world, jobs)) <= {"succeeded", "cancelled"}
        assert all(len(world.job(job).attempts) <= 1 for job in jobs)
        assert not world.workers()
        assert not world.running_instances()
