"""Jobs whose GPUs do nothing: what counts as work, the flag, the warning and the stop."""

import itertools
from types import SimpleNamespace

import pytest

from dispatcher.agent.gpu import activity
from dispatcher.agent.gpu.boards import Board, Device
from tests.agent.conftest import Runs
from tests.agent.test_checkpoints import IDLE, checkpoint, contents
from tests.support.amd import FakeAmd
from tests.support.system import until

NOT_SUPPORTED, UNKNOWN_ERROR = 3, 999
KERNELS, MEMORY, ENCODER = "samples_1", "samples_2", "samples_3"
NEW_BURST = "0 40"
"""A buffer that holds a new busy sample each time that it is read."""
LIMIT = 0.2
FLAG_SOON = {"supervisor.gpu_idle.FLAG_AFTER": LIMIT}


def start(agent, name, gpus, **spec):
    """Returns the pid of the job's shell."""
    agent.logs["stdout"] = b""
    agent.start(f"echo $$; {IDLE}", attempt=name, gpus=gpus, **spec)
    return int(agent.line())


def heard(agent, op):
    return {message["attempt"] for message in agent.heard if message["op"] == op}


def outlast(agent, gpus, attempt="control", **spec):
    """Runs an idle job with a longer limit, by whose end any other idle job has been warned."""
    agent.start(IDLE, attempt=attempt, gpus=gpus, gpu_idle_timeout=5 * LIMIT, **spec)
    result = agent.result()
    assert (result["attempt"], result["outcome"]) == (attempt, "gpu_idle")


def test_any_sign_of_work_and_any_unknown_reading_keep_a_job(nvidia, watchful):
    uuids = nvidia.install(9)
    nvidia.set(0, **{KERNELS: "7 90\n8 0"})  # Work from before the job.
    nvidia.fail(0, **{ENCODER: NOT_SUPPORTED})
    nvidia.set(1, utilisation=1)
    nvidia.set(2, **{KERNELS: NEW_BURST})
    nvidia.set(3, **{MEMORY: NEW_BURST})
    nvidia.set(4, decoder=30)
    nvidia.fail(5, utilisation=UNKNOWN_ERROR)
    nvidia.set(7, utilisation=80)
    jobs = {name: [uuids[n]] for n, name in enumerate(("light", "bursts", "copies", "video"), 1)}
    jobs |= {"unknown": [uuids[5]], "one-of-two": uuids[6:8], "slice": nvidia.slice(8, 1)}
    agent = watchful(**FLAG_SOON)
    for name, gpus in jobs.items():
        start(agent, name, gpus, gpu_idle_timeout=LIMIT)
    outlast(agent, uuids[:1])
    assert heard(agent, "gpu_idle") == {"control"}


@pytest.mark.parametrize("stack", ["cuda", "rocm"])
def test_without_a_sample_buffer_a_job_that_has_its_gpu_open_is_only_flagged(
    nvidia, watchful, tmp_path, monkeypatch, stack
):
    if stack == "cuda":
        uuids = nvidia.install(2)
        for index in range(2):
            nvidia.fail(index, **{KERNELS: NOT_SUPPORTED})
    else:
        (amd := FakeAmd(tmp_path / "root", monkeypatch)).install([1, 2])
        (amd.directory / amd.KFD / "proc").mkdir()
        uuids = [f"GPU-{serial:016x}" for serial in (1, 2)]
        amd.set(1, gpu_busy_percent=0)
    nvidia.set(0, utilisation=50)
    agent = watchful(**FLAG_SOON)
    pid = start(agent, "open", uuids[:1], gpu_stack=stack, gpu_idle_timeout=LIMIT)
    if stack == "cuda":
        nvidia.set(0, processes=f"{pid} 1000", utilisation=0)
    else:
        amd.compute(0, pid)
        amd.set(0, gpu_busy_percent=0)
    agent.until(lambda: heard(agent, "gpu_idle"))
    outlast(agent, uuids[1:], gpu_stack=stack)
    flags = [m["flag"] for m in agent.heard if (m["op"], m.get("attempt")) == ("gpu_idle", "open")]
    assert flags[0] and not any(flag and flag["is_warning"] for flag in flags)


