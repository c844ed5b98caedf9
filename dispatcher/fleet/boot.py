"""The boot script, and the secret in it by which a new instance proves that it is ours."""

import base64
import hmac
import shlex
from importlib import resources

import asyncssh

from dispatcher.model.records import PendingLaunch
from dispatcher.store.store import Identity

BOOT_RECORD = "/var/lib/dispatcher-worker/boot"
"""Three parts: the secret, the exit code of the pool's script, and the end of its output."""


def launch_secret(identity: Identity, token: str) -> str:
    return hmac.new(identity.secret.encode(), token.encode(), "sha256").hexdigest()


def boot_script(identity: Identity, launch: PendingLaunch) -> str:
    facts = launch.offer.boot
    assert facts
    key = asyncssh.import_private_key(identity.ssh_key)
    variables = {
        "user": facts.ssh_user,
        "public_key": key.export_public_key().decode().strip(),
        "secret": launch_secret(identity, launch.token),
        "boot_record": BOOT_RECORD,
        "pool_script": base64.b64encode((launch.boot_script or "").encode()).decode(),
    }
    head = "".join(f"{name}={shlex.quote(value)}\n" for name, value in variables.items())
    return f"#!/bin/sh\n{head}{resources.files(__package__).joinpath('boot.sh').read_text()}"
