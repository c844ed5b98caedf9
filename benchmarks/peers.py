"""The same real processes under dispatcher and under its peers, one after another.

Each is timed from its submission until it reports the last end, with its workers ready before.
Each is given one array of tasks that all ask for the same, and nothing probes it meanwhile.
"""

import contextlib
import importlib.util
import json
import re
import subprocess
import sys
import time

from benchmarks.rig.children import need_programs, until
from benchmarks.rig.local import one_worker
from benchmarks.rows import Figure, Row, Run, check
from benchmarks.throughput import SLOTS, run_batch
from tests.support import slurm

_PROCESSES = 2000
_SLURM_SETTINGS = {
    r"CPUs=\d+": f"CPUs={SLOTS}",
    r"\Z": "MaxArraySize=100001\nMaxJobCount=200000\n",
}
"""What differs from the tests' cluster, which already schedules with no delay."""


def beside_hyperqueue(run: Run) -> list[Figure]:
    """2,000 of `true` on 16 slots, under dispatcher, HyperQueue, Slurm and xargs. Needs root."""
    count = run.count(_PROCESSES, least=SLOTS)
    need_programs("unshare", "ip", "slurmctld", "slurmd", "sbatch", "munged", "xargs")
    check(importlib.util.find_spec("hyperqueue"), "HyperQueue is missing; use `make bench`")
    rates = {
        "dispatcher": count / _dispatcher(run, count),
        "HyperQueue": count / _hyperqueue(run, count),
        "xargs": count / _xargs(count),
        "Slurm": count / _slurm(run, count),
    }
    lead = rates["dispatcher"] / rates["HyperQueue"]
    figures = [Figure(name, rate, "/s") for name, rate in rates.items()]
    return [*figures, Figure("dispatcher over HyperQueue", lead, "times", at_least=1)]


def _dispatcher(run: Run, count: int) -> float:
    array = json.dumps({"command": ["true", "{{index}}"], "array": count}).encode()
    with one_worker(run, SLOTS) as daemon:
        daemon.await_end(daemon.client.submit({"command": ["true"]}).ids[0])
        seconds = run_batch(daemon, [array])
        daemon.expect(succeeded=count + 1)
    return seconds


def _hyperqueue(run: Run, count: int) -> float:
    (directory := run.directory / "hyperqueue").mkdir()
    in_namespace = 'hostname localhost && ip link set lo up && exec "$@"'
    command = ["unshare", "--net", "--uts", "sh", "-c", in_namespace, "sh", sys.executable]
    command += ["-m", "benchmarks.rig.hyperqueue_batch", str(directory), str(count), str(SLOTS)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    check(not done.returncode, f"HyperQueue failed: {done.stderr[-2000:]}")
    ran = len(list(directory.glob(f"logs-{count}/*.stdout")))
    check(ran == count, f"HyperQueue ran {ran} of {count} tasks")
    return float(done.stdout.splitlines()[-1])


def _xargs(count: int) -> float:
    numbers = "\n".join(map(str, range(count)))
    began = time.monotonic()
    command = ["xargs", "--max-args=1", f"--max-procs={SLOTS}", "true"]
    done = subprocess.run(command, input=numbers, text=True, check=False)
    check(not done.returncode, f"xargs exited with {done.returncode}")
    return time.monotonic() - began


def _slurm(run: Run, count: int) -> float:
    """Run the processes as one job array, whose script is `true` itself."""
    (directory := run.directory / "slurm").mkdir()
    config = slurm.CONFIG
    for pattern, replacement in _SLURM_SETTINGS.items():
        config = re.sub(pattern, replacement, config)
    with contextlib.closing(slurm.Slurm(directory, config)) as cluster:
        cluster.wait()
        began = time.monotonic()
        cluster.submit(f"--array=1-{count}", f"--chdir={directory}", input="#!/bin/true\n")
        until(lambda: not cluster.output("squeue", "--noheader"), "Slurm's array", interval=1)
        seconds = time.monotonic() - began
        ran = len(cluster.output("squeue", "--noheader", "--array", "--states=CD").splitlines())
    check(ran == count, f"Slurm completed {ran} of {count} tasks")
    return seconds


ROWS = [Row("peers", beside_hyperqueue)]
