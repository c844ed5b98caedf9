"""How soon a real process starts on a warm worker, by the time that the process itself prints."""

import itertools
import math
import statistics
import time
from collections.abc import Sequence

from benchmarks.rig.daemon import Daemon
from benchmarks.rig.local import one_worker
from benchmarks.rows import Figure, Row, Run

_REST = 0.02
"""Lets the last job's clean-up end, so that each submit finds the worker idle."""


def submit_to_start(run: Run) -> list[Figure]:
    """From before the request until the process runs; 500 jobs, one at a time."""
    count, sent_at = run.count(500, least=10), {}
    with one_worker(run, slots=1) as daemon:
        with daemon.watched() as stall:
            for number in range(count):
                now = time.time()
                [id] = daemon.client.submit(_clock_job(number)).ids
                sent_at[id] = now
                time.sleep(_REST)
                daemon.await_end(id)
                time.sleep(_REST)
        daemon.expect(succeeded=count)
        waits = [_printed_time(daemon, id) - sent for id, sent in sent_at.items()]
    return [
        Figure("median", statistics.median(waits) * 1000, "ms", at_most=25),
        Figure("99th percentile", _percentile(waits, 0.99) * 1000, "ms", at_most=100),
        stall.figure(),
    ]


def exit_to_start(run: Run) -> list[Figure]:
    """From one process's last act to the next one's first; 500 jobs queued for one slot."""
    count = run.count(500, least=10)
    with one_worker(run, slots=1) as daemon:
        with daemon.watched() as stall:
            ids = daemon.client.submit([_clock_job(number) for number in range(count)]).ids
            daemon.await_end(ids[-1])
        daemon.expect(succeeded=count)
        times = sorted(_printed_time(daemon, id) for id in ids)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    return [Figure("median", statistics.median(gaps) * 1000, "ms", at_most=25), stall.figure()]


def _clock_job(number: int) -> dict[str, object]:
    return {"command": ["date", "+%s.%N"], "env": {"NUMBER": str(number)}}


def _printed_time(daemon: Daemon, id: str) -> float:
    return float(daemon.client.logs(id))


def _percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


ROWS = [Row("submit-to-start", submit_to_start), Row("exit-to-start", exit_to_start)]
