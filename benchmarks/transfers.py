"""A large input and output: how fast they pass, and how much memory that takes."""

import os
import sys
import time
from pathlib import Path

from benchmarks.rig.daemon import Daemon, serving
from benchmarks.rig.local import pool_of_one
from benchmarks.rows import Figure, Row, Run, check

_MIB = 2**20


def transfer(run: Run) -> list[Figure]:
    """1 GiB in and out, as files over the link, and through the s3:// prefix in BENCH_S3."""
    (root := run.directory / "data").mkdir()
    places = {"link": f"file://{root}"}
    if prefix := os.environ.get("BENCH_S3"):
        places["S3"] = prefix.rstrip("/")
    else:
        print("transfer: S3 is left out, since BENCH_S3 is not set", file=sys.stderr)
    figures = []
    with serving(run, pool_of_one(slots=1), storage={"file_roots": [str(root)]}) as daemon:
        daemon.await_workers(1)
        for name, place in places.items():
            small, large = (_pass(daemon, place, size) for size in (64, run.count(1024, 128)))
            figures.append(Figure(f"{name}: in and out again", large[0], "s"))
            for index, who in enumerate(("daemon", "agent", "supervisor"), 1):
                growth = large[index] - small[index]
                figures += [
                    Figure(f"{name}: the {who}'s peak memory", large[index], "MiB"),
                    Figure(f"{name}: above that for 64 MiB", growth, "MiB", at_most=32),
                ]
    return figures


def _pass(daemon: Daemon, place: str, mebibytes: int) -> tuple[float, ...]:
    """The seconds that a job takes, and then the peak memory of each process that serves it."""

    def run(script: str, **data: object) -> str:
        [id] = daemon.client.submit({"command": ["sh", "-c", script], **data}).ids
        daemon.await_end(id)
        job = daemon.client.job(id)
        check(job["outputs"] and job["outputs"][0]["size"] == mebibytes * _MIB, str(job["reason"]))
        return daemon.client.logs(id).decode()

    source, target = ({"path": "file", "url": f"{place}/{end}"} for end in ("source", "target"))
    run(f"head -c {mebibytes}M /dev/urandom >file", outputs=source)
    began = time.monotonic()
    pids = run("echo $(ps -o ppid= $PPID) $PPID", inputs=source, outputs=target).split()
    return time.monotonic() - began, *(_peak(int(pid)) for pid in (str(daemon.pid), *pids))


def _peak(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


ROWS = [Row("transfer", transfer)]
