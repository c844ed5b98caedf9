"""How long work stands still when the leader is lost."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.rig import load
from benchmarks.rig.children import until
from benchmarks.rig.daemon import Daemon, serving
from benchmarks.rig.stub_fleet import StubFleet, install_driver, stub_fleet
from benchmarks.rows import Figure, Row, Run, check

_STUBS = 16
_FAULTS = {"a kill": signal.SIGKILL, "a pause": signal.SIGSTOP}


def failover(run: Run) -> list[Figure]:
    """From the leader's end until the other daemon starts a container, with 100,000 queued.

    It takes --database, and without that has no figures.
    """
    if not run.database:
        return []
    count, figures = run.count(100_000, least=load.LIST), []
    with stub_fleet(run, warm=_STUBS, most=_STUBS) as fleet, _second(run, fleet) as second:
        leader, follower = fleet.daemon, second
        leader.client.command_pools("pause")
        load.fill(leader, count + count // 10)
        leader.client.command_pools("resume")
        for fault, number in _FAULTS.items():
            took = _stand_still(fleet, leader, number)
            queued = follower.client.counts()["queued"]
            check(queued >= count, f"only {queued:,} were left in the queue")
            figures.append(Figure(f"after {fault}", took, "s", 10 if fault == "a kill" else None))
            follower.client.command_pools("pause")
            leader.kill()
            leader.start()
            leader, follower = follower, leader
            leader.client.command_pools("resume")
    return figures


def _stand_still(fleet: StubFleet, leader: Daemon, fault: signal.Signals) -> float:
    before = fleet.tally().started
    leader.until(lambda: fleet.tally().started > before, "containers to start")
    os.kill(leader.pid, fault)
    began = time.monotonic()
    time.sleep(0.2)  # For the orders that were on their way.
    before = fleet.tally().started
    until(lambda: fleet.tally().started > before, "work to resume", interval=0.02)
    return time.monotonic() - began


@contextlib.contextmanager
def _second(run: Run, fleet: StubFleet) -> Iterator[Daemon]:
    (directory := run.directory / "second").mkdir()
    install_driver(directory)
    with serving(replace(run, directory=directory), fleet.pool) as daemon:
        yield daemon


ROWS = [Row("failover", failover)]
