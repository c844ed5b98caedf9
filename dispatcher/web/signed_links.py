"""Signs and checks short-lived links, by which a browser downloads one thing without a token.

A signature covers the URL, its expiry and the digest of the token that asked for it. So a link
opens nothing else, and stops working with that token. Its key is the store's secret, which every
daemon of a cluster knows.
"""

import hmac
import json
import re
from collections.abc import Iterable

from aiohttp import web
from typing_extensions import TypedDict
from yarl import URL

from dispatcher import clock
from dispatcher.web.encoding import JsonResponse, format_known_time
from dispatcher.web.replies import Time
from dispatcher.web.requests import LEADERSHIP, caller, loop_of

LIFETIME = 60
"""The seconds within which a link's download must begin."""
SIGNATURE = "signature"
"""The query parameter that holds a link's expiry and its HMAC."""

_SIGNATURE_FORM = re.compile(r"([0-9]{1,12})\.[0-9a-f]{64}")


class SignedLink(TypedDict):
    """A path and query that can be fetched without a token until `expires_at`."""

    url: str
    expires_at: Time


def link_reply(request: web.Request, url: URL) -> JsonResponse[SignedLink]:
    """Return the reply that gives the request's caller a link to `url`."""
    secret = loop_of(request.app[LEADERSHIP]).store.identity.secret
    expiry = int(clock.now()) + LIFETIME
    link: SignedLink = {
        "url": str(sign(url, secret, caller(request).token_digest, expiry)),
        "expires_at": format_known_time(expiry),
    }
    response = JsonResponse(link)
    response.headers["Cache-Control"] = "no-store"
    return response


def sign(url: URL, secret: str, token_digest: bytes, expiry: int) -> URL:
    """Return the URL with a signature, which stands in for the token until `expiry`."""
    return url.update_query({SIGNATURE: _signature(url, secret, token_digest, expiry)})


def signer_of(url: URL, secret: str, token_digests: Iterable[bytes], now: float) -> bytes | None:
    """Return the digest for which the URL was signed, or None if none was or it has expired."""
    given = url.query.get(SIGNATURE, "")
    parts = _SIGNATURE_FORM.fullmatch(given)
    if not parts or int(parts[1]) < now:
        return None
    for digest in token_digests:
        if hmac.compare_digest(given, _signature(url, secret, digest, int(parts[1]))):
            return digest
    return None


def _signature(url: URL, secret: str, token_digest: bytes, expiry: int) -> str:
    query = [pair for pair in url.query.items() if pair[0] != SIGNATURE]
    message = json.dumps(["link", token_digest.hex(), expiry, url.path, query])
    return f"{expiry}.{hmac.digest(secret.encode(), message.encode(), 'sha256').hex()}"
