"""How quickly jobs are accepted, while a full pool keeps them all waiting."""

import json
import time

from benchmarks.rig import bare, load, stalls, wire
from benchmarks.rig.children import child
from benchmarks.rig.local import full_pool
from benchmarks.rows import Figure, Row, Run, check

_CLIENTS = 64


def singles(run: Run) -> list[Figure]:
    """20,000 single submits from 64 clients, against a bare handler that is as durable."""
    count = run.count(20_000, least=_CLIENTS)
    with full_pool(run) as daemon:
        requests = [wire.submission(daemon.token, load.job(number)) for number in range(count)]
        with daemon.watched() as stall:
            rate = count / wire.send_all(daemon.url, requests, _CLIENTS)
        daemon.expect(running=1, queued=count)
    bare_rate = _bare_rate(run, requests)
    return [
        Figure("submits", rate, "/s"),
        Figure("the bare handler's", bare_rate, "/s"),
        Figure("ratio", rate / bare_rate, "", at_least=0.5),
        stall.figure(),
    ]


def _bare_rate(run: Run, requests: list[bytes]) -> float:
    with child(bare.__name__, run.directory / "bare.db") as server:
        with stalls.probing(server.greeting):  # So that both bear the probe's load.
            took = wire.send_all(server.greeting, requests, _CLIENTS)
        check(server.ask() == len(requests), "the bare handler did not store every job")
    return len(requests) / took


def lists(run: Run) -> list[Figure]:
    """100,000 jobs in lists of 1,000, from one client."""
    count = run.count(100_000, least=load.LIST)
    with full_pool(run) as daemon:
        with daemon.watched() as stall:
            took = load.fill(daemon, count)
        daemon.expect(running=1, queued=count)
    return [Figure("jobs", count / took, "/s", at_least=10_000), stall.figure()]


def array(run: Run) -> list[Figure]:
    """One array of 100,000."""
    count = run.count(100_000)
    body = json.dumps({"command": ["true"], "array": count}).encode()
    with full_pool(run) as daemon:
        with daemon.watched() as stall:
            took = wire.send_all(daemon.url, [wire.submission(daemon.token, body)], clients=1)
            time.sleep(1)  # Work that was put off until after the reply may stall the loop too.
        daemon.expect(running=1, queued=count)
    return [Figure(f"request for {count:,}", took, "s"), stall.figure()]


ROWS = [Row("singles", singles), Row("lists", lists), Row("array", array)]
