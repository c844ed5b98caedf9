"""A stall is the slowest answer to /healthz, which another process asks for 5 ms after each answer.

It may miss the first 5 ms of a stall. Otherwise it errs high: an answer takes a few turns of the
event loop, and includes every wait for the GIL and, by either process, for a core.
"""

import contextlib
import select
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.rig import wire
from benchmarks.rig.children import child, say
from benchmarks.rows import Figure

_INTERVAL = 0.005
_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"


@dataclass(slots=True)
class Stall:
    seconds: float = 0
    """Known once the probing has ended."""

    def figure(self, label: str = "longest stall") -> Figure:
        return Figure(label, self.seconds * 1000, "ms", at_most=250)


@contextlib.contextmanager
def probing(url: str) -> Iterator[Stall]:
    with child(__name__, url) as probe:
        yield (stall := Stall())
        stall.seconds = probe.ask()


def _probe(url: str) -> None:
    longest = 0.0
    with wire.connect(url) as connection:
        say("ready")
        while not select.select([sys.stdin], [], [], _INTERVAL)[0]:
            began = time.monotonic()
            connection.sendall(_REQUEST)
            wire.read_reply(connection)
            longest = max(longest, time.monotonic() - began)
    say(longest)


if __name__ == "__main__":
    _probe(sys.argv[1])
