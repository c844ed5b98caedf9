"""What the agent makes of a real H100's answers, which `tests/support/record_gpu.py` recorded."""

import json
import subprocess
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from dispatcher.agent.base import processes
from dispatcher.agent.base.attempt_dir import AttemptDir
from dispatcher.agent.gpu import activity, gpus
from tests.agent.test_gpus import verify
from tests.support.record_gpu import INTERVAL

RECORDING = Path(__file__).with_name("recordings") / "h100.jsonl"
MACHINE, *SCANS = map(json.loads, RECORDING.read_text().splitlines())
MiB = 2**20


def answer(nvidia, recorded):
    """Has the fake driver give these answers."""
    for name, value in recorded.items():
        device = None if name in ("driver", "cuda", "count", "cuda_count") else 0
        nvidia.fail(device, **{name: value["error"] if isinstance(value, dict) else 0})
        rows = value if isinstance(value, list) else [[value]]
        nvidia.set(device, **{name: "\n".join(" ".join(map(str, row)) for row in rows)})


@pytest.fixture
def replayed(nvidia, tmp_path):
    """The device at each scan, by what its processes were doing. They belong to a-0 and a-1."""
    home = tmp_path / "homes" / "home"
    programs = [subprocess.Popen(["sleep", "600"]) for _ in SCANS[-1]["pids"]]
    pids = {old: new.pid for old, new in zip(SCANS[-1]["pids"], programs, strict=True)}

    def replay():
        pynvml.nvmlLib = pynvml.CDLL(str(nvidia.directory / "libnvidia-ml.so.1"))
        answer(nvidia, MACHINE)
        scanner = gpus.GpuScanner(home, activity=activity.ActivityTracker(home))
        seen = defaultdict(list)
        for number, scan in enumerate(SCANS):
            activity.time = SimpleNamespace(monotonic=lambda now=number * INTERVAL: now)
            doing = scan.pop("doing")
            for index, pid in enumerate(map(pids.get, scan.pop("pids"))):
                (folder := home / "attempts" / f"a-{index}").mkdir(parents=True, exist_ok=True)
                tenant = [pid, processes.identity(pid), [MACHINE["uuid"]], []]
                AttemptDir(folder).try_write("tenant.json", tenant)
            scan["processes"] = [(pids[pid], memory) for pid, memory in scan["processes"]]
            if isinstance(scan["working"], list):
                scan["working"] = [(pids[pid], sm, mem) for pid, _, sm, mem, *_ in scan["working"]]
            answer(nvidia, scan)
            [device], _ = scanner.scan()
            seen[doing].append(asdict(device))
        return seen

    home.mkdir(parents=True)
    yield processes.call_in_child(replay, 60)
    for program in programs:
        program.kill()
        program.wait()


def idle(scans, attempt):
    """Returns, for each scan, the seconds that count towards the flag and towards the stop."""
    return [scan["idle"].get(attempt) for scan in scans]


def test_it_passes_verification_with_the_figures_that_nvidia_smi_prints(nvidia):
    answer(nvidia, MACHINE | {"used": SCANS[0]["used"]})
    found = verify()
    [gpu] = found.pop("gpus")
    assert found == {"cuda": "13.0", "driver_version": "580.178.04", "gpu_fault": None}
    assert (gpu["model"], gpu["capability"], gpu["fault"]) == ("NVIDIA H100 80GB HBM3", "9.0", None)
    assert gpu["memory"] == 81559 * MiB
    assert gpu["memory_used"] < 4 * MiB  # The driver's own 480 MiB are nobody's use.


def test_each_attempt_is_counted_the_memory_of_its_own_process(replayed):
    assert replayed["compute"][-1]["shares"] == {"a-0": 838 * MiB}
    assert replayed["hold hold"][-1]["shares"] == {"a-0": 838 * MiB, "a-1": 838 * MiB}
    assert not any(scan["busy"] or scan["fault"] for scans in replayed.values() for scan in scans)


def test_kernels_bursts_and_copies_are_work(replayed):
    assert [scan["utilisation"] for scan in replayed["burst"]] == [0] * 4
    for doing in "compute", "burst", "copy", "compute hold", "compute burst":
        assert idle(replayed[doing], "a-0") == [None] * 4, doing


def test_idle_time_counts_from_the_end_of_work_though_its_samples_change_their_timestamps(replayed):
    counting = [None, [0, 0], [2, 2], [4, 4]]
    assert idle(replayed["hold"], "a-0") == counting
    assert idle(replayed["hold hold"], "a-0") == counting


def test_a_job_whose_bursts_the_driver_credits_to_its_neighbour_is_not_stopped(replayed):
    assert [to_stop for _, to_stop in idle(replayed["compute burst"], "a-1")] == [0] * 4
    assert idle(replayed["hold hold"], "a-1")[-1] == [20, 6]
