"""What the dispatcher adds to a container's start, beside the engine's own `run`.

A container's start is the time that its program prints. The engines are the tests' own, with
storage of their own and no network, and the image is busybox.
"""

import contextlib
import dataclasses
import os
import statistics
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.rig.children import need_programs
from benchmarks.rig.daemon import Daemon, serving
from benchmarks.rig.local import pool_of_one
from benchmarks.rows import Figure, Row, Run
from tests.support import engines

_PRINT_TIME = ["stat", "-c", "%y", "/proc/self/"]
"""Busybox's `date` has only whole seconds. This directory's time is that of its first use."""
_REST = 0.2


class _Times(NamedTuple):
    """The seconds from the request until the program ran, and until its result was known."""

    start: float
    end: float


def container_start(run: Run) -> list[Figure]:
    """30 containers, one at a time, beside `docker run` and `podman run`. Needs root."""
    need_programs("dockerd", "docker", "podman", "runc", "catatonit", "busybox")
    (root := run.directory / "busybox").mkdir()
    image = engines.make_busybox_tar(root)
    figures = []
    for new_engine in engines.new_docker, engines.new_podman:
        with new_engine() as engine:
            engine.import_images(image)
            figures += _compare(run, engine)
    return figures


def _compare(run: Run, engine: Any) -> list[Figure]:
    def bare() -> str:
        return str(engine("run", "--rm", engines.IMAGE, *_PRINT_TIME))

    with _serving(run, engine) as daemon:

        def ours() -> str:
            [id] = daemon.client.submit({"image": engines.IMAGE, "command": _PRINT_TIME}).ids
            daemon.await_end(id)
            return daemon.client.logs(id).decode()

        count = run.count(30, least=3)
        _, *pairs = [(_timed(bare), _timed(ours)) for _ in range(count + 1)]
        daemon.expect(succeeded=count + 1)

    def median(label: str, of: Callable[[_Times, _Times], float]) -> Figure:
        value = statistics.median(of(*pair) for pair in pairs)
        return Figure(f"{engine.name}: {label}", value * 1000, "ms")

    return [
        median("start by `run`", lambda bare, _: bare.start),
        median("added to the start", lambda bare, ours: ours.start - bare.start),
        median("end by `run --rm`", lambda bare, _: bare.end),
        median("added to the end", lambda bare, ours: ours.end - bare.end),
    ]


@contextlib.contextmanager
def _serving(run: Run, engine: Any) -> Iterator[Daemon]:
    (directory := run.directory / engine.name).mkdir()
    pool = {**pool_of_one(slots=1), "engine": engine.name}
    own_run = dataclasses.replace(run, directory=directory, database=None)
    with mock.patch.dict(os.environ, engine.env), serving(own_run, pool) as daemon:
        daemon.await_workers(1)
        yield daemon


def _timed(container: Callable[[], str]) -> _Times:
    time.sleep(_REST)
    began = time.time()
    printed = container()
    ended = time.time()
    return _Times(datetime.fromisoformat(printed.strip()).timestamp() - began, ended - began)


ROWS = [Row("containers", container_start)]
