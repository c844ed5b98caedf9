"""The messages between dispatcher and agent: one JSON object a line, with its kind in `op`.

To the agent:

    hello    protocol, store, epoch      always first
    measure  engine_wait                 answered by `measured`
    start    attempt, order              runs an `Order` once, however often sent, and follows it
    follow   attempt, offsets            sends its logs from these offsets on, then its result
    stop     attempt                     TERM, and KILL after its grace
    forget   attempt                     kills what is left of it, and deletes it
    ping

From the agent:

    hello    protocol, attempts          the ids of all that it has, running or ended
    refused  message                     instead of `hello`
    measured machine, or error
    started  attempt, ago
    log      attempt, stream, offset, data (base64)
    ended    attempt, ago, and a `Result`; follows the last of its logs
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

    steps: list[Step]
    mounts: list[str]
    """Paths at which every step with an image sees the same, initially empty, directories."""
    engine: str | None
    cpus: float
    memory: int
    gpus: list[str]
    max_runtime: float | None
    stop_grace: float


class Result(TypedDict):
    outcome: str
    exit_code: int | None
    message: str | None


def encode(op: str, **fields: Any) -> bytes:
    return json.dumps({"op": op, **fields}, separators=(",", ":")).encode() + b"\n"
