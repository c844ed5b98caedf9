"""What the daemon hands to a worker only when it is needed: secrets, roles and logins."""

import base64
import hmac
import re
import threading
import time
from pathlib import Path
from typing import Any

from dispatcher.config.data import LONGEST_SECRET, DataSettings
from dispatcher.data.aws import Clients, about
from dispatcher.data.contract import DataError

_ECR_HOST = re.compile(r"\d{12}\.dkr\.ecr(?:-fips)?\.([a-z0-9-]+)\.amazonaws\.com(?:\.cn)?")


def _read(what: str, path: Path) -> bytes:
    """At each use, so that a new value needs no reload."""
    try:
        with path.open("rb") as file:
            if len(value := file.read(LONGEST_SECRET + 1)) <= LONGEST_SECRET:
                return value
    except OSError as error:
        raise DataError(f"The dispatcher cannot read {what}: {error.strerror}.") from None
    raise DataError(f"The file of {what} is over {LONGEST_SECRET:,} bytes.")


class Credentials:
    """Its methods block."""

    def __init__(self, settings: DataSettings, key: str) -> None:
        self._settings, self._key = settings, key.encode()
        self._sts = {name: Clients("sts", role) for name, role in settings.aws_roles.items()}
        self._ecr = {host: Clients("ecr", each) for host, each in settings.registries.items()}
        self._tokens: dict[str, tuple[float, tuple[str, str]]] = {}
        self._renewing = threading.Lock()

    def secret(self, name: str) -> bytes:
        if name not in self._settings.secrets:
            raise DataError(f"The config no longer has a secret named {name}.")
        return _read(f"secret {name}", self._settings.secrets[name].file)

    def fingerprint(self, value: bytes) -> str:
        return hmac.digest(self._key, b"secret\0" + value, "sha256").hex()

    def role_arn(self, name: str) -> str:
        if name not in self._settings.aws_roles:
            raise DataError(f"The config no longer has a role named {name} in aws_roles.")
        return self._settings.aws_roles[name].arn

    def assume(self, name: str, attempt: str) -> dict[str, Any]:
        """CloudTrail shows the attempt's id as the session's name."""
        arn, role = self.role_arn(name), self._settings.aws_roles[name]
        with about(arn):
            client = self._sts[name].get()
            given = client.assume_role(
                RoleArn=arn, RoleSessionName=attempt, DurationSeconds=round(role.duration)
            )["Credentials"]
        return {
            "Version": 1,
            **{key: given[key] for key in ("AccessKeyId", "SecretAccessKey", "SessionToken")},
            "Expiration": given["Expiration"].isoformat(),
            "seconds": given["Expiration"].timestamp() - time.time(),
            "region": client.meta.region_name,
        }

    def login(self, host: str) -> tuple[str, str] | None:
        registry = self._settings.registries.get(host)
        if registry and registry.username and registry.password_file:
            password = _read(f"the password for {host}", registry.password_file)
            return registry.username, password.decode(errors="replace").strip()
        if not (registry and registry.auth):
            return None
        with self._renewing:
            if host not in self._tokens or time.time() > self._tokens[host][0]:
                self._tokens[host] = self._ecr_token(host)
            return self._tokens[host][1]

    def _ecr_token(self, host: str) -> tuple[float, tuple[str, str]]:
        """With the time to renew it, half way through its life, so that a long pull can end."""
        named = _ECR_HOST.fullmatch(host)
        with about(host):
            client = self._ecr[host].get(named[1] if named else None)
            given = client.get_authorization_token()["authorizationData"][0]
        username, _, password = (
            base64.b64decode(given["authorizationToken"]).decode().partition(":")
        )
        return (time.time() + given["expiresAt"].timestamp()) / 2, (username, password)
