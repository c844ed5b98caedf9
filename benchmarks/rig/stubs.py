"""A process of stub workers: an SSH server on which each session speaks the agent's protocol.

It runs nothing. An attempt ends at once, unless its command is `sleep`, which never ends.
"""

import asyncio
import json
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import asyncssh

from benchmarks.rig.children import say
from dispatcher.agent.protocol import VERSION, encode

CPUS, MEMORY = 1, 4 * 2**30

_MACHINE: dict[str, object] = {
    "cpus": CPUS,
    "memory": MEMORY,
    "disk": 2**36,
    "arch": "amd64",
    "engines": {},
    "engine_faults": {},
    "gpus": [],
    "cuda": None,
    "driver_version": None,
    "gpu_fault": None,
}


@dataclass(slots=True)
class Tally:
    """What the workers saw, and when by their own clock."""

    greeted: int = 0
    started: int = 0
    forgotten: int = 0
    """An attempt is forgotten only once its result is committed."""
    last_started_at: float = 0
    last_forgotten_at: float = 0


class _Agent(asyncssh.SSHServerSession[bytes]):
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._received = b""

    def connection_made(self, chan: asyncssh.SSHServerChannel[bytes]) -> None:
        self._channel = chan

    def exec_requested(self, command: str) -> bool:
        return True

    def session_started(self) -> None:
        # The one other command asks whether the agent has been copied here.
        if "python3" not in (self._channel.get_command() or ""):
            self._channel.exit(0)

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        *lines, self._received = (self._received + data).split(b"\n")
        if answers := b"".join(self._answer(json.loads(line)) for line in lines):
            self._channel.write(answers)

    def _answer(self, message: dict[str, Any]) -> bytes:
        match message["op"]:
            case "hello":
                self._tally.greeted += 1
                return encode("hello", protocol=VERSION, attempts={})
            case "measure":
                return encode("measured", machine=_MACHINE)
            case "ping":
                return encode("pong")
            case "start":
                return self._start(message["attempt"], message["order"]["steps"][0]["argv"])
            case "forget":
                self._tally.forgotten += 1
                self._tally.last_forgotten_at = time.time()
        return b""

    def _start(self, attempt: str, argv: list[str]) -> bytes:
        self._tally.started += 1
        self._tally.last_started_at = time.time()
        started = encode("started", attempt=attempt, ago=0)
        if argv[0] == "sleep":
            return started
        return started + encode("ended", attempt=attempt, ago=0, outcome="succeeded", exit_code=0)


class _Server(asyncssh.SSHServer):
    def __init__(self, tally: Tally) -> None:
        self._tally = tally

    def session_requested(self) -> _Agent:
        return _Agent(self._tally)


async def _serve(key_file: Path) -> None:
    tally = Tally()
    host_key, client_key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
    client_key.write_private_key(key_file)
    server = await asyncssh.listen(
        "127.0.0.1",
        0,
        backlog=4096,
        server_factory=lambda: _Server(tally),
        server_host_keys=[host_key],
        authorized_client_keys=asyncssh.import_authorized_keys(_public(client_key)),
        encoding=None,
        config=None,
        gss_host=None,
    )
    say({"port": server.get_port(), "host_key": _public(host_key), "key_file": str(key_file)})
    while await asyncio.to_thread(sys.stdin.readline):
        say(asdict(tally))


def _public(key: asyncssh.SSHKey) -> str:
    return key.export_public_key().decode().strip()


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1])))
