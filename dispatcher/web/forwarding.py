"""Proxies requests from a follower to the leader, including WebSockets."""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web
from yarl import URL

from dispatcher.daemon.leadership import CAMPAIGN_INTERVAL, Leadership
from dispatcher.store.errors import StoreError
from dispatcher.store.history import Leader
from dispatcher.web.problems import Problem, outcome_unknown
from dispatcher.web.requests import CALLER, IDEMPOTENCY_KEY, read_body
from dispatcher.web.routes import TES_BASES
from dispatcher.web.tokens import peer_token
from dispatcher.web.websockets import CLOSE_TIMEOUT, HEARTBEAT

USER_HEADER = "Dispatcher-User"
"""The header in which a follower names the user whom it has authenticated."""
TOKEN_DIGEST_HEADER = "Dispatcher-Token-Digest"
"""The header with the digest of that user's token, to which the leader ties a signed link."""
LEADER_WAIT = 15.0
"""The seconds to wait for a leader. A failover takes less, so a client sees a pause and no error.
"""

_REQUEST_HEADERS = ("Content-Type", "Accept")
_RESPONSE_HEADERS = (
    "Content-Type",
    "Content-Disposition",
    "Content-Security-Policy",
    "Cache-Control",
    "Retry-After",
    "WWW-Authenticate",
    "X-Content-Type-Options",
)
_LARGE_REPLY = 2**20
_MISDIRECTED = 421
_UNAVAILABLE = 503
_SUBMISSION_PATHS = "/api/v1/jobs", *(f"{base}/tasks" for base in TES_BASES)

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class _NotDelivered(Exception):
    """The leader did not get or accept the request, and so has done nothing."""


class _NoAnswer(Exception):
    """The leader gave no definite answer, and may or may not have carried out the request."""


class Forwarder:
    """A follower's reverse proxy to the leader, which waits and retries through a failover."""

    def __init__(self, leadership: Leadership) -> None:
        self._leadership = leadership

    async def lifetime(self, _app: web.Application) -> AsyncIterator[None]:
        """Keep an HTTP client session open while the application runs, as a cleanup context."""
        # No keep-alive: a kept connection could die with its leader, and leave a write in doubt.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(connect=2)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as self._session:
            yield

    async def forward(self, request: web.Request, needs_leader: bool) -> web.StreamResponse | None:
        """Return the leader's response, or None if this daemon should handle the request itself.

        The result is None if this daemon has become the leader, or if the route does not need a
        leader and none answers. A submission gets an idempotency key if it has none, so that it is
        safe to retry.
        """
        leadership = self._leadership
        deadline = time.monotonic() + LEADER_WAIT
        why = "no daemon leads"
        if request.method == "POST" and request.path in _SUBMISSION_PATHS:
            request[IDEMPOTENCY_KEY] = request.headers.get("Idempotency-Key", secrets.token_hex(16))
        in_doubt = False
        while not leadership.loop:
            if leader := leadership.leader:
                try:
                    return await self._call_until_replaced(leader, request)
                except _NotDelivered as error:
                    why = f"the leader at {leader.url} cannot be reached ({error}); check advertise"
                except _NoAnswer as error:
                    why = f"the leader did not answer, since {error}"
                    in_doubt = needs_leader
                    if request.writer.output_size or not _is_safe_to_retry(request):
                        raise outcome_unknown(why) from None
            if not needs_leader and leadership.settled.is_set():
                break
            if leadership.store_error or time.monotonic() > deadline:
                raise outcome_unknown(why) if in_doubt else _no_leader(leadership, why)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(leadership.changed(), CAMPAIGN_INTERVAL)
        return None

    async def _call_until_replaced(
        self, leader: Leader, request: web.Request
    ) -> web.StreamResponse:
        """Call the leader, and give up if it is replaced: a paused or cut-off one never answers."""
        body = await read_body(request)
        call = asyncio.ensure_future(self._call(leader, request, body))
        watch = asyncio.ensure_future(self._until_replaced(leader))
        try:
            await asyncio.wait([call, watch], return_when=asyncio.FIRST_COMPLETED)
            if call.done():
                return call.result()
            raise _NoAnswer("another has taken over")
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise _NotDelivered(error.strerror or "no answer") from None
        except aiohttp.ServerFingerprintMismatch:
            raise _NotDelivered("it shows another certificate") from None
        except aiohttp.ClientError:
            raise _NoAnswer("the connection broke") from None
        finally:
            call.cancel()
            watch.cancel()

    async def _until_replaced(self, leader: Leader) -> None:
        while self._leadership.leader and self._leadership.leader.epoch == leader.epoch:
            await self._leadership.changed()

    async def _call(self, leader: Leader, request: web.Request, body: bytes) -> web.StreamResponse:
        url = URL(leader.url + request.raw_path, encoded=True)
        headers = {
            name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers
        }
        headers["Authorization"] = f"Bearer {peer_token(leader.secret, leader.epoch)}"
        if IDEMPOTENCY_KEY in request:
            headers["Idempotency-Key"] = request[IDEMPOTENCY_KEY]
        headers[USER_HEADER] = request[CALLER].name
        headers[TOKEN_DIGEST_HEADER] = request[CALLER].token_digest.hex()
        pin = aiohttp.Fingerprint(bytes.fromhex(leader.certificate)) if leader.certificate else True
        if web.WebSocketResponse().can_prepare(request).ok:
            # If the leader refuses the handshake, the plain request below fetches its reason.
            with contextlib.suppress(aiohttp.WSServerHandshakeError):
                async with self._session.ws_connect(url, headers=headers, ssl=pin) as upstream:
                    return await _relay(request, upstream)
        sent = self._session.request(request.method, url, data=body, headers=headers, ssl=pin)
        async with sent as answer:
            if answer.status == _MISDIRECTED:
                raise _NotDelivered("it no longer leads")
            if answer.status == _UNAVAILABLE and IDEMPOTENCY_KEY in request:
                problem = await answer.json(content_type=None)
                # The client may not know the idempotency key, so this daemon must do the retry.
                if problem["code"] == "unsure":
                    raise _NoAnswer(problem["detail"].partition(";")[0])
            kept = {
                name: answer.headers[name] for name in _RESPONSE_HEADERS if name in answer.headers
            }
            if (answer.content_length or 0) > _LARGE_REPLY:
                return await _stream(request, answer, kept)
            return web.Response(status=answer.status, headers=kept, body=await answer.read())


