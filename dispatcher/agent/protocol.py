"""The messages between dispatcher and agent: one JSON object a line, with its kind in `op`.

To the agent:

    hello    protocol, store, epoch      always first
    measure  engine_wait                 answered by `measured`; may be asked again at any time
    start    attempt, order              runs an `Order` once, however often sent, and follows it
    follow   attempt, offsets            sends its logs from these offsets on, then its result;
                                         with null for offsets, only the result
    stop     attempt                     TERM, and KILL after its grace
    forget   attempt                     kills what is left of it, and deletes it
    hold     held                        whether this machine must stay on without a dispatcher
    ping

From the agent:

    hello    protocol, attempts          all that it has, running or ended: by id, the `container`
                                         and `gpus` of its order, or null if that is unreadable
    refused  message                     instead of `hello`
    measured machine, or error
    started  attempt, ago
    log      attempt, stream, offset, data (base64); offsets skip what `log_size` has dropped
    ended    attempt, ago, and a `Result`; follows the last of its logs
    notice                               the cloud is taking this machine back; once a connection
    pong
"""

from __future__ import annotations

import json
from typing import Any, TypedDict

VERSION = 1

STREAMS = ("stdout", "stderr")

LOG_CHUNK = 256 * 1024
LONGEST_LINE = 1024 * 1024
"""From an agent."""


class Step(TypedDict):
    """One program, whose output goes to the attempt's logs. Without an image, a plain process."""

    image: str | None
    argv: list[str]
    keep_entrypoint: bool
    env: dict[str, str]
    workdir: str | None
    ignore_failure: bool


class Order(TypedDict):
    """What an attempt is to do: steps in turn, within one set of limits."""

    container: str
    steps: list[Step]
    mounts: list[str]
    """Paths at which every step with an image sees the same, initially empty, directories."""
    engine: str | None
    cpus: float
    memory: int
    gpus: list[str]
    max_runtime: float | None
    stop_grace: float
    log_size: int
    """The cap on each stream."""


class Result(TypedDict):
    outcome: str
    exit_code: int | None
    message: str | None


def encode(op: str, **fields: Any) -> bytes:
    return json.dumps({"op": op, **fields}, separators=(",", ":")).encode() + b"\n"