def test_beside_a_neighbour_at_work_a_job_is_flagged_and_stopped_only_once_that_rests(
    nvidia, watchful
):
    shared, other = nvidia.install(2)
    nvidia.set(0, utilisation=90)
    agent = watchful(**FLAG_SOON)
    worker = start(agent, "worker", [shared])
    start(agent, "sleeper", [shared], gpu_idle_timeout=LIMIT)
    nvidia.set(0, working=f"{worker} 50 0\n1 40 0")  # Process 1 is nobody's, like MPS's server.
    outlast(agent, [other])
    assert heard(agent, "gpu_idle") == {"control"}

    nvidia.set(0, working=f"{worker} 90 0")
    agent.until(lambda: "sleeper" in heard(agent, "gpu_idle"))
    outlast(agent, [other], attempt="second-control")
    assert "worker" not in heard(agent, "gpu_idle")

    nvidia.set(0, working=f"{worker} 0 0", utilisation=0)
    assert agent.result()["attempt"] == "sleeper"


def test_the_flag_clears_on_work_or_an_unknown_reading_and_a_new_agent_repeats_it(nvidia, watchful):
    uuids = nvidia.install()
    agent = watchful(**FLAG_SOON)
    pid = start(agent, "a-1", uuids)
    agent.until(lambda: heard(agent, "gpu_idle"))
    flag = {"message": "Its GPU did nothing in the last 0.2s.", "is_warning": False}
    changes = [
        lambda: nvidia.set(0, **{KERNELS: "5 100"}),
        lambda: nvidia.set(0, processes=f"{pid} 1000"),
    ]
    for change in changes:  # Each is seen by one scan, so the count must begin anew.
        file = agent.attempts / "a-1" / "gpu_idle.json"
        before = file.stat().st_mtime_ns
        change()
        until(lambda: file.stat().st_mtime_ns != before and "message" in file.read_text())  # noqa: B023
    nvidia.fail(0, utilisation=NOT_SUPPORTED)
    until(lambda: file.read_text() == "null")
    nvidia.fail(0, utilisation=0)
    until(lambda: "message" in file.read_text())

    agent = watchful(epoch=2)
    agent.send("follow", attempt="a-1", offsets={})
    assert agent.next("gpu_idle")["flag"] == flag
    nvidia.set(0, utilisation=70)
    assert agent.next("gpu_idle")["flag"] is None
    assert agent.logs["stderr"] == b""


def test_time_between_scans_that_are_far_apart_is_not_idle_time(monkeypatch, tmp_path):
    now = itertools.accumulate([0, 2, 2, 60, 2, 2])
    monkeypatch.setattr(activity, "time", SimpleNamespace(monotonic=lambda: next(now)))
    tracker, seen = activity.ActivityTracker(tmp_path), []
    for _ in range(6):
        device = Device("GPU-1", "rocm", utilisation=0, processes=[], shares={"a-1": 0})
        tracker.update([Board("rocm", 0, devices=[device])])
        seen.append(device.idle.get("a-1"))
    assert seen == [None, [0, 0], [2, 2], None, [0, 0], [2, 2]]


@pytest.mark.parametrize(("idle_timeout", "uploaded"), [(None, 1), (3600, 2)])
def test_the_stop_saves_the_checkpoint_and_always_outputs_or_a_persons_edits(
    nvidia, watchful, daemon, idle_timeout, uploaded
):
    uuids = nvidia.install(2)
    nvidia.set(0, utilisation=50)
    runs = Runs(watchful(), None)
    spec = {"gpus": uuids, "gpu_idle_timeout": LIMIT, "idle_timeout": idle_timeout}
    runs.start(
        f"touch log model; trap 'echo 7 >state/step; exit 0' TERM; echo ready; {IDLE}",
        spec=spec,
        checkpoint=checkpoint(),
        outputs=[{"path": "log", "always": True}, "model"],
    )
    runs.agent.line()
    nvidia.set(0, utilisation=0)
    result = runs.agent.result()
    assert (result["outcome"], result["uploaded"]) == ("gpu_idle", uploaded)
    assert "`dispatcher rerun --resume` carries on" in result["message"]
    assert "its gpu_idle_timeout of 0.2s will stop it within 0.05s" in result["stderr"]
    assert list(map(contents, daemon.checkpoints)) == [{"step": b"7\n"}]
