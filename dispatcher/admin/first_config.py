"""Writes a first config, with the keys and the certificate that it names."""

import ipaddress
import json
import os
import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import asyncssh
import yaml

from dispatcher.admin.certificate import self_signed
from dispatcher.admin.files import SERVICE_CONFIG, AdminError, Changes, Owner, service_owner
from dispatcher.admin.lab_hosts import LabHost
from dispatcher.config import Config, ConfigError, load_config
from dispatcher.config.keys import ConfigFile
from dispatcher.model.units import quote

SSH_KEY_FILE = "lab_ed25519"
_CERT_FILE = "cert.pem"
_KEY_FILE = "key.pem"
_USUAL_LISTEN = ConfigFile().listen

_COMMENTS = {
    "cluster": "Instances are tagged with this name. Give each dispatcher in an account its own.",
    "tls": "Users trust this certificate by its fingerprint, when they log in.",
    "scheduling": "No worker is launched that would take the cloud's bill past this, in $ an hour.",
    "pools": "allow_processes lets admins, and only them, run jobs that have no image.",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Answers:
    """What an admin has told `init`."""

    here: bool = False
    hosts: Sequence[LabHost] = ()
    ec2_region: str | None = None
    ec2_options: Mapping[str, Any] = field(default_factory=dict)
    include: Sequence[str] = ()
    cluster: str = ""
    max_hourly_cost: str = ""
    hostname: str | None = None
    """The name at which others reach this machine, if they are to."""
    listen: str | None = None


def check_is_new(path: Path) -> None:
    """Raise `AdminError` if there is anything at the config's path."""
    if os.path.lexists(path):
        raise AdminError(f"{path} exists, and is not overwritten; edit it, or give --config FILE")


def write_config(path: Path, answers: Answers) -> Config:
    """Write a valid config and its files, and return it loaded, or raise and leave nothing."""
    folder, service = path.parent, service_owner(path)
    if answers.hostname:
        _check_hostname(answers.hostname)
    with Changes() as changes:
        changes.make_directory(folder, service.gid if service else None)
        if answers.hostname:
            certificate, key = self_signed(answers.hostname)
            changes.create(folder / _CERT_FILE, certificate, None, 0o644)
            changes.create(folder / _KEY_FILE, key, service)
        if answers.hosts:
            ssh_key = asyncssh.generate_private_key("ssh-ed25519", comment="dispatcher")
            changes.create(folder / SSH_KEY_FILE, ssh_key.export_private_key(), service)
            changes.create(folder / f"{SSH_KEY_FILE}.pub", ssh_key.export_public_key(), None, 0o644)
        # The daemon may read its config, and not change it.
        owner, mode = (Owner(0, service.gid), 0o640) if service else (None, 0o600)
        changes.create(path, _text(answers).encode(), owner, mode)
        try:
            config = load_config(path)
        except ConfigError as error:
            mistakes = re.sub(rf"(?m)^{re.escape(str(path))}: (line \d+: )?", "", str(error))
            raise AdminError(f"{mistakes}\nnothing was written") from None
        changes.keep()
    return config


def _check_hostname(name: str) -> None:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}", name):
            advice = "write it alone, such as head.lab.example; the port goes in --listen"
            raise AdminError(f"{quote(name)} is not a host name; {advice}") from None


def _text(answers: Answers) -> str:
    document: dict[str, Any] = {}
    if answers.ec2_region:
        document["cluster"] = answers.cluster
    if answers.listen or answers.hostname:
        document["listen"] = answers.listen or f"0.0.0.0:{_USUAL_LISTEN.port}"
    if answers.hostname:
        document["tls"] = {"cert_file": _CERT_FILE, "key_file": _KEY_FILE}
    if answers.ec2_region:
        document["scheduling"] = {"max_hourly_cost": _number(answers.max_hourly_cost)}
    document["pools"] = {name: {**pool, "allow_processes": True} for name, pool in _pools(answers)}
    parts = ["# After a change, run `dispatcher reload`. To add a user: `dispatcher users add`.\n"]
    for key, value in document.items():
        comment = textwrap.indent(f"{_COMMENTS[key]}\n", "# ") if key in _COMMENTS else ""
        parts.append(comment + yaml.safe_dump({key: value}, sort_keys=False, width=10_000))
    return "\n".join(parts)


def _number(text: str) -> object:
    """Return a number as one, so that it is written without quotes. The loader judges the rest."""
    try:
        return json.loads(text.removeprefix("$"))
    except ValueError:
        return text


def _pools(answers: Answers) -> Iterator[tuple[str, dict[str, Any]]]:
    if answers.here:
        yield "here", {"driver": "local"}
    if answers.hosts:
        hosts = [host.entry() for host in answers.hosts]
        lab = {"driver": "static", "options": {"ssh_key_file": SSH_KEY_FILE, "hosts": hosts}}
        yield "lab", {**lab, "max_workers": max(64, len(hosts))}
    if answers.ec2_region:
        options = {"region": answers.ec2_region, **answers.ec2_options}
        include = {"include": list(answers.include)} if answers.include else {}
        yield "aws", {"driver": "ec2", "options": options, **include}


def next_steps(path: Path, answers: Answers, config: Config) -> Iterator[tuple[str, list[str]]]:
    """Yield each thing that is left to do, with its commands."""
    named = f"--config {shlex.quote(str(path))}"
    is_service = path.absolute() == SERVICE_CONFIG
    if answers.hosts:
        key = shlex.quote(str(path.parent / f"{SSH_KEY_FILE}.pub"))
        commands = [f"ssh-copy-id -f -i {key} {host.ssh_arguments()}" for host in answers.hosts]
        yield "Let the daemon in to each host, which needs python3, and Docker or Podman", commands
    if answers.ec2_region:
        where = " in /etc/dispatcher/environment" if is_service else ""
        credentials = f"AWS credentials for the cluster {config.cluster} (docs/operators/ec2.md)"
        what = f"Give the daemon {credentials}{where}, and test them on one small instance"
        yield what, [f"dispatcher cloud-test {named} --pool aws"]
    if is_service:
        yield "Start the daemon", list(_service_commands(answers, config))
    else:
        yield "Start the daemon, in a terminal of its own", [f"dispatcher serve {named}"]
    yield "Run a job", ["dispatcher run -- echo hello"]
    if answers.hostname:
        what = f"Open port {config.listen.port} to your users, and add each of them"
        if config.listen.loopback:
            what = "Add each of your users"
        yield what, ["dispatcher users add NAME"]


def _service_commands(answers: Answers, config: Config) -> Iterator[str]:
    if config.listen != _USUAL_LISTEN:
        host, port = config.listen
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        folder = "/etc/systemd/system/dispatcher.socket.d"
        yield f"mkdir -p {folder}"
        yield rf"printf '[Socket]\nListenStream=\nListenStream={address}\n' >{folder}/listen.conf"
        yield "systemctl daemon-reload"
    yield f"systemctl enable --now {'dispatcher-agent ' if answers.here else ''}dispatcher"
