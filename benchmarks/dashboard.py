"""What the dashboard's list of jobs and its table of a sweep cost the daemon, in a large store."""

import json
import random
import statistics
import time
from collections.abc import Sequence
from itertools import chain
from typing import Any
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

from sqlalchemy import update

from benchmarks.rig.daemon import Daemon
from benchmarks.rig.local import full_pool
from benchmarks.rows import Figure, Row, Run, check
from dispatcher.model.records import Attempt
from dispatcher.model.shape import Shape
from dispatcher.model.states import JobState, Outcome, Phase
from dispatcher.model.units import GiB
from dispatcher.store import rows, schema
from dispatcher.store.bulk import inserting
from dispatcher.store.database import open_database
from dispatcher.store.history import History

_SMALL_SWEEPS = 40
_LONE_JOBS = 5
_REPEATS = 5
_LIST = "jobs/grouped"


def dashboard(run: Run) -> list[Figure]:
    """The dashboard's list and a sweep's table, with 100,000 queued and 300,000 finished."""
    large = run.count(100_000, least=100) // 10 * 10
    small = run.count(200_000 // _SMALL_SWEEPS, least=10) // 10 * 10
    with full_pool(run) as daemon:
        finished = [_sweep(daemon, f"old-{n}", small, True) for n in range(_SMALL_SWEEPS)]
        finished.append(done := _sweep(daemon, "done", large, True))
        queued = _sweep(daemon, "fit", large, False)
        daemon.client.submit([{"command": ["true"]}] * _LONE_JOBS)
        daemon.kill()
        _record_attempts(run, daemon, finished)
        daemon.start()
        everything = 1 + _SMALL_SWEEPS * small + 2 * large + _LONE_JOBS
        in_queue = large + _LONE_JOBS
        sweep, waiting = f"jobs/{done[0]}/sweep", f"jobs/{queued[0]}/sweep"
        with daemon.watched() as stall:
            figures = [
                _timed(daemon, f"the list, with all {everything:,} on its page", _LIST, everything),
                _timed(daemon, "its queued jobs", _LIST, in_queue, state="queued"),
                _timed(daemon, "one user's, who has them all", _LIST, everything, user="admin"),
                _timed(daemon, "that user's queue", "jobs", in_queue, user="admin", state="queued"),
                _timed(daemon, "one job by name", _LIST, 1, name=f"*fit-{large - 1}*"),
                _timed(daemon, "one sweep by label", _LIST, large, label="run=fit"),
                _timed(daemon, f"a queued sweep of {large:,}", waiting, large),
                _timed(daemon, f"a finished sweep of {large:,}", sweep, large),
                _timed(daemon, "sorted by a parameter", sweep, large, sort="parameter:lr"),
                _timed(daemon, "sorted by run time", sweep, large, sort="runtime"),
                _timed(daemon, "sorted by cost", sweep, large, sort="cost", order="descending"),
                _timed(daemon, "its middle page", sweep, large, sort="cost", offset=large // 2),
            ]
    return [*chain.from_iterable(figures), stall.figure()]


def _sweep(daemon: Daemon, name: str, size: int, is_finished: bool) -> Sequence[str]:
    grid = {"lr": [f"1e-{n}" for n in range(10)], "seed": list(range(size // 10))}
    job = {"command": ["true"], "name": name + "-{{index}}", "labels": {"run": name}}
    submission = daemon.client.submit({**job, "array": {"grid": grid}})
    if is_finished:
        daemon.client.cancel(submission=submission.id)
    return submission.ids


def _record_attempts(run: Run, daemon: Daemon, sweeps: Sequence[Sequence[str]]) -> None:
    """Running so many jobs would take too long, so each gets a made-up attempt and its charge."""
    chance, began = random.Random(0), time.time()
    attempts = inserting(schema.attempts, rows.ATTEMPTS.columns)
    charges = inserting(schema.costs, "subject day pool use user dollars")
    jobs, shape = schema.jobs, Shape(1000, GiB)
    with open_database(daemon.state_dir, run.database) as engine:
        [worker] = History(engine).workers(limit=1)

        def attempt(job: str, container: str) -> tuple[Any, ...]:
            made_up = Attempt(
                id=f"a{job[1:]}",
                container=container,
                number=1,
                worker=worker.id,
                instance_type=worker.type_name,
                shape=shape,
                gpus=(),
                job=job,
                share=1,
                phase=Phase.ENDED,
                assigned_at=began,
                started_at=began,
                ended_at=began + 600 * chance.random(),
                outcome=Outcome.SUCCEEDED,
            )
            return rows.ATTEMPTS.values(made_up)

        day = int(began // 86400)
        for ids in sweeps:
            ending = update(jobs).where(jobs.c.id >= ids[0], jobs.c.id <= ids[-1])
            ending = ending.values(state=JobState.SUCCEEDED.value, reason=None, exit_code=0)
            with engine.begin() as db:
                ended = db.execute(ending.returning(jobs.c.id, jobs.c.container)).all()
                attempts.run(db, (attempt(*each) for each in ended))
                dollars = ((id, day, worker.pool, "work", "admin", chance.random()) for id in ids)
                charges.run(db, dollars)


def _timed(daemon: Daemon, label: str, path: str, total: int, /, **query: object) -> list[Figure]:
    url = f"{daemon.url}/api/v1/{path}?{urlencode(query)}"
    request = Request(url, headers={"Authorization": f"Bearer {daemon.token}"})
    opener, times = build_opener(ProxyHandler({})), []
    cpu_before = daemon.cpu_seconds()
    for _ in range(_REPEATS):
        began = time.monotonic()
        with opener.open(request) as response:
            reply = json.load(response)
        times.append(time.monotonic() - began)
        check(reply["items"] and reply["total"] == total, f"{label}: {reply['total']} jobs")
    cpu = (daemon.cpu_seconds() - cpu_before) / _REPEATS
    return [
        Figure(label, statistics.median(times) * 1000, "ms"),
        Figure(f"{label}: the daemon's CPU", cpu * 1000, "ms"),
    ]


ROWS = [Row("dashboard", dashboard)]
