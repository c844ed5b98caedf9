"""Makes TCP sockets in a job's own network, and tells the job's listeners from all others."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
import select
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..base import console_socket
from ..base.attempt_dir import read_file
from ..base.walking import remove_tree
from ..engine import host_tools
from ..engine.engines import COMMAND_TIMEOUT, EngineError, Mount, OciEngine, error_summary
from ..protocol import Refused

_LISTENING = "0A"
_LOOPBACK_OF = {
    "0.0.0.0": ["127.0.0.1"],
    "127.0.0.1": ["127.0.0.1"],
    "::": ["::1", "127.0.0.1"],
    "::1": ["::1"],
}
"""The addresses that may reach a listener, by the address that it is bound to.

Docker gives a container's loopback no IPv6 address, but a listener on `::` takes IPv4 too.
"""
_HELPER = """
import socket, sys
agent = socket.socket(socket.AF_UNIX)
agent.connect(sys.argv[1])
while family := agent.recv(1):
    with socket.socket(family[0]) as made:
        socket.send_fds(agent, [b"."], [made.fileno()])
"""
"""Makes a socket for each request. A socket stays in the network in which it was made."""
_HELPER_LIMITS = "--read-only", "--memory=128m", "--pids-limit=16"


class Unreachable(Exception):
    """The job does not listen on the port. The text says what does, if anything."""


class Listeners(NamedTuple):
    """The sockets that listen on one port, and the loopback addresses that reach them."""

    inodes: frozenset[str]
    hosts: list[str]


class Network:
    """The network of this process, which has either joined a job's or shares it with the job.

    A network that others use too comes with `job_sockets`, which returns the job's inodes.
    """

    def __init__(self, job_sockets: Callable[[], set[str]] | None = None) -> None:
        self._job_sockets = job_sockets
        self._proved: frozenset[str] = frozenset()
        self._tables = "/proc/self/net"

    def new_socket(self, family: int) -> socket.socket:
        """Return a TCP socket in the network."""
        return socket.socket(family)

    def listeners(self, port: int) -> Listeners:
        """Return what listens on the port. Raises `Unreachable` unless all of that is the job's."""
        found = _listeners(self._tables, port)
        if not found.inodes:
            raise Unreachable(f"nothing listens on port {port} of the job's loopback")
        if self._job_sockets and found.inodes != self._proved:
            if not found.inodes <= self._job_sockets():
                raise Unreachable(
                    f"port {port} belongs to another program on the worker, whose network the "
                    "job shares; have the job listen on another port"
                )
            self._proved = found.inodes
        return found

    def confirm(self, port: int, before: Listeners, client_port: int) -> None:
        """Raise `Unreachable` if a new connection may have reached something other than the job.

        In a shared network, another program could take the port between a check and a connection.
        """
        if not self._job_sockets or _listeners(self._tables, port) == before:
            return
        # A server that takes only one connection has closed its listener by now.
        accepted = {
            row.inode
            for row in _rows(self._tables, port)
            if row.remote.endswith(f":{client_port:04X}")
        }
        if not accepted or not accepted <= self._job_sockets():
            raise Unreachable(f"the job has stopped listening on port {port}")

    def close(self) -> None:
        """Release what the network holds."""


