"""How long a command keeps its user waiting."""

import os
import statistics
import subprocess
import time

from benchmarks.rig import load
from benchmarks.rig.daemon import DISPATCHER, Daemon
from benchmarks.rig.local import full_pool
from benchmarks.rows import Figure, Row, Run, check

_CALLS = 5


def list_jobs(run: Run) -> list[Figure]:
    """`dispatcher jobs` from its start to its exit, with 10,000 queued."""
    count = run.count(10_000)
    with full_pool(run) as daemon:
        load.fill(daemon, count)
        with daemon.watched() as stall:
            took = statistics.median(_call(daemon) for _ in range(_CALLS))
        daemon.expect(running=1, queued=count)
    return [Figure("dispatcher jobs", took, "s", at_most=0.5), stall.figure()]


def _call(daemon: Daemon) -> float:
    env = {**os.environ, "DISPATCHER_URL": daemon.url, "DISPATCHER_TOKEN": daemon.token}
    began = time.monotonic()
    done = subprocess.run([*DISPATCHER, "jobs"], env=env, capture_output=True, check=False)
    took = time.monotonic() - began
    listed = done.returncode == 0 and b"queued" in done.stdout
    check(listed, f"`dispatcher jobs` listed no queued job: {done.stderr.decode()[-500:]}")
    return took


ROWS = [Row("jobs", list_jobs)]
