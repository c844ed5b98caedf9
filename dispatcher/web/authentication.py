"""Authenticates each request, and wraps its handler in the steps that all routes share.

Those are the role check, per-user limits, forwarding to the leader, and the audit log.
"""

import asyncio
import base64
import hmac
from functools import partial

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from dispatcher import clock
from dispatcher.config.access import digest_of
from dispatcher.daemon.leadership import Leadership
from dispatcher.web.connections import Connections
from dispatcher.web.fairness import RequestLimiter, RequestScope
from dispatcher.web.forwarding import TOKEN_DIGEST_HEADER, USER_HEADER, Forwarder
from dispatcher.web.problems import Problem, problem_of
from dispatcher.web.requests import AUDIT_FIELDS, CALLER, Caller
from dispatcher.web.routes import TES_BASES, Route, ServedBy
from dispatcher.web.signed_links import SIGNATURE, signer_of
from dispatcher.web.tokens import Tokens, peer_token

log = structlog.get_logger()


_LARGE_REPLY = 2**20
_BUSY_DELAY = 0.5
"""The seconds to wait before a 429 reply, so that a client which retries at once costs little."""


class Authenticator:
    """Identifies the caller of each request, and lets through only those whom the route allows."""

    def __init__(
        self, leadership: Leadership, tokens: Tokens, forwarder: Forwarder, connections: Connections
    ) -> None:
        self._leadership = leadership
        self._tokens = tokens
        self._forwarder = forwarder
        self._connections = connections
        self._limiter = RequestLimiter()

    def wrap(self, route: Route) -> Handler:
        """Return the route's handler, behind the token and role checks and the user's limits.

        A public route has none of these, unless it takes an optional token, which is then checked.
        """
        # A workflow engine fails a task if one poll of it is refused, so polls are never limited.
        is_tes = route.path.startswith(TES_BASES)
        is_status_read = is_tes and route.method == "GET" and "{id}" in route.path
        may_refuse = not is_status_read

        async def handle(request: web.Request) -> web.StreamResponse:
            caller = request[CALLER] = self._identify(request)
            user = self._leadership.config.rules.user(caller.name)
            scope = RequestScope(self._limiter, caller.name, user, may_refuse, always_queues=is_tes)
            is_valid = partial(self._is_still_authenticated, request, caller)
            try:
                with self._connections.serving(request, is_valid):
                    async with scope:
                        if not is_status_read:
                            await scope.throttle()
                        response = await self._dispatch(route, request, caller)
                        is_large = (response.content_length or 0) > _LARGE_REPLY
                        if may_refuse and is_large and not response.prepared:
                            await _send_large_reply(scope, request, response)
                        return response
            except Problem as problem:
                if problem.code == "busy":
                    await asyncio.sleep(_BUSY_DELAY)
                raise

        async def handle_publicly(request: web.Request) -> web.StreamResponse:
            if route.token_is_optional and "Authorization" in request.headers:
                request[CALLER] = self._identify(request)
            return await route.handler(request)

        return handle if route.roles else handle_publicly

    async def _dispatch(
        self, route: Route, request: web.Request, caller: Caller
    ) -> web.StreamResponse:
        """Check the caller's role, and then forward the request to the leader or handle it here."""
        if caller.role not in route.roles:
            _audit(request, 403)
            needed = " or ".join(sorted(route.roles))
            detail = (
                f"{caller.name} has the role {caller.role}, and this route needs the role {needed}"
            )
            raise Problem(403, "forbidden", detail)
        if "\0" in request.path:
            raise Problem(404, "not_found", "the path has a NUL character, which no id can have")
        if route.served_by is not ServedBy.ANY and not self._leadership.loop:
            forwarded = await self._forwarder.forward(request, route.served_by is ServedBy.LEADER)
            if forwarded is not None:
                return forwarded
        return await _call_and_audit(route, request)

    def _is_still_authenticated(self, request: web.Request, caller: Caller) -> bool:
        try:
            return self._identify(request) == caller
        except Problem:
            return False

    @web.middleware
    async def guard_unknown_routes(
        self, request: web.Request, handler: Handler
    ) -> web.StreamResponse:
        """Require a valid token even for the reply that a route does not exist."""
        if request.match_info.http_exception:
            self._identify(request)
        return await handler(request)

    def _identify(self, request: web.Request) -> Caller:
        """Return the user whose token the request carries, or raise a `Problem`."""
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        token = token.strip()
        users = self._leadership.config.rules.users
        name: str | None
        if USER_HEADER in request.headers:
            name = self._forwarded_user(request.headers[USER_HEADER], token)
            digest = bytes.fromhex(request.headers.get(TOKEN_DIGEST_HEADER, ""))
        elif not token and request.method == "GET" and SIGNATURE in request.query:
            digest = self._signer(request)
            name = self._tokens.user_of_digest(digest)
        else:
            digest = digest_of(_basic_password(token) if scheme.lower() == "basic" else token)
            is_known_scheme = scheme.lower() in ("basic", "bearer")
            name = self._tokens.user_of_digest(digest) if is_known_scheme else None
        if name and name in users:
            return Caller(name, users[name].role, digest)
        detail = "send your token as Authorization: Bearer TOKEN"
        if name:
            detail = f"the leader's config has no user {name}; give every daemon the same users"
        elif token:
            detail = "that is not a token of this daemon; get one from its admin, and log in"
        # Never challenge with Basic: a browser would cache the token, and then send it with
        # requests that any site makes.
        raise Problem(401, "unauthorized", detail, WWW_Authenticate="Bearer")

    def _signer(self, request: web.Request) -> bytes:
        """Return the digest of the token that a signed link stands in for, or raise a `Problem`."""
        if CALLER in request:  # A download that has begun may outlast its link, but not its token.
            return request[CALLER].token_digest
        loop, leader = self._leadership.loop, self._leadership.leader
        if loop:
            secret = loop.store.identity.secret
        elif leader:
            secret = leader.secret
        else:
            detail = "no daemon leads, so the link cannot be checked"
            raise Problem(503, "no_leader", detail, Retry_After="5")
        if digest := signer_of(request.rel_url, secret, self._tokens.digests(), clock.now()):
            return digest
        detail = "that link has expired or is not valid; ask for a new one"
        raise Problem(401, "unauthorized", detail, WWW_Authenticate="Bearer")

    def _forwarded_user(self, user: str, token: str) -> str:
        """Return the user that a follower names, if its peer token is for this leader's epoch."""
        if loop := self._leadership.loop:
            expected = peer_token(loop.store.identity.secret, loop.store.identity.epoch)
            if hmac.compare_digest(digest_of(token), digest_of(expected)):
                return user
        raise Problem(
            421,
            "not_leader",
            "this daemon is not the leader that this forwarded request's token is for",
        )


