"""The real pynvml, on a fake driver library."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.nvidia import CRASH, HANG, FakeDriver, compile_driver
from tests.support.system import sh

NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST, MISMATCH = 3, 4, 15, 18


def command(limit):
    script = f"import json, dispatcher.agent.gpus as g; print(json.dumps(g.verify({limit})))"
    return sys.executable, "-c", script


def verify(limit=60):
    return json.loads(sh(*command(limit)))


def faults(found):
    return [gpu["fault"] for gpu in found["gpus"]]


def test_each_device_is_read(nvidia):
    uuids = nvidia.install(2, "NVIDIA H100 80GB HBM3", 81559, "9.0", cuda=12100)
    device = {"model": "NVIDIA H100 80GB HBM3", "memory": 81559 * 2**20, "capability": "9.0"}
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
