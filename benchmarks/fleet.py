"""What a large fleet costs to launch, and to keep."""

import time

from benchmarks.rig.stub_fleet import stub_fleet
from benchmarks.rows import Figure, Row, Run, check

_IDLE_WORKERS = 100


def launches(run: Run) -> list[Figure]:
    """A burst of 1,000 jobs that each need a worker of their own, on an instant cloud."""
    count = run.count(1000)
    jobs = [{"command": ["sleep", str(86400 + number)]} for number in range(count)]
    with stub_fleet(run, warm=0, most=count) as fleet:
        with fleet.daemon.watched() as stall:
            began = time.time()
            fleet.daemon.client.submit(jobs)
            fleet.daemon.until(lambda: fleet.tally().started >= count, "the jobs to start")
        fleet.daemon.expect(running=count)
        asked_at, tally = fleet.launch_times(), fleet.tally()
    check(len(asked_at) == count, f"{len(asked_at)} workers were launched for {count} jobs")
    return [
        Figure(f"until {count:,} are requested", max(asked_at) - began, "s", at_most=10),
        Figure("until all run their job", tally.last_started_at - began, "s"),
        stall.figure(),
    ]


def idle(run: Run) -> list[Figure]:
    """The daemon's CPU over a minute with 100 stub workers and no jobs."""
    span = run.count(60, least=2)
    with stub_fleet(run, warm=_IDLE_WORKERS, most=_IDLE_WORKERS) as fleet:
        daemon = fleet.daemon
        began, cpu = time.monotonic(), daemon.cpu_seconds()
        time.sleep(span)
        share = (daemon.cpu_seconds() - cpu) / (time.monotonic() - began)
        # Afterwards, since answering the probe is more work than idling.
        with daemon.watched() as stall:
            time.sleep(span / 3)
        steady = daemon.ready_workers() == fleet.tally().greeted == _IDLE_WORKERS
        check(steady, "the workers did not all stay connected")
    return [Figure("CPU", share * 100, "% of a core", at_most=2), stall.figure()]


ROWS = [Row("launches", launches), Row("idle", idle)]
