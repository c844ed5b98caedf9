"""The bill for three public workloads, which are not ours to ship: see docs/benchmarks.md."""

import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.rows import Figure, Row, Run, check

_CATALOG = "ec2-us-east-1.csv"

_CASES = [
    # The workload, its patience, the bill and mean wait under Arvados's policy, and our target.
    ("workflows-wfcommons", 0, 9.52, 22.5, 0.68),
    ("grid-lcg-2005", 0, 264.4, 16.8, 0.88),
    ("gpu-alibaba-2023", 0, 6010, 54.4, 0.98),
    ("workflows-wfcommons", 240, 9.52, 22.5, 0.56),
]


def bill(run: Run) -> list[Figure]:
    """`dispatcher simulate` on the workloads in the directory that BENCH_DATA names."""
    if not (data := os.environ.get("BENCH_DATA")):
        print("bill: left out, since BENCH_DATA is not set", file=sys.stderr)
        return []
    catalog, figures = Path(data, _CATALOG), []
    for workload, patience, peers_bill, peers_wait, target in _CASES:
        command = [
            sys.executable,
            "-m",
            "dispatcher",
            "simulate",
            f"{data}/{workload}.csv",
            "--json",
        ]
        command += [f"--catalog={catalog}", f"--patience={patience}", f"--schedule={run.directory}"]
        began = time.monotonic()
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        seconds = time.monotonic() - began
        check(not done.returncode, done.stderr)
        report = json.loads(done.stdout)
        check(abs(_add_up(run.directory, catalog) - report["cost"]) < 1e-6, "the schedule differs")
        name = f"{workload}, patience {patience}s" if patience else workload
        mean_limit = None if patience else 1.1 * peers_wait + 2
        figures += [
            Figure(f"{name}: bill", report["cost"], "dollars"),
            Figure(f"{name}: of Arvados's", report["cost"] / peers_bill, "", at_most=target),
            Figure(f"{name}: mean wait", report["mean_wait"], "s", at_most=mean_limit),
            Figure(f"{name}: p95 wait", report["p95_wait"], "s", at_most=300 if patience else 65),
            Figure(f"{name}: time to simulate", seconds, "s", at_most=20),
        ]
    return figures


def _add_up(schedule: Path, catalog: Path) -> float:
    with catalog.open() as types, (schedule / "workers.csv").open() as workers:
        prices = {row["name"]: float(row["price"]) for row in csv.DictReader(types)}
        return sum(
            prices[row["instance_type"]]
            * max(60, float(row["terminated_s"]) - float(row["launched_s"]))
            / 3600
            for row in csv.DictReader(workers)
        )


ROWS = [Row("bill", bill)]
