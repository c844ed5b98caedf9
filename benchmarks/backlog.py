"""A very long queue: what it takes to hold, and to load again."""

import time

from benchmarks.rig import load, wire
from benchmarks.rig.daemon import Daemon
from benchmarks.rig.local import full_pool
from benchmarks.rows import Figure, Row, Run

_AFTERMATH = 3.0
"""For how long a restarted daemon is watched, while it takes its worker back and plans."""


def million(run: Run) -> list[Figure]:
    """Memory with 1,000,000 queued; then, after a kill, the time until a job is accepted."""
    count = run.count(1_000_000, least=load.LIST)
    with full_pool(run) as daemon:
        empty = daemon.resident_bytes()
        with daemon.watched("fill") as filling:
            took = load.fill(daemon, count)
        filled = daemon.resident_bytes()
        daemon.kill()
        down = _restart(daemon, load.job(count))
        with daemon.watched("restarted") as restarted:
            time.sleep(_AFTERMATH)
        loaded = daemon.resident_bytes()
        daemon.expect(running=1, queued=count + 1)
    return [
        Figure(f"memory for each of {count:,}", (filled - empty) / count, "B", at_most=500),
        Figure("the same after a restart", (loaded - empty) / count, "B", at_most=500),
        Figure("restart", down, "s", at_most=12),
        Figure("filling", count / took, "/s"),
        filling.figure("longest stall while filling"),
        restarted.figure("longest stall once serving again"),
    ]


def _restart(daemon: Daemon, job: bytes) -> float:
    began = time.monotonic()
    daemon.start()
    wire.send_all(daemon.url, [wire.submission(daemon.token, job)], clients=1)
    return time.monotonic() - began


ROWS = [Row("million", million)]
