"""How quickly TES tasks are taken, and their states read, as a workflow engine does it."""

import json
import random
from typing import Any

from benchmarks.rig import wire
from benchmarks.rig.daemon import Daemon, serving
from benchmarks.rows import Figure, Row, Run, check

_CLIENTS = 64
# A worker that may never start leaves every task waiting, and needs no engine.
_TYPES = {"only": {"cpus": 1, "memory": "2GiB", "price": 0.1}}


def _task(number: int) -> bytes:
    executor = {"image": "localhost/never-run", "command": ["echo", str(number)]}
    return json.dumps({"name": f"task-{number}", "executors": [executor]}).encode()


def _get(daemon: Daemon, path: str) -> Any:
    with wire.connect(daemon.url) as connection:
        connection.sendall(wire.reading(daemon.token, path))
        return json.loads(wire.read_reply(connection))


def polls(run: Run) -> list[Figure]:
    """States of 20,000 TES tasks, read at random by 64 clients and by one."""
    count = run.count(20_000, least=_CLIENTS)
    with serving(run, {"driver": "local", "instance_types": _TYPES}) as daemon:
        daemon.client.command_pools("pause")
        tasks = [wire.submission(daemon.token, _task(n), "/v1/tasks") for n in range(count)]
        created = count / wire.send_all(daemon.url, tasks, _CLIENTS)
        daemon.expect(queued=count)
        ids = [job["id"] for job in daemon.client.jobs()]
        random.Random(0).shuffle(ids)
        reads = [wire.reading(daemon.token, f"/v1/tasks/{id}") for id in ids]
        with daemon.watched() as stall:
            together = count / wire.send_all(daemon.url, reads, _CLIENTS)
        alone = count // 4 / wire.send_all(daemon.url, reads[: count // 4], clients=1)
        answer = _get(daemon, f"/v1/tasks/{ids[0]}")
        check(answer == {"id": ids[0], "state": "QUEUED"}, f"a task reads as {answer}")
    return [
        Figure("status reads", together, "/s", at_least=1000),
        Figure("from one client", alone, "/s"),
        Figure("tasks created", created, "/s"),
        stall.figure(),
    ]


ROWS = [Row("polls", polls)]
