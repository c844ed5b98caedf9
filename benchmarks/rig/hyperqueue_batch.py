"""Runs a batch of `true` under HyperQueue, and prints the seconds that it took.

Its server listens on every address, so this runs in a network namespace of its own.
"""

import sys
import time
from pathlib import Path

from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig


def main(directory: Path, count: int, slots: int) -> None:
    with LocalCluster(str(directory / "server"), WorkerConfig(cores=slots)) as cluster:
        client = cluster.client()

        def seconds_for(tasks: int) -> float:
            job = Job(default_workdir=(logs := directory / f"logs-{tasks}"))
            for number in range(tasks):
                job.program(["true", str(number)])
            began = time.time()
            client.wait_for_jobs([client.submit(job)])  # It raises if a task fails.
            # That call looks only once a second, so the time is that of the last task's log.
            return max(log.stat().st_mtime for log in logs.iterdir()) - began

        seconds_for(1)  # The worker has connected once this has run.
        print(seconds_for(count))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
