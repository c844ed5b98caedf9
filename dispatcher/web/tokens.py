"""Maps API tokens to users, and derives the token with which followers call the leader."""

import hmac
from collections.abc import Collection, Mapping

from dispatcher.config.access import digest_of
from dispatcher.model.users import ADMIN


class Tokens:
    """The valid tokens, kept as digests, each with its user."""

    def __init__(self) -> None:
        self._users: dict[bytes, str] = {}

    def replace(self, users: Mapping[bytes, str], admin_token: str) -> None:
        """Replace all tokens with the admin's token and `users`, which maps digests to names."""
        self._users = {digest_of(admin_token): ADMIN, **users}

    def withdraw(self, user: str, kept: Collection[bytes]) -> None:
        """Revoke all of the user's tokens except those whose digests are in `kept`."""
        self._users = {
            digest: name for digest, name in self._users.items() if name != user or digest in kept
        }

    def digests(self) -> Collection[bytes]:
        """Return the digests of all valid tokens."""
        return self._users.keys()

    def user_of_digest(self, given: bytes) -> str | None:
        """Return the digest's user, or None. All are compared, so timing reveals nothing."""
        found = [user for known, user in self._users.items() if hmac.compare_digest(known, given)]
        return found[0] if found else None


def peer_token(secret: str, epoch: int) -> str:
    """Return the token with which a follower forwards a user's request to the leader.

    Deriving it takes the store's secret, and it is valid for one epoch.
    """
    return hmac.digest(secret.encode(), f"peer\0{epoch}".encode(), "sha256").hex()
