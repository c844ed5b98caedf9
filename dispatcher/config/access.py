"""The config's keys for who may call the daemon, and how: users, their tokens, and TLS."""

import hashlib
import ssl
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, model_validator

from dispatcher.config.data import GrantsSection, OurPath, granted_place
from dispatcher.config.targets import TargetUrls, target_of
from dispatcher.documents.validate import Invalid
from dispatcher.model import fields
from dispatcher.model.fields import Section
from dispatcher.model.money import Period
from dispatcher.model.users import ADMIN, EVERYONE, Budget, Limits, Role, User

SHORTEST_TOKEN = 16
"""The fewest characters that a token may have."""

MAX_QUEUED_JOBS = 200_000
"""The default limit on a user's queued jobs. It does not apply to admins."""

MAX_CONNECTIONS = 256
"""The default limit on a user's connections. It does not apply to admins."""
_TOKEN_ADVICE = "make one with `openssl rand -hex 24`"


class LimitsSection(Section):
    """The most that a user's or an app's jobs may use at once."""

    containers: Annotated[fields.Whole, Field(ge=0)] | None = None
    """The most containers at once."""
    cpus: Annotated[fields.Number, Field(ge=0)] | None = None
    """The most CPUs at once."""
    gpus: Annotated[fields.Number, Field(ge=0)] | None = None
    """The most GPUs at once."""


class BudgetSection(Section):
    """The dollars that a user may spend in each period."""

    amount: Annotated[fields.Number, Field(ge=0)]
    """The dollars that the user may spend in each period."""
    per: Annotated[Period, fields.Lowercase] = "month"
    """The budget's period."""
    stop_running: bool = False
    """Whether running jobs are stopped too, once the amount is spent."""


_Id = Annotated[fields.Whole, Field(ge=0, lt=2**31)]
_Cap = Annotated[Annotated[fields.Whole, Field(ge=1)] | None, fields.OrUnlimited]


class UserSection(Section):
    """One user's role, token, share, limits, grants and targets."""

    role: Annotated[Role, fields.Lowercase] | None = None
    """What the user may do. By default it is `user`, except for the user named `admin`."""
    token_file: OurPath | None = None
    """A file of the user's tokens, one a line. Every user but `admin` requires the key. With an
    empty or missing file the user has no token."""
    share: Annotated[fields.Number, Field(gt=0, le=1_000_000)] = 1
    """The user's weight in fair share, which divides the workers when there are too few."""
    urgent: bool = False
    """Whether the user may submit urgent jobs, as admins may."""
    limits: LimitsSection | None = None
    """The most that the user's jobs may use at once. By default there is no limit."""
    budget: BudgetSection | None = None
    """What the user may spend. By default there is no budget."""
    default_max_runtime: Annotated[fields.Duration, Field(gt=0)] | None = None
    """The `max_runtime` of the user's jobs that set none. By default it is
    `scheduling.default_max_runtime`."""
    storage: GrantsSection = GrantsSection()
    """The user's own grants, which are added to those of `storage.users`. A `quota` or `retention`
    that is left out here is taken from there."""
    uid: _Id | None = None
    """The user id with which the user's containers run when they mount a volume. By default they
    run as nobody, and an admin's as the image says."""
    gid: _Id | None = None
    """The group id that goes with `uid`. By default it is nobody's."""
    max_queued_jobs: _Cap = MAX_QUEUED_JOBS
    """The most unfinished jobs that the user may have. The default does not apply to admins."""
    max_connections: _Cap = MAX_CONNECTIONS
    """The most requests that the user may have open at once. The default does not apply to
    admins."""
    notify: Annotated[TargetUrls, Field(repr=False)] = ()
    """The URLs to which the user's notifications go."""

    @model_validator(mode="wrap")
    @classmethod
    def _has_no_url_as_key(cls, data: Any, validate: Callable[[Any], Any]) -> Any:
        """Refuse a misplaced target first, since the error for an unknown key would quote it."""
        if isinstance(data, dict) and any("://" in str(key) for key in data):
            raise ValueError('has a URL in place of a key; write notify: ["URL", "URL"]')
        return validate(data)

    def user(self, name: str, common: GrantsSection) -> User:
        """Return the rules for this user. `common` holds the grants that every user has."""
        role = self.role or (Role.ADMIN if name == ADMIN else Role.USER)

        def cap(key: str) -> int | None:
            is_exempt = role is Role.ADMIN and key not in self.model_fields_set
            return None if is_exempt else getattr(self, key)

        def setting(key: str) -> GrantsSection:
            return self.storage if key in self.storage.model_fields_set else common

        readable = *common.read, *self.storage.read
        writable = *common.write, *self.storage.write
        return User(
            role=role,
            share=self.share,
            limits=Limits(**dict(self.limits)) if self.limits else None,
            budget=Budget(**dict(self.budget)) if self.budget else None,
            default_max_runtime=self.default_max_runtime,
            readable=tuple(granted_place(text, name) for text in readable),
            writable=tuple(granted_place(text, name) for text in writable),
            urgent=self.urgent,
            uid=self.uid,
            gid=self.gid,
            max_queued_jobs=cap("max_queued_jobs"),
            max_connections=cap("max_connections"),
            quota=setting("quota").quota,
            file_retention=setting("retention").retention,
            targets=tuple(map(target_of, self.notify)),
        )


