"""Builds a cloud instance's boot script, including the secret with which the instance proves that
we launched it.
"""

import base64
import gzip
import hmac
import math

import asyncssh

from dispatcher.agent.base.guard import NOTICE_LINK
from dispatcher.fleet.shell_programs import STATE, assignments, program, start_guard
from dispatcher.model.rules import OrphanTimeout
from dispatcher.model.worker import PendingLaunch
from dispatcher.store.store import Identity
from drivers.contract import BootFacts

_NOTICE = "/run/dispatcher-worker/notice"

BOOT_RECORD = f"{STATE}/boot"
"""The file that the boot script writes last. It has three parts: the launch secret, then the exit
code and the last output of the pool's script, or of the part of ours that failed."""

NOTICE_CHECK = f"{_NOTICE}.check"
"""The file that holds the output of the driver's `notice_check`, and then a line with `passed`,
`failed` or `none`."""

AGENT_HOME = ".dispatcher-agent"
"""The agent's directory, relative to the SSH user's home."""


def launch_secret(identity: Identity, token: str) -> str:
    """Derive the secret for the launch with this token, so that it need not be stored."""
    return hmac.new(identity.secret.encode(), token.encode(), "sha256").hexdigest()


def boot_script(identity: Identity, launch: PendingLaunch) -> str:
    """Return the user data for a launch.

    Our own part is compressed, to leave half of EC2's 16 KB for the pool's script.
    """
    facts = launch.offer.boot
    assert facts
    key = asyncssh.import_private_key(identity.ssh_key)
    ours = start_guard(_guard(facts, launch.orphan_timeout)) + _program(
        "boot",
        user=facts.ssh_user,
        public_key=key.export_public_key().decode().strip(),
        notice=_NOTICE,
        notice_link=NOTICE_LINK,
        has_gpus="yes" if launch.offer.instance_type.gpu else "",
        firewall=_firewall(facts),
        scratch=_scratch(facts, launch.disk),
    )
    variables = assignments(
        secret=launch_secret(identity, launch.token),
        pool_script=base64.b64encode((launch.boot_script or "").encode()).decode(),
        packed=base64.b64encode(gzip.compress(ours.encode(), mtime=0)).decode(),
    )
    return f'#!/bin/sh\n{variables}eval "$(printf %s "$packed" | base64 -d | gzip -d)"\n'


def _guard(facts: BootFacts, timeout: OrphanTimeout) -> str:
    return _program(
        "guard",
        idle_timeout=_seconds(timeout.idle),
        results_timeout=_seconds(timeout.with_results),
        stop_command=facts.stop_command or "poweroff",
        notice=_NOTICE,
        notice_command=facts.notice_command or "",
        notice_check=facts.notice_check or "",
        notice_seconds=str(facts.notice_seconds),
    )


def _firewall(facts: BootFacts) -> str:
    ports = (f"{address},{port}" for address, port in facts.metadata_ports)
    destinations = " ".join([*facts.metadata_addresses, *ports])
    return _program("firewall", destinations=destinations) if destinations else ""


def _scratch(facts: BootFacts, disk: int) -> str:
    if not facts.scratch_devices or disk > facts.scratch_size:
        return ""
    return _program("scratch", user=facts.ssh_user, scratch_devices=facts.scratch_devices)


def _program(name: str, **variables: str) -> str:
    return program(__package__, name, boot_record=BOOT_RECORD, agent_home=AGENT_HOME, **variables)


def _seconds(duration: float) -> str:
    """Round a duration up to whole seconds, since the shell has only integers."""
    return str(math.ceil(min(duration, 2**31 - 1)))