class HelpedNetwork(Network):
    """The network of a container that the agent may not join, as under Docker without root.

    A second container shares that network, and makes the sockets with the worker's own Python. It
    exits when this process does.
    """

    def __init__(
        self, engine: type[OciEngine], container: str, image: str, init: int, scratch: Path
    ) -> None:
        super().__init__()
        self._tables = f"/proc/{init}/net"
        self._engine = engine
        self._name = f"dispatcher-forward-{os.urandom(6).hex()}"
        directory = tempfile.mkdtemp(prefix="forward-", dir=scratch)
        try:
            os.chmod(directory, 0o755)
            with socket.socket(socket.AF_UNIX) as listener:
                with console_socket.short_path(f"{directory}/socket") as path:
                    listener.bind(path)
                    os.chmod(path, 0o666)
                listener.listen()
                self._helper = _start_helper(engine, self._name, container, image, directory)
                self._connection = self._accept(listener)
        finally:
            remove_tree(directory)

    def _accept(self, listener: socket.socket) -> socket.socket:
        deadline = time.monotonic() + COMMAND_TIMEOUT
        while not select.select([listener], [], [], 0.1)[0]:
            if self._helper.poll() is not None or time.monotonic() > deadline:
                self._helper.kill()
                self._engine.remove(self._name)
                why = error_summary(self._helper.communicate()[1])
                raise Refused(f"the job's network cannot be entered: {why}")
        connection, _ = listener.accept()
        connection.settimeout(COMMAND_TIMEOUT)
        return connection

    def new_socket(self, family: int) -> socket.socket:
        with contextlib.suppress(OSError, ValueError):
            self._connection.send(bytes([family]))
            _, (descriptor,), _, _ = socket.recv_fds(self._connection, 1, 1)
            return socket.socket(fileno=descriptor)
        raise Refused("the helper container in the job's network has ended")

    def close(self) -> None:
        self._connection.close()
        self._engine.remove(self._name)


def _start_helper(
    engine: type[OciEngine], name: str, container: str, image: str, directory: str
) -> subprocess.Popen[bytes]:
    mounts = [Mount(directory, host_tools.FILES, read_only=True, relabel=False)]
    prefix = os.path.realpath(sys.base_prefix)
    if not Path(prefix).is_relative_to("/usr"):
        mounts.append(Mount(prefix, prefix, read_only=True, relabel=False))
    argv = [os.path.realpath(sys.executable), "-I", "-S", "-c", _HELPER]
    arguments = host_tools.arguments(
        engine,
        image,
        [*argv, f"{host_tools.FILES}/socket"],
        options=[f"--name={name}", *_HELPER_LIMITS, *map(engine.mount_option, mounts)],
        network=f"container:{container}",
    )
    null = subprocess.DEVNULL
    return subprocess.Popen(
        [engine.name, *arguments], stdin=null, stdout=null, stderr=subprocess.PIPE
    )


class _Row(NamedTuple):
    """One socket, as /proc/net/tcp lists it."""

    local: str
    remote: str
    state: str
    inode: str


def _rows(tables: str, port: int) -> Iterator[_Row]:
    """Yield the TCP sockets whose own port this is."""
    for table in ("tcp", "tcp6"):
        try:
            lines = read_file(f"{tables}/{table}").decode().splitlines()[1:]
        except OSError:  # The kernel may lack IPv6.
            continue
        for fields in map(str.split, lines):
            if fields[1].endswith(f":{port:04X}"):
                yield _Row(fields[1], fields[2], fields[3], fields[9])


def _listeners(tables: str, port: int) -> Listeners:
    """Return the listeners that a connection to the port on loopback could reach."""
    inodes, hosts = set(), set()
    for row in _rows(tables, port):
        if row.state == _LISTENING:
            bound = _address(row.local.partition(":")[0])
            if bound in _LOOPBACK_OF:
                inodes.add(row.inode)
                hosts.update(_LOOPBACK_OF[bound])
    return Listeners(frozenset(inodes), sorted(hosts, reverse=True))


def _address(digits: str) -> str:
    """Decode an address in /proc/net, where each 32-bit word is in the machine's byte order."""
    words = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return str(getattr(address, "ipv4_mapped", None) or address)


def sockets_in(engine: type[OciEngine], container: str) -> set[str]:
    """Return the inodes of a container's sockets, for an agent that may not look itself."""
    script = "find /proc/[0-9]*/fd -lname 'socket:*' -printf '%l\\n'; :"
    try:
        found = host_tools.run_in_pid_namespace(engine, container, script)
    except EngineError as error:
        raise Unreachable(f"the job's sockets cannot be listed: {error}") from None
    return set(re.findall(r"^socket:\[(\d+)\]$", found, re.M))


def sockets_of(pids: Iterable[int]) -> set[str]:
    """Return the inodes of the sockets that these processes have."""
    inodes = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    target = os.readlink(f"/proc/{pid}/fd/{name}")
                    if target.startswith("socket:["):
                        inodes.add(target[len("socket:[") : -1])
    return inodes
