"""A daemon on the instant cloud, which reaches its stub workers over loopback SSH."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.rig import cloud, stubs
from benchmarks.rig.children import Child, child
from benchmarks.rig.daemon import POOL, Daemon, serving
from benchmarks.rows import Run


@dataclass(frozen=True, slots=True)
class StubFleet:
    daemon: Daemon
    pool: Mapping[str, object]
    _stubs: Child
    _journal: Path

    def tally(self) -> stubs.Tally:
        return stubs.Tally(**self._stubs.ask())

    def launch_times(self) -> list[float]:
        calls = map(json.loads, self._journal.read_text().splitlines())
        return [call["at"] for call in calls for _ in range(call.get("count", 0))]


@contextlib.contextmanager
def stub_fleet(
    run: Run, warm: int, most: int, beside: Mapping[str, object] | None = None, **settings: object
) -> Iterator[StubFleet]:
    """Each worker has one slot. `beside` has more pools, by name."""
    install_driver(run.directory)
    journal = run.directory / "launches"
    with child(stubs.__name__, run.directory / "key") as workers:
        pool = {
            "driver": "instant",
            "options": {**workers.greeting, "journal": str(journal)},
            "allow_processes": True,
            "instance_types": {"stub": {"cpus": stubs.CPUS, "memory": stubs.MEMORY, "price": 0.1}},
            "min_workers": warm,
            "max_workers": most,
        }
        with serving(run, pool, pools={POOL: pool, **(beside or {})}, **settings) as daemon:
            daemon.await_workers(warm)
            yield StubFleet(daemon, pool, workers, journal)


def install_driver(directory: Path) -> None:
    shutil.copy(cloud.__file__, directory / "instant_cloud.py")
    (info := directory / "instant_cloud-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: instant-cloud\nVersion: 0\n")
    entry = f"instant = instant_cloud:{cloud.InstantCloud.__name__}"
    (info / "entry_points.txt").write_text(f"[dispatcher.drivers]\n{entry}\n")
