"""Verifying GPUs with the real pynvml, on a fake driver library."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.nvidia import CRASH, HANG, FakeDriver, compile_driver
from tests.support.system import sh

NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST, MISMATCH = 3, 4, 15, 18
CUDA_OUT_OF_MEMORY, CUDA_DEVICES_UNAVAILABLE = 2, 46


def command(limit, busy=False):
    script = (
        f"import json, dispatcher.agent.gpu.gpus as g; print(json.dumps(g.verify({limit}, {busy})))"
    )
    return sys.executable, "-c", script


def verify(limit=60, busy=False):
    return json.loads(sh(*command(limit, busy)))


def faults(found):
    return [gpu["fault"] for gpu in found["gpus"]]


def test_each_device_is_read(nvidia):
    uuids = nvidia.install(2, "NVIDIA H100 80GB HBM3", 81559, "9.0", cuda=12100)
    device = {"model": "NVIDIA H100 80GB HBM3", "memory": 81559 * 2**20, "capability": "9.0"}
    device |= {"stack": "cuda", "target": None, "lasting": False, "busy": None}
    device |= {"utilisation": 0, "memory_used": 0}
    assert verify() == {
        "gpus": [{"uuid": uuid, **device, "fault": None} for uuid in uuids],
        "cuda": "12.10",
        "driver_version": "550.54.15",
        "gpu_fault": None,
    }


def test_a_reading_that_a_device_cannot_give_is_unknown_and_no_fault(nvidia):
    nvidia.install()
    nvidia.fail(0, memory=NOT_SUPPORTED, model=NO_PERMISSION)
    (gpu,) = verify()["gpus"]
    assert (gpu["memory"], gpu["model"], gpu["capability"], gpu["fault"]) == (
        None,
        None,
        "8.6",
        None,
    )


def test_a_function_that_an_old_driver_lacks_is_no_fault(tmp_path, monkeypatch):
    old = FakeDriver(tmp_path / "old", compile_driver(tmp_path / "old.so", "-DOLD_DRIVER"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(old.directory))
    old.install()
    (gpu,) = verify()["gpus"]
    assert (gpu["model"], gpu["capability"], gpu["fault"]) == ("NVIDIA A10G", None, None)
    assert gpu["memory"] == 23028 * 2**20


@pytest.mark.parametrize("call", ["handle", "uuid", "memory"])
def test_a_lost_device_is_a_fault_of_that_device_alone(nvidia, call):
    nvidia.install(2)
    nvidia.fail(1, **{call: GPU_IS_LOST})
    assert faults(verify()) == [None, "GPU 1: GPU is lost (NVML error 15)"]


@pytest.mark.parametrize(
    ("code", "words"), [(MISMATCH, "NVML error 18"), (HANG, "no answer within"), (CRASH, "crashed")]
)
def test_an_nvml_that_fails_hangs_or_crashes_is_reported(nvidia, code, words):
    nvidia.install()
    nvidia.fail(init=code)
    found = verify(limit=1 if code == HANG else 60)
    assert found["gpus"] == []
    assert words in found["gpu_fault"]


@pytest.mark.parametrize(
    ("code", "words"), [(999, "cuInit gives error 999"), (802, "error 802"), (HANG, "no answer")]
)
def test_gpus_on_which_cuda_does_not_start_are_faulty(nvidia, code, words):
    nvidia.install(2)
    nvidia.fail(cuinit=code)
    assert [words in fault for fault in faults(verify(limit=4))] == [True, True]


def test_gpus_that_cuda_does_not_count_are_faulty(nvidia):
    nvidia.install(2)
    nvidia.set(cuda_count=1)
    assert faults(verify()) == ["CUDA sees 1 of the 2 GPUs that NVML does"] * 2


def test_a_system_that_is_not_ready_yet_is_waited_for(nvidia):
    nvidia.install()
    # A FIFO answers 802 to exactly one call, and is gone before the next.
    answer = nvidia.directory / "answers" / "cuinit.error"
    os.mkfifo(answer)
    with subprocess.Popen(command(60), stdout=subprocess.PIPE) as check:
        with answer.open("w") as fifo:
            answer.unlink()
            fifo.write("802")
        assert faults(json.load(check.stdout)) == [None]


def test_cuda_that_lacks_memory_is_a_fault_only_on_a_machine_with_nothing_running(nvidia):
    nvidia.install()
    nvidia.fail(cuinit=CUDA_OUT_OF_MEMORY)
    assert faults(verify(busy=True)) == [None]
    assert faults(verify()) == ["CUDA does not start: cuInit gives error 2"]


@pytest.mark.parametrize(
    ("device", "errors", "words"),
    [
        (1, {"handle": GPU_IS_LOST}, "GPU 1: GPU is lost"),
        (1, {"memory": GPU_IS_LOST}, "GPU 1: GPU is lost"),
        (None, {"init": CRASH}, "NVML failed"),
        (None, {"cuinit": 999}, "cuInit gives error 999"),
    ],
)
def test_an_attempt_that_fails_on_a_broken_gpu_is_a_gpu_fault(nvidia, agent, device, errors, words):
    uuids = nvidia.install(2)
    ((call, code),) = errors.items()
    breaking = f"trap '' TERM; echo {code} > {nvidia.file(device, f'{call}.error')}"
    result = agent.run(f"{breaking}; exit 3", gpus=uuids[1:])
    assert (result["outcome"], result["exit_code"]) == ("gpu_fault", 3)
    assert words in result["message"]


@pytest.mark.parametrize(
    ("device", "errors"),
    [
        (0, {"handle": GPU_IS_LOST}),
        (None, {"cuinit": CUDA_OUT_OF_MEMORY}),
        (None, {"cuinit": CUDA_DEVICES_UNAVAILABLE}),
    ],
)
def test_the_trouble_of_other_gpus_and_attempts_is_no_gpu_fault(nvidia, agent, device, errors):
    uuids = nvidia.install(2)
    nvidia.fail(device, **errors)
    assert agent.run("exit 3", gpus=uuids[1:])["outcome"] == "failed"
