"""A daemon with one warm worker on this machine, whose agent and processes are real."""

import contextlib
from collections.abc import Iterator

from benchmarks.rig.daemon import Daemon, serving
from benchmarks.rows import Run


def pool_of_one(slots: int) -> dict[str, object]:
    return {
        "driver": "local",
        "allow_processes": True,
        "instance_types": {"only": {"cpus": slots, "memory": f"{slots * 2}GiB", "price": 0.1}},
        "min_workers": 1,
        "max_workers": 1,
    }


@contextlib.contextmanager
def one_worker(run: Run, slots: int) -> Iterator[Daemon]:
    with serving(run, pool_of_one(slots)) as daemon:
        daemon.await_workers(1)
        yield daemon


@contextlib.contextmanager
def full_pool(run: Run) -> Iterator[Daemon]:
    """One job runs, and all that are submitted really wait for its slot."""
    with one_worker(run, slots=1) as daemon:
        [id] = daemon.client.submit({"command": ["sleep", "86400"]}).ids
        daemon.until(lambda: daemon.client.job(id)["state"] == "running", "the pool to fill")
        yield daemon