async def _send_large_reply(
    scope: RequestScope, request: web.Request, response: web.StreamResponse
) -> None:
    """Send a large reply within the request's scope, and for a GET under its user's heavy lock.

    A client that does not read its replies can then hold only a few of them in memory.
    """
    if request.method == "GET":
        await scope.acquire_heavy_lock()
    await response.prepare(request)
    await response.write_eof()


def _basic_password(credentials: str) -> str:
    """Return the password of HTTP Basic credentials, which is how workflow engines send a token.

    The user name is ignored, since the token alone identifies the user.
    """
    try:
        return base64.b64decode(credentials).decode().partition(":")[2]
    except ValueError:
        return ""


async def _call_and_audit(route: Route, request: web.Request) -> web.StreamResponse:
    """Call the handler, and log the call if the route is audited or the reply is 403.

    The call is logged even if the client disconnects, since its change may have been made anyway.
    """
    status = None
    try:
        response = await route.handler(request)
        status = response.status
        return response
    except Exception as error:
        problem = problem_of(error)
        status = problem.status if problem else 500
        raise
    finally:
        if route.audited or status == 403:
            _audit(request, status)


def _audit(request: web.Request, status: int | None) -> None:
    about = {"method": request.method, "path": request.path_qs, "status": status}
    log.info("audit", user=request[CALLER].name, **about, **request.get(AUDIT_FIELDS, {}))
