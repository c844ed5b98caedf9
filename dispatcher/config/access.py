"""The config's keys for who may call the daemon, and how: users, their tokens, and TLS."""

import hashlib
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from dispatcher.config.data import OurPath
from dispatcher.documents.validate import Invalid
from dispatcher.model import fields
from dispatcher.model.fields import Section
from dispatcher.model.money import Period
from dispatcher.model.users import ADMIN, Budget, Limits, Role, User

SHORTEST_TOKEN = 16
_MAKE_ONE = "make one with `openssl rand -hex 24`"


class LimitsSection(Section):
    containers: Annotated[fields.Whole, Field(ge=0)] | None = None
    cpus: Annotated[fields.Number, Field(ge=0)] | None = None
    gpus: Annotated[fields.Number, Field(ge=0)] | None = None


class BudgetSection(Section):
    amount: Annotated[fields.Number, Field(ge=0)]
    per: Annotated[Period, fields.Lowercase] = "month"
    stop_running: bool = False


class UserSection(Section):
    role: Annotated[Role, fields.Lowercase] | None = None
    token_file: OurPath | None = None
    share: Annotated[fields.Number, Field(gt=0, le=1_000_000)] = 1
    limits: LimitsSection | None = None
    budget: BudgetSection | None = None
    default_max_runtime: Annotated[fields.Duration, Field(gt=0)] | None = None

    def user(self, name: str) -> User:
        return User(
            self.role or (Role.ADMIN if name == ADMIN else Role.USER),
            self.share,
            Limits(**dict(self.limits)) if self.limits else None,
            Budget(**dict(self.budget)) if self.budget else None,
            self.default_max_runtime,
        )


class TlsSection(Section):
    cert_file: OurPath
    key_file: OurPath


@dataclass(frozen=True, slots=True)
class Tls:
    context: ssl.SSLContext
    certificate: str
    """The server's own, as PEM."""

    @classmethod
    def read(cls, section: TlsSection) -> "Tls":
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
        return hashlib.sha256(ssl.PEM_cert_to_DER_cert(self.certificate)).hexdigest()


def digest_of(token: str) -> bytes:
    """Only these are kept. They are all of one length, so comparing them gives away none."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def read_tokens(path: Path) -> list[bytes]:
    """One a line, so that the old and the new both work while a token is being changed."""
    text = path.read_text("utf-8-sig", errors="replace")
    tokens = [line.strip() for line in text.splitlines() if line.strip()]
    if not tokens:
        raise Invalid(f"{path} is empty; {_MAKE_ONE}")
    if not all(each.isascii() and each.isprintable() and " " not in each for each in tokens):
        raise Invalid(f"{path} holds more than tokens; write one a line, in ASCII, with no spaces")
    if min(map(len, tokens)) < SHORTEST_TOKEN:
        raise Invalid(f"{path} has a token of under {SHORTEST_TOKEN} characters; {_MAKE_ONE}")
    return [digest_of(token) for token in tokens]


def with_admins(named: Iterable[str], users: Mapping[str, User]) -> frozenset[str]:
    return frozenset([*named, *(name for name, user in users.items() if user.role is Role.ADMIN)])
