"""What every request passes: who sent it, whether they may, who answers, and the audit log."""

import base64
import hmac

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from dispatcher.config.access import digest_of
from dispatcher.node import Node
from dispatcher.web.forwarding import USER_HEADER, Forwarder
from dispatcher.web.problems import Problem, problem_of
from dispatcher.web.requests import CALLER, CHANGE, Caller
from dispatcher.web.routes import By, Route
from dispatcher.web.tokens import Tokens, peer_token

log = structlog.get_logger()


class Gate:
    def __init__(self, node: Node, tokens: Tokens, forwarder: Forwarder) -> None:
        self._node, self._tokens, self._forwarder = node, tokens, forwarder

    def before(self, route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            caller = request[CALLER] = self._identify(request)
            if caller.role not in route.roles:
                _audit(request, 403)
                needed = " or ".join(sorted(route.roles))
                detail = f"{caller.name} has the role {caller.role}, and this takes {needed}"
                raise Problem(403, "forbidden", detail)
            if "\0" in request.path:
                raise Problem(404, "not_found", "no id holds a NUL character")
            if route.by is not By.ANY and not self._node.loop:
                passed_on = await self._forwarder.forward(request, route.by is By.LEADER)
                if passed_on is not None:
                    return passed_on
            return await _audited(route, request)

        return handle if route.roles else route.handler

    @web.middleware
    async def elsewhere(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """It takes a token even to learn that a route does not exist."""
        if request.match_info.http_exception:
            self._identify(request)
        return await handler(request)

    def _identify(self, request: web.Request) -> Caller:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        token, users = token.strip(), self._node.config.rules.users
        name: str | None
        if USER_HEADER in request.headers:
            name = self._vouched_for(request.headers[USER_HEADER], token)
        elif scheme.lower() == "basic":
            name = self._tokens.user_of(_password(token))
        else:
            name = self._tokens.user_of(token) if scheme.lower() == "bearer" else None
        if name and name in users:
            return Caller(name, users[name].role)
        detail = "send your token as Authorization: Bearer TOKEN"
        if name:
            detail = f"the leader's config has no user {name}; give every daemon the same users"
        elif token:
            detail = "that is not a token of this daemon; the admin's is in its state directory"
        # Never a Basic challenge: a browser would keep the answer, and send it for any site.
        raise Problem(401, "unauthorized", detail, WWW_Authenticate="Bearer")

    def _vouched_for(self, user: str, token: str) -> str:
        if loop := self._node.loop:
            ours = peer_token(loop.store.identity.secret, loop.store.identity.epoch)
            if hmac.compare_digest(digest_of(token), digest_of(ours)):
                return user
        raise Problem(421, "not_leader", "this daemon does not lead in the epoch of that token")


def _password(credentials: str) -> str:
    """Of HTTP Basic, which workflow engines speak. The token alone says who it is."""
    try:
        return base64.b64decode(credentials).decode().partition(":")[2]
    except ValueError:
        return ""


async def _audited(route: Route, request: web.Request) -> web.StreamResponse:
    """Also if the client leaves, since what it asked for may be done all the same."""
    status = None
    try:
        response = await route.handler(request)
        status = response.status
        return response
    except Exception as error:
        status = (problem_of(error) or Problem(500, "", "")).status
        raise
    finally:
        if route.audited or status == 403:
            _audit(request, status)


def _audit(request: web.Request, status: int | None) -> None:
    about = {"method": request.method, "path": request.path_qs, "status": status}
    log.info("audit", user=request[CALLER].name, **about, **request.get(CHANGE, {}))
