"""Containers a second, from the first submit until the last result is committed."""

import time
from collections.abc import Iterable

from benchmarks.rig import load
from benchmarks.rig.daemon import Daemon
from benchmarks.rig.local import one_worker
from benchmarks.rig.stub_fleet import stub_fleet
from benchmarks.rows import Figure, Row, Run, check

_STUBS = 64
SLOTS = 16


def instant_containers(run: Run) -> list[Figure]:
    """20,000 containers that take no time, on 64 stub workers of one slot each, over SSH."""
    count = run.count(20_000, least=_STUBS)
    with stub_fleet(run, warm=_STUBS, most=_STUBS) as fleet:
        daemon = fleet.daemon
        with daemon.watched() as stall:
            began, cpu = time.time(), daemon.cpu_seconds()
            load.fill(daemon, count)
            daemon.until(lambda: fleet.tally().forgotten >= count, "the containers to end")
            cpu = daemon.cpu_seconds() - cpu
        daemon.expect(succeeded=count)
        tally = fleet.tally()
    check(tally.started == count, f"{count} containers were started {tally.started} times")
    return [
        Figure("containers", count / (tally.last_forgotten_at - began), "/s", at_least=1000),
        Figure("daemon's CPU for each", cpu / count * 1000, "ms"),
        stall.figure(),
    ]


def run_batch(daemon: Daemon, bodies: Iterable[bytes]) -> float:
    """Submit the lists of jobs, and return the seconds until all have ended."""
    began = time.monotonic()
    for body in bodies:
        last = daemon.client.submit(body).ids[-1]
    # Counting all along would cost the daemon more than waiting for one job does.
    daemon.await_end(last)
    unfinished = ["queued", "running"]
    daemon.until(lambda: not daemon.client.counts(states=unfinished).total(), "the rest", 0.02)
    return time.monotonic() - began


def real_processes(run: Run) -> list[Figure]:
    """3,000 of `true` as a real process, on one local worker with 16 slots."""
    count = run.count(3000, least=SLOTS)
    with one_worker(run, SLOTS) as daemon:
        with daemon.watched() as stall:
            cpu = daemon.cpu_seconds()
            seconds = run_batch(daemon, load.in_lists(count))
            cpu = daemon.cpu_seconds() - cpu
        daemon.expect(succeeded=count)
    return [
        Figure("processes", count / seconds, "/s", at_least=200),
        Figure("daemon's CPU for each", cpu / count * 1000, "ms"),
        stall.figure(),
    ]


ROWS = [Row("instant", instant_containers), Row("true", real_processes)]