async def _stream(
    request: web.Request, answer: aiohttp.ClientResponse, headers: dict[str, str]
) -> web.StreamResponse:
    """Pass a large reply on as it arrives, such as a download."""
    response = web.StreamResponse(status=answer.status, headers=headers)
    response.content_length = answer.content_length
    await response.prepare(request)
    async for data in answer.content.iter_any():
        await response.write(data)
    await response.write_eof()
    return response


def _is_safe_to_retry(request: web.Request) -> bool:
    return request.method == "GET" or IDEMPOTENCY_KEY in request


def _no_leader(leadership: Leadership, why: str) -> Exception:
    if leadership.store_error:
        return StoreError(leadership.store_error)
    return Problem(503, "no_leader", f"{why}; nothing was changed", Retry_After="5")


async def _relay(
    request: web.Request, upstream: aiohttp.ClientWebSocketResponse
) -> web.StreamResponse:
    """Relay WebSocket messages between the client and the leader until either side ends."""
    client = web.WebSocketResponse(timeout=CLOSE_TIMEOUT, compress=False)
    await client.prepare(request)
    coroutines = _pump(client, upstream), _pump(upstream, client), _heartbeat(client)
    tasks = [asyncio.create_task(work) for work in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        # A closing handshake would wait behind input that the command does not read.
        if upstream_socket := upstream.get_extra_info("socket"):
            with contextlib.suppress(OSError):
                upstream_socket.shutdown(socket.SHUT_RDWR)
        await asyncio.wait(tasks)
    await client.close()
    return client


async def _heartbeat(client: web.WebSocketResponse) -> None:
    """Send pongs. While the client's socket is not read, only a write shows that it is gone."""
    with contextlib.suppress(ConnectionError):
        while True:
            await asyncio.sleep(HEARTBEAT)
            await client.pong()


async def _pump(source: _Socket, target: _Socket) -> None:
    with contextlib.suppress(ConnectionError):
        async for message in source:
            if message.type is aiohttp.WSMsgType.TEXT:
                await target.send_str(message.data)
            elif message.type is aiohttp.WSMsgType.BINARY:
                await target.send_bytes(message.data)
