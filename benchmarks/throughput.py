"""Containers a second, from the first submit until the last result is committed."""

import time
from typing import NamedTuple

from benchmarks.rig import load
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


class Batch(NamedTuple):
    """What a batch took: the seconds until its end, those of the daemon's CPU, and a stall."""

    seconds: float
    cpu_seconds: float
    stall: Figure


def run_processes(run: Run, count: int) -> Batch:
    """Run so many of `true`, no two with the same arguments, on one local worker."""
    with one_worker(run, SLOTS) as daemon:
        with daemon.watched() as stall:
            began, cpu = time.monotonic(), daemon.cpu_seconds()
            for body in load.in_lists(count):
                last = daemon.client.submit(body).ids[-1]
            # Counting all along would cost the daemon more than waiting for one job does.
            daemon.await_end(last)
            unfinished = ["queued", "running"]
            daemon.until(
                lambda: not daemon.client.counts(states=unfinished).total(), "the rest", 0.02
            )
            took, cpu = time.monotonic() - began, daemon.cpu_seconds() - cpu
        daemon.expect(succeeded=count)
    return Batch(took, cpu, stall.figure())


def real_processes(run: Run) -> list[Figure]:
    """3,000 of `true` as a real process, on one local worker with 16 slots."""
    count = run.count(3000, least=SLOTS)
    batch = run_processes(run, count)
    return [
        Figure("processes", count / batch.seconds, "/s", at_least=200),
        Figure("daemon's CPU for each", batch.cpu_seconds / count * 1000, "ms"),
        batch.stall,
    ]


ROWS = [Row("instant", instant_containers), Row("true", real_processes)]
