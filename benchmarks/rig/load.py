"""Jobs to fill a queue with. No two are the same, and they come in a hundred shapes."""

from collections.abc import Iterator

from benchmarks.rig import wire
from benchmarks.rig.daemon import Daemon

LIST = 1000
_SHAPES = 100


def job(number: int) -> bytes:
    memory = 512 + number % _SHAPES
    return b'{"command":["true","%d"],"resources":{"memory":"%dMiB"}}' % (number, memory)


def in_lists(count: int) -> Iterator[bytes]:
    for first in range(0, count, LIST):
        yield b"[%b]" % b",".join(map(job, range(first, min(count, first + LIST))))


def fill(daemon: Daemon, count: int) -> float:
    """The seconds that it took one client."""
    requests = [wire.submission(daemon.token, body) for body in in_lists(count)]
    return wire.send_all(daemon.url, requests, clients=1)
