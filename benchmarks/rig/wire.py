"""Just enough HTTP for load that costs far less to send than to serve."""

import contextlib
import re
import selectors
import socket
import time
from collections.abc import Iterable
from urllib.parse import urlsplit

from benchmarks.rig.children import PATIENCE
from benchmarks.rows import Failed, check

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


def reading(token: str, path: str) -> bytes:
    return (
        f"GET {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n".encode()
    )


def submission(token: str, body: bytes, path: str = "/api/v1/jobs") -> bytes:
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    ).encode() + body


def connect(url: str) -> socket.socket:
    address = urlsplit(url)
    assert address.port
    connection = socket.create_connection((address.hostname, address.port), PATIENCE)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def read_reply(connection: socket.socket) -> bytes:
    """The body of a reply that must be a success."""
    data = _receive(connection)
    while b"\r\n\r\n" not in data:
        data += _receive(connection)
    head, _, body = data.partition(b"\r\n\r\n")
    if not (length := _LENGTH.search(head)):
        raise Failed(f"a reply has no Content-Length: {head!r}")
    while len(body) < int(length[1]):
        body += _receive(connection)
    if not head.startswith(b"HTTP/1.1 2"):
        raise Failed(f"a request was refused: {head[9:12].decode()} {body[:300]!r}")
    return body


def _receive(connection: socket.socket) -> bytes:
    data = connection.recv(2**16)
    check(data, "the server closed the connection")
    return data


def send_all(url: str, requests: Iterable[bytes], clients: int) -> float:
    """The seconds until all are answered. Each client awaits its reply before it sends again."""
    unsent = iter(requests)
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as waiting:
        connections = [stack.enter_context(connect(url)) for _ in range(clients)]
        began = time.monotonic()
        for connection, first in zip(connections, unsent, strict=False):
            connection.sendall(first)
            waiting.register(connection, selectors.EVENT_READ, connection)
        while waiting.get_map():
            ready = waiting.select(PATIENCE)
            check(ready, "the server stopped answering")
            for key, _ in ready:
                read_reply(key.data)
                if request := next(unsent, None):
                    key.data.sendall(request)
                else:
                    waiting.unregister(key.data)
        return time.monotonic() - began
