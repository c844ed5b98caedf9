"""Whether anything grows under a steady load with faults."""

import contextlib
import os
import random
import signal
import socket
import statistics
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks.rig import researcher
from benchmarks.rig.daemon import POOL, Daemon
from benchmarks.rig.stub_fleet import stub_fleet
from benchmarks.rows import Figure, Row, Run, check
from dispatcher.client import ApiError

_MINUTES = 60
_PERIODS = 6
_MOST_QUEUED = 200
_WARM = 4
_ENDINGS = (
    "seq 2000",
    "seq 300000",
    "echo no >&2; exit 3",
    "sleep 3",
    "sleep 600",
    "sleep 600 & head -c 1000000 /dev/zero >left",
)


def soak(run: Run, pause: float = 3) -> list[Figure]:
    """An hour of real and stub jobs, and of a researcher's work, with a fault in each round.

    Growth is the median of the last quarter over that of the second. Tasks and file descriptors
    come and go with workers, so they are also counted at rest, before the load and after it.
    """
    (files := run.directory / "files").mkdir()
    real = {
        "driver": "local",
        "allow_processes": [researcher.NAME],
        "instance_types": {"real": {"cpus": 4, "memory": "8GiB", "price": 0.1}},
        "max_workers": 4,
        "cache_size": "4MiB",
    }
    settings: dict[str, Any] = {
        "storage": {"file_roots": [str(files)]},
        "retention": {"jobs": "30s", "logs": "20s", "log_size": "1MiB"},
        "scheduling": {"max_fault_retries": 20},
    }
    (home := run.directory / researcher.NAME).mkdir()
    with (
        researcher.account(home) as account,
        stub_fleet(
            run, _WARM, 12, {"real": real}, users={researcher.NAME: account}, **settings
        ) as fleet,
    ):
        daemon, readings = fleet.daemon, []
        user = researcher.Researcher(daemon.url, home, "real")
        before = _at_rest(daemon)
        load, end = _Load(daemon, files), time.monotonic() + run.count(_MINUTES * 60, least=30)
        while time.monotonic() < end:
            load.submit()
            user.act()
            load.fault()
            time.sleep(pause)
            readings.append(_read(daemon))
        daemon.until(
            lambda: not daemon.client.counts(states=["queued", "running"]).total(), "the end"
        )
        after = _at_rest(daemon)
        ended = _metric(_scrape(daemon), "dispatcher_attempts_total")
    check(ended > load.submitted / 2, f"{load.submitted:,} jobs had only {ended:,.0f} attempts")
    check(not user.unproven, f"some of the researcher's features never worked: {user.unproven}")
    figures = [Figure("jobs", load.submitted, ""), Figure("faults", len(readings), "")]
    figures.append(Figure("the researcher's actions", user.done.total(), ""))
    memory = [each["memory", "MiB"] for each in readings]
    for period in range(_PERIODS):
        part = memory[period * len(memory) // _PERIODS : (period + 1) * len(memory) // _PERIODS]
        label = f"memory, period {period + 1} of {_PERIODS}"
        figures.append(Figure(label, statistics.median(part), "MiB"))
    quarter = len(readings) // 4
    for name, unit in readings[0]:
        values = [each[name, unit] for each in readings]
        early, late = (
            statistics.median(part) for part in (values[quarter : 2 * quarter], values[-quarter:])
        )
        most = None if name == "workers" else 1.1
        figures += [Figure(name, late, unit), Figure(f"{name}, growth", late / early, "x", most)]
        if name in ("tasks", "file descriptors"):
            figures.append(Figure(f"{name} at rest, before", before[name, unit], unit))
            figures.append(Figure(f"{name} at rest, after", after[name, unit], unit))
    return figures


def fast_soak(run: Run) -> list[Figure]:
    """The soak with hardly a pause between its rounds, so that the daemon's caches fill sooner."""
    return soak(run, pause=0.25)


def _at_rest(daemon: Daemon) -> dict[tuple[str, str], float]:
    """With only the warm workers left: the least of several readings."""
    daemon.until(lambda: _states(daemon) == ["ready"] * _WARM, "the idle workers to go")
    readings = []
    for _ in range(10):
        time.sleep(1)
        readings.append(_read(daemon))
    return {key: min(each[key] for each in readings) for key in readings[0]}


def _states(daemon: Daemon) -> list[str]:
    return [worker["state"] for worker in daemon.client.workers()]


class _Load:
    def __init__(self, daemon: Daemon, files: Path) -> None:
        self._daemon, self._client, self._files = daemon, daemon.client, files
        self._chance = random.Random(1)
        self._latest: list[str] = []
        self.submitted = 0

    def submit(self) -> None:
        """No two rounds ask for the same, so that what is kept by shape or input must be let go."""
        if self._client.counts(states=["queued"]).total() > _MOST_QUEUED:
            return
        number, memory = self.submitted, f"{100 + self.submitted % 997}MiB"
        (source := self._files / f"in-{number % 50}").write_bytes(os.urandom(200_000))
        real = [
            {
                "command": ["sh", "-c", f"cp in out; {ending}"],
                "app": f"app-{index}",
                "requires": {"pools": "real"},
                "resources": {"cpus": 0.5, "memory": memory},
                "inputs": {"url": source.as_uri(), "path": "in"},
                "outputs": {"path": "out", "url": (self._files / f"out-{index}").as_uri()},
                "max_runtime": "5s",
                "retries": index % 2,
                "reuse": index < 2,
            }
            for index, ending in enumerate(_ENDINGS)
        ]
        stub = {"command": ["true"], "requires": {"pools": POOL}, "resources": {"memory": memory}}
        self._latest = self._client.submit([*real, stub | {"array": 40}]).ids
        self.submitted += len(self._latest)

    def fault(self) -> None:
        faults: list[Callable[[], object]] = [
            self._kill_an_agent,
            self._hang_up,
            lambda: self._command_a_worker("terminate"),
            lambda: self._command_a_worker("drain"),
            lambda: self._client.cancel(ids=self._latest[::2]),
            lambda: os.kill(self._daemon.pid, signal.SIGHUP),
        ]
        self._chance.choice(faults)()

    def _kill_an_agent(self) -> None:
        threads = Path(f"/proc/{self._daemon.pid}/task")
        with contextlib.suppress(OSError, IndexError):
            agents = " ".join(each.read_text() for each in threads.glob("*/children")).split()
            os.kill(int(self._chance.choice(agents)), signal.SIGKILL)

    def _command_a_worker(self, action: Any) -> None:
        ready = [worker for worker in self._client.workers() if worker["state"] == "ready"]
        with contextlib.suppress(ApiError, IndexError):  # It may have just gone.
            self._client.command_worker(self._chance.choice(ready)["id"], action)

    def _hang_up(self) -> None:
        """Clients that follow a log or wait for a job, and leave."""
        url = urlsplit(self._daemon.url)
        for id in self._latest[: len(_ENDINGS)]:
            for rest in "/logs?follow=true", "?wait=300":
                with socket.create_connection((url.hostname, url.port or 0)) as line:
                    headers = f"Host: x\r\nAuthorization: Bearer {self._daemon.token}\r\n\r\n"
                    line.sendall(f"GET /api/v1/jobs/{id}{rest} HTTP/1.1\r\n{headers}".encode())
                    time.sleep(0.02)


def _scrape(daemon: Daemon) -> list[str]:
    with urllib.request.urlopen(f"{daemon.url}/metrics") as reply:
        return [line for line in reply.read().decode().splitlines() if not line.startswith("#")]


def _metric(series: list[str], name: str) -> float:
    return sum(float(line.split()[-1]) for line in series if line.startswith(name))


def _read(daemon: Daemon) -> dict[tuple[str, str], float]:
    series, process = _scrape(daemon), Path(f"/proc/{daemon.pid}")
    return {
        ("workers", ""): len(_states(daemon)),
        ("memory", "MiB"): daemon.own_bytes() / 2**20,
        ("file descriptors", ""): len(os.listdir(process / "fd")),
        ("threads", ""): len(os.listdir(process / "task")),
        ("tasks", ""): _metric(series, "dispatcher_tasks"),
        ("metric series", ""): len(series),
        ("workers' disks", "MiB"): _size(daemon.state_dir / "pools") / 2**20,
    }


def _size(directory: Path) -> int:
    total = 0
    for folder, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(folder, name)).st_size
    return total


ROWS = [Row("soak", soak), Row("soak-fast", fast_soak)]