class TlsSection(Section):
    """The PEM files with which the daemon serves HTTPS."""

    cert_file: OurPath
    """The daemon's certificate, as PEM."""
    key_file: OurPath
    """The certificate's private key, as PEM with no passphrase."""


@dataclass(frozen=True, slots=True)
class Tls:
    """The daemon's loaded TLS certificate and key."""

    context: ssl.SSLContext
    certificate: str
    """The server's own certificate as PEM, without the rest of its chain."""

    @classmethod
    def read(cls, section: TlsSection) -> "Tls":
        """Load the section's files, or raise `Invalid` with what is wrong with them."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            chain = section.cert_file.read_text(errors="replace")
            context.load_cert_chain(section.cert_file, section.key_file, password=b"")
        except ssl.SSLError as error:
            if error.reason == "KEY_VALUES_MISMATCH":
                raise Invalid("key_file is not the key of cert_file") from None
            raise Invalid("give a certificate and its key as PEM, with no passphrase") from None
        except OSError as error:
            raise Invalid(f"{error.filename or section.key_file}: {error.strerror}") from None
        first = chain[chain.index(ssl.PEM_HEADER) :].partition(ssl.PEM_FOOTER)[0]
        return cls(context, f"{first}{ssl.PEM_FOOTER}\n")

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the server's certificate, in hexadecimal."""
        return hashlib.sha256(ssl.PEM_cert_to_DER_cert(self.certificate)).hexdigest()


def digest_of(token: str) -> bytes:
    """Return a token's SHA-256, which is kept in place of the token.

    All digests have one length, so comparing them does not reveal a token's length.
    """
    return hashlib.sha256(token.encode(errors="replace")).digest()


def lines_of(path: Path) -> list[str]:
    """Return the non-blank lines of a token file.

    A missing file has none, since emptying or deleting the file is how a user's tokens are revoked.
    """
    try:
        text = path.read_text("utf-8-sig", errors="replace")
    except FileNotFoundError:
        return []
    return [line.strip() for line in text.splitlines() if line.strip()]


def read_tokens(path: Path) -> list[bytes]:
    """Return the digests of a file's tokens, or raise `Invalid` if a token is malformed.

    A file may hold several, one a line, so that old and new both work while a token is rotated.
    """
    tokens = lines_of(path)
    if not all(each.isascii() and each.isprintable() and " " not in each for each in tokens):
        raise Invalid(f"{path} holds more than tokens; write one a line, in ASCII, with no spaces")
    if any(len(each) < SHORTEST_TOKEN for each in tokens):
        raise Invalid(f"{path} has a token of under {SHORTEST_TOKEN} characters; {_TOKEN_ADVICE}")
    return [digest_of(token) for token in tokens]


def with_admins(named: Iterable[str], users: Mapping[str, User]) -> frozenset[str]:
    """Return the named users together with the admins, or all users if `*` is named."""
    named = set(named)
    if EVERYONE in named:
        return frozenset(users)
    return frozenset([*named, *(name for name, user in users.items() if user.role is Role.ADMIN)])
